"""The workers of a parallel stage, as threads of the stage's process."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from queue import SimpleQueue

from raydata_stats.engine.calls.caller import Caller, Outcome, Task
from raydata_stats.engine.calls.daemon_threads import Join
from raydata_stats.engine.calls.workers import TASKS_IN_FLIGHT
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.measuring.meter import Meter
from raydata_stats.engine.streams.stream import CancelToken

_HAND_BACK_SECONDS = 5.0

Start = Callable[[Callable[[], None]], Join]


class ThreadWorkerPool:
    """All threads take from one queue, so no task waits behind a slow task.

    The threads are daemons. In a `ThreadPoolExecutor`, a stuck call would keep the interpreter from exiting.
    """

    def __init__(
        self, call: CallSpec, token: CancelToken, meter: Meter, wakeup: Wakeup, start: Start
    ) -> None:
        self._call = call
        self._token = CancelToken(token)
        self._stats, self._profile, self._draws = meter.stats, meter.profile, meter.draws
        self._wakeup, self._start = wakeup, start
        self._joins: list[Join] = []
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._finished: deque[tuple[int, Outcome | BaseException]] = deque()
        self._in_flight = 0
        self._began: dict[Caller, float] = {}

    def size(self) -> int:
        return self._stats.parallelism

    def active_calls(self) -> int:
        return min(self._in_flight, len(self._joins))

    def has_room(self) -> bool:
        return self._in_flight < TASKS_IN_FLIGHT * self._stats.parallelism

    def submit(self, task: Task) -> None:
        self._in_flight += 1
        self._tasks.put(task)
        while len(self._joins) < min(self._in_flight, self._stats.parallelism):
            self._add_thread()

    def _add_thread(self) -> None:
        call = self._call
        own = replace(call, function=call.for_thread(call.function)) if call.for_thread else call
        caller = Caller(own, self._token, self._draws)
        self._joins.append(self._start(lambda: self._serve(caller)))

    def _serve(self, caller: Caller) -> None:
        while (task := self._tasks.get()) is not None:
            self._began[caller] = time.perf_counter()
            try:
                self._finished.append((task.first, caller.work(task, self._profile)))
            except BaseException as error:
                self._finished.append((task.first, error))
            del self._began[caller], task
            self._wakeup.set()
        self._tasks.put(None)  # for the next thread
        caller.close()

    def finished(self) -> Iterator[tuple[int, Outcome]]:
        while self._finished:
            first, outcome = self._finished.popleft()
            self._in_flight -= 1
            if isinstance(outcome, BaseException):
                raise outcome
            yield first, outcome

    def oldest_start(self) -> float | None:
        return min(self._began.copy().values(), default=None)

    def oldest_calls(self) -> range | None:
        began = self._began.copy()
        return min(began, key=began.__getitem__).calls_in_hand() if began else None

    def end_pass(self) -> None:
        self._token.cancel()
        self._tasks.put(None)
        self._finished = deque(maxlen=0)  # an error's traceback would keep the pool alive, in a cycle
        if self._call.storage is not None:  # the next pass takes over the workers' instances
            deadline = time.monotonic() + _HAND_BACK_SECONDS
            for join in self._joins:
                join(deadline - time.monotonic())
