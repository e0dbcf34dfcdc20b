"""The workers of a parallel stage, as the engine sees them."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from raydata_stats.engine.calls.caller import Outcome, Task


class WorkerLost(Exception):
    """The worker's process died."""


class Worker(Protocol):
    """Does its tasks one at a time."""

    def submit(self, task: Task) -> Future[Any]: ...

    def collect(self, finished: Future[Any]) -> Outcome:
        """Raises `WorkerLost`, after which the pool no longer offers this worker."""


class WorkerPool(Protocol):
    def workers(self) -> Sequence[Worker]:
        """Those that may be given tasks now."""

    def end_pass(self) -> None:
        """The stage has no more tasks for now. Threads end here, and actors stay for its next pass."""
