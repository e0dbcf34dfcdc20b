"""The workers of a parallel stage, where each is a process with a queue of its own, and may die."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from raydata_stats.engine.calls.caller import Outcome, Task
from raydata_stats.engine.calls.workers import TASKS_IN_FLIGHT, Lost
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.measuring.meter import Meter

_LOOK_AGAIN_SECONDS = 0.02


class WorkerLost(Exception):
    """The worker's process died."""


class Worker(Protocol):
    """Does its tasks one at a time."""

    def submit(self, task: Task) -> Future[Any]: ...

    def calls_in_hand(self) -> range | None:
        """Asks the worker's process. None if the process does not answer at once."""

    def collect(self, finished: Future[Any]) -> Outcome:
        """Raises `WorkerLost`, after which the roster no longer offers this worker."""


class Roster(Protocol):
    """The worker processes of a stage, for all of its passes."""

    def workers(self) -> Sequence[Worker]:
        """The workers that may be given tasks now. Workers may come and go at any time."""


class _Sent(NamedTuple):
    first: int
    future: Future[Any]
    at: float
    size: int


class ProcessWorkerPool:
    def __init__(self, roster: Roster, meter: Meter, wakeup: Wakeup) -> None:
        self._roster, self._meter, self._wakeup = roster, meter, wakeup
        self._look_at = 0.0
        self._memory: dict[Worker, int] = {}  # its keys are the workers that may be given tasks
        self._sent: dict[Worker, deque[_Sent]] = {}  # only for the workers that have tasks
        self._free = [OrderedDict[Worker, None]() for _ in range(TASKS_IN_FLIGHT)]  # by number of tasks
        self._answered: deque[Worker] = deque()
        self._answered_at: dict[Worker, float] = {}

    def size(self) -> int:
        if (now := time.perf_counter()) >= self._look_at or not self._memory:
            self._look_at = now + _LOOK_AGAIN_SECONDS
            before, self._memory = self._memory, dict.fromkeys(self._roster.workers(), 0)
            for worker in before | self._memory:
                if worker in before and worker in self._memory:
                    self._memory[worker] = before[worker]
                else:
                    self._file(worker)
            self._count_memory()
        return len(self._memory)

    def _count_memory(self) -> None:
        self._meter.workers_memory = sum(self._memory.values()) or self._meter.workers_memory

    def _file(self, worker: Worker) -> None:
        """Puts a worker in the list for its number of tasks, if it can take another."""
        for free in self._free:
            free.pop(worker, None)
        if worker in self._memory and (count := len(self._sent.get(worker, ()))) < TASKS_IN_FLIGHT:
            self._free[count][worker] = None

    def active_calls(self) -> int:
        return len(self._sent)

    def has_room(self) -> bool:
        return any(self._free)

    def submit(self, task: Task) -> None:
        """Prefers an idle worker, then the last to begin a task, since the first may be in a slow call."""
        idle, busy = self._free
        worker = next(iter(idle) if idle else reversed(busy))
        future = worker.submit(task)
        self._sent.setdefault(worker, deque()).append(
            _Sent(task.first, future, time.perf_counter(), len(task.block))
        )
        self._file(worker)
        answered, times, wakeup = self._answered, self._answered_at, self._wakeup

        def note(_: Future[Any]) -> None:
            times[worker] = time.perf_counter()
            answered.append(worker)
            wakeup.set()

        future.add_done_callback(note)

    def finished(self) -> Iterator[tuple[int, Outcome | Lost]]:
        while self._answered:
            worker = self._answered.popleft()
            tasks = self._sent.get(worker, deque())
            while tasks and tasks[0].future.done():
                first, future, *_ = tasks.popleft()
                try:
                    outcome = worker.collect(future)
                except WorkerLost:
                    self._memory.pop(worker, None)
                    yield first, Lost.RUNNING
                    while tasks:
                        yield tasks.popleft().first, Lost.QUEUED
                else:
                    if worker in self._memory:
                        self._memory[worker] = outcome.memory
                    yield first, outcome
            if not tasks:
                self._sent.pop(worker, None)
                self._answered_at.pop(worker, None)
            self._file(worker)

    def oldest_start(self) -> float | None:
        return oldest[0] if (oldest := self._oldest()) else None

    def oldest_calls(self) -> range | None:
        if (oldest := self._oldest()) is None:
            return None
        _, sent, worker = oldest
        task = range(sent.first, sent.first + sent.size)
        calls = worker.calls_in_hand() if sent.size > 1 else None
        return calls if calls and calls.start in task else task

    def _oldest(self) -> tuple[float, _Sent, Worker] | None:
        starts = (
            (max(sent.at, self._answered_at.get(worker, 0.0)), sent, worker)
            for worker, tasks in self._sent.copy().items()
            for sent in tasks.copy()
            if not sent.future.done()
        )
        return min(starts, key=lambda each: each[0], default=None)

    def end_pass(self) -> None:
        self._count_memory()
