"""How far a parallel stage may work ahead of an element that is late."""

from collections.abc import Sized

from raydata_stats.stats.telemetry import StageStats

_FORGETTING = 1 / 64
_MEMORY_SHARE, _MOST_BYTES = 1 / 32, 2 << 30  # a machine may run several ranks, each with several stages


def reorder_bytes(option: float | None, memory: int) -> int:
    """The budget of each parallel stage, where the loop's machine has so much free memory."""
    return int(min(_MEMORY_SHARE * memory, _MOST_BYTES) if option is None else option)


class ReorderBudget:
    """Counts the bytes that wait for their turn, in one pass of a stage.

    Working ahead only pays while the next element is late, so only then does the room grow, up to
    `StageStats.reorder_bytes`. The room then stays and shrinks slowly, which hides the next late element too.
    """

    def __init__(self, stats: StageStats, passes: Sized) -> None:
        """The open `passes` of the stage share its budget. A stage of an inner dataset may have several."""
        self._passes = passes
        self.held = 0.0
        self._room = 0.0
        self._stats = stats

    @property
    def is_spent(self) -> bool:
        return self.held * len(self._passes) >= self._stats.reorder_bytes

    def allows_more(self, is_late: bool) -> bool:
        if self.is_spent:
            return False
        if is_late:
            self._room = max(self._room, self.held)
        return is_late or self.held < self._room

    def release(self, nbytes: float) -> None:
        self.held -= nbytes
        self._room -= nbytes * _FORGETTING

    def forget(self) -> None:
        """Gives up the room. For after a worker's warm-up, which will not make elements late again."""
        self._room = 0.0

    def count_idle(self, seconds: float, active_calls: int) -> None:
        """For `seconds` the budget was spent, and only `active_calls` were going on."""
        self._stats.held_up += seconds * max(1 - active_calls / max(self._stats.parallelism, 1), 0.0)

    def count_waiting(self, elements: int) -> None:
        self._stats.reorder_elements = max(self._stats.reorder_elements, elements)
