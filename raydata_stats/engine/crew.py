"""The workers of a parallel stage, as the engine sees them, and the kind that are threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Protocol

from raydata_stats.engine.calls import Call, Caller, Outcome, Task
from raydata_stats.engine.chunk import Token
from raydata_stats.stats.telemetry import StageStats

_HAND_BACK_SECONDS = 5.0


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
    """An executor's thread would not do: a call that is stuck on it keeps the interpreter from exiting."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._tasks: SimpleQueue[tuple[Task, Future[Any]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="raydata_stats-worker", daemon=True)

    def _serve(self) -> None:
        for task, future in iter(self._tasks.get, None):
            try:
                future.set_result(self._caller.work(task))
            except BaseException as error:
                future.set_exception(error)
            del task, future
        self._caller.close()

    def submit(self, task: Task) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((task, future))
        return future

    def collect(self, finished: Future[Any]) -> Outcome:
        return finished.result()

    def close(self) -> None:
        self._tasks.put(None)


class ThreadCrew:
    def __init__(
        self, call: Call, token: Token, stats: StageStats, start: Callable[[threading.Thread], None]
    ) -> None:
        self._call = call
        self._token = Token(token)
        self._stats = stats
        self._start = start
        self._workers: list[ThreadWorker] = []

    def workers(self) -> Sequence[Worker]:
        while len(self._workers) < self._stats.parallelism:
            self._workers.append(ThreadWorker(Caller(self._call, self._token)))
            self._start(self._workers[-1].thread)
        return self._workers[: self._stats.parallelism]

    def close(self) -> None:
        self._token.cancel()
        for worker in self._workers:
            worker.close()
        if self._call.keep is not None:  # the next pass takes over their instances
            for worker in self._workers:
                worker.thread.join(_HAND_BACK_SECONDS)
