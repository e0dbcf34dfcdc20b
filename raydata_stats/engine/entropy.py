"""What seeds the generator of each call of a `random_map`."""

from bisect import bisect_right
from operator import itemgetter


class CallEntropy:
    """Includes the shards of earlier inner datasets, each from the first element that shows the shard."""

    def __init__(self, fixed: tuple[int, ...]) -> None:
        self._fixed = fixed
        self._shards: dict[str, tuple[int, int]] = {}
        self._changes: list[tuple[int, tuple[int, ...]]] = [(0, fixed)]  # from which position on, and to what

    def note_shard(self, position: int, source: str, shard: tuple[int, int], done: int) -> None:
        """From `position` on, the elements of `source` are of this shard. No call before `done` is left."""
        if shard[0] > 1 and self._shards.get(source) != shard:
            self._shards[source] = shard
            shards = [number for name in sorted(self._shards) for number in self._shards[name]]
            self._changes = [
                *self._changes[_index(self._changes, done) :],
                (position, (*self._fixed, *shards)),
            ]

    def at(self, position: int) -> list[int]:
        changes = self._changes  # the stage's thread may replace the list
        return [*changes[_index(changes, position)][1], position]


def _index(changes: list[tuple[int, tuple[int, ...]]], position: int) -> int:
    return bisect_right(changes, position, key=itemgetter(0)) - 1
