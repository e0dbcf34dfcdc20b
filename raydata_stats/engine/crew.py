"""The workers of a parallel stage, as the engine sees them, and the kind that are threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from raydata_stats.engine.calls import Call, Caller, Outcome, Task
from raydata_stats.engine.chunk import Token
from raydata_stats.stats.telemetry import StageStats


class WorkerLost(Exception):
    """The worker's process died."""


class Worker(Protocol):
    """Does its tasks one at a time."""

    def submit(self, task: Task) -> Future[Any]: ...

    def collect(self, finished: Future[Any]) -> Outcome:
        """Raises `WorkerLost`, after which the crew no longer offers this worker."""


class Crew(Protocol):
    def workers(self) -> Sequence[Worker]:
        """Those that may be given tasks now."""

    def close(self) -> None: ...


class ThreadWorker:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._executor = ThreadPoolExecutor(1, "raydata_stats-worker")

    def submit(self, task: Task) -> Future[Any]:
        return self._executor.submit(self._caller.work, task)

    def collect(self, finished: Future[Any]) -> Outcome:
        return finished.result()

    def close(self) -> Future[Any]:
        closed = self._executor.submit(self._caller.close)
        self._executor.shutdown(wait=False)
        return closed


class ThreadCrew:
    def __init__(
        self, call: Call, token: Token, stats: StageStats, closing: Callable[[Future[Any]], None]
    ) -> None:
        self._call = call
        self._token = Token(token)
        self._stats = stats
        self._closing = closing
        self._workers: list[ThreadWorker] = []

    def workers(self) -> Sequence[Worker]:
        while len(self._workers) < self._stats.parallelism:
            self._workers.append(ThreadWorker(Caller(self._call, self._token)))
        return self._workers[: self._stats.parallelism]

    def close(self) -> None:
        self._token.cancel()
        for worker in self._workers:
            self._closing(worker.close())
