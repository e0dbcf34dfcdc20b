"""The workers of a parallel stage, where they are threads of its process."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from raydata_stats.engine.calls.caller import Caller, Outcome, Task
from raydata_stats.engine.calls.daemon_threads import Join
from raydata_stats.engine.calls.workers import Worker
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.measuring.meter import Meter
from raydata_stats.engine.sampling.sampler import Profile
from raydata_stats.engine.streams.stream import CancelToken

_HAND_BACK_SECONDS = 5.0

Start = Callable[[Callable[[], None]], Join]


class ThreadWorker:
    """In a `ThreadPoolExecutor`, a call that is stuck would keep the interpreter from exiting."""

    def __init__(self, caller: Caller, profile: Profile, start: Start) -> None:
        self._caller, self._profile = caller, profile
        self._tasks: SimpleQueue[tuple[Task, Future[Any]] | None] = SimpleQueue()
        self.join = start(self._serve)

    def _serve(self) -> None:
        for task, future in iter(self._tasks.get, None):
            try:
                future.set_result(self._caller.work(task, self._profile))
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


class ThreadWorkerPool:
    def __init__(self, call: CallSpec, token: CancelToken, meter: Meter, start: Start) -> None:
        self._call = call
        self._token = CancelToken(token)
        self._stats, self._profile, self._draws = meter.stats, meter.profile, meter.draws
        self._start = start
        self._workers: list[ThreadWorker] = []

    def workers(self) -> Sequence[Worker]:
        while len(self._workers) < self._stats.parallelism:
            call = self._call
            own = replace(call, function=call.for_thread(call.function)) if call.for_thread else call
            caller = Caller(own, self._token, self._draws)
            self._workers.append(ThreadWorker(caller, self._profile, self._start))
        return self._workers[: self._stats.parallelism]

    def end_pass(self) -> None:
        self._token.cancel()
        for worker in self._workers:
            worker.close()
        if self._call.storage is not None:  # the next pass takes over their instances
            for worker in self._workers:
                worker.join(_HAND_BACK_SECONDS)
