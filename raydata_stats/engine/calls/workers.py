"""The workers of a parallel stage, as its scheduler sees them: threads, actors or an event loop."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Protocol

from raydata_stats.engine.calls.caller import Outcome, Task

TASKS_IN_FLIGHT = 2
"""Per worker: one task being done and one queued, so that no worker waits for the stage."""


class Lost(Enum):
    """What became of a task whose worker died."""

    RUNNING = auto()
    QUEUED = auto()


class WorkerPool(Protocol):
    """Serves one pass of a stage, and sets the `Wakeup` that it was made with whenever a task finishes.

    Only `oldest_start` and `oldest_calls` may take time in proportion to the number of workers.
    """

    def size(self) -> int:
        """Among how many workers the tasks are to be shared. An event loop counts as one."""

    def active_calls(self) -> int: ...

    def has_room(self) -> bool: ...

    def submit(self, task: Task) -> None: ...

    def finished(self) -> Iterator[tuple[int, Outcome | Lost]]:
        """The tasks that have finished since the last call, each by its `Task.first`."""

    def oldest_start(self) -> float | None:
        """When the oldest unfinished call or task began. Telemetry calls this from another thread."""

    def oldest_calls(self) -> range | None:
        """The position of the oldest call, or of its task's calls. Telemetry asks from another thread."""

    def end_pass(self) -> None:
        """The stage has no more tasks. Threads and coroutines end here, and actors stay for its next pass."""
