"""Applying a function to an input in order, in the stage's thread or on its workers."""

import math
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from raydata_stats.engine.calls.caller import Task
from raydata_stats.engine.calls.workers import Worker, WorkerLost
from raydata_stats.engine.data.blocks import EMPTY, Block, Objects
from raydata_stats.engine.data.chunk import (
    CHUNK_ELEMENTS,
    CHUNK_SECONDS,
    INNER_CHUNK_ELEMENTS,
    Chunk,
    End,
)
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.function import CallSpec, Mapped
from raydata_stats.engine.history import Progress
from raydata_stats.engine.input import Input
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.engine.streams.stream import POLL_SECONDS, StreamAborted
from raydata_stats.errors import StageDiedError
from raydata_stats.limits import MAX_TRIES
from raydata_stats.stats.ledger import Key, Ledger, Series

TASKS_IN_FLIGHT = 2
"""Per worker: one being done and one behind it, so that no worker waits for the stage."""
TASKS_HELD = 4
"""Per worker, finished ones included, while an earlier task is not."""
_INPUT_POLL_SECONDS = 0.004
_REPLACEMENT_SECONDS = 30.0
_SPLIT = 8


_NOTHING = Mapped(EMPTY, EMPTY)


def _failed(failure: Failure) -> Chunk:
    return Chunk([failure], Ledger.blank(1))


class Mapper:
    """Gives one result for each input item, in order. The entries of each call join those of its item."""

    def __init__(
        self,
        state: StageState,
        source: Input,
        call: CallSpec,
        blank: Task,
        most: int | None,
        timing: Key | None,
        progress: Progress,
    ) -> None:
        self._state = state
        self._source = source
        self._call = call
        self._blank = blank  # what all tasks have in common
        self._most = most
        self._timing = timing
        self._progress = progress
        self._answered = source.read_count  # the position of the next result
        self._queue: deque[_Submission] = deque()
        self._task_finished = Wakeup()
        self._task_size = 1
        self._memory: dict[Worker, int] = {}
        self._input_is_slow = False
        self._last_result = time.perf_counter()

    def results(self) -> Generator[Mapped, None, None]:
        """Some of them are empty. They stop when the input's end is next."""
        return self._in_parallel() if self._state.meter.stats.workers else self._in_sequence()

    def _task(self, block: Block) -> Task:
        """For the elements that were read last."""
        stop = self._source.read_count
        first = stop - len(block)
        replay_plan = self._progress.replay_plan.between(first, stop)
        return Task(
            block,
            first,
            self._blank.entropy,
            replay_plan,
            self._blank.global_key,
            self._state.meter.profile.is_on,
        )

    def _paired(self, given: Block, results: Chunk) -> Iterator[Mapped]:
        """`given` is empty if the result is a failure of the input, for which there was no call."""
        if self._timing is not None and given:
            results.ledger.add(self._timing, Series(results.ledger.cost * 1e9))
        failures, position = {}, self._answered
        for part in results.parts:
            if given and isinstance(part, Failure):
                failures[position] = part
            position += len(part)
        self._progress.record(results.ledger, self._answered, failures)
        self._answered = position
        self._source.annotate(results.ledger)
        start, parts = 0, deque(results.parts)
        results.parts = []
        while parts:
            made: Any = parts.popleft()
            stop = start + len(made)
            yield Mapped(given.slice(start, stop) if isinstance(made, Block) else EMPTY, made)
            start = stop

    def _in_sequence(self) -> Generator[Mapped, None, None]:
        state, source = self._state, self._source
        caller = state.caller(self._call)
        try:
            state.meter.stats.startup += state.stopwatch.exclude(caller.prepare())
            while not isinstance(
                got := source.read(min(self._most or state.room, INNER_CHUNK_ELEMENTS)), End
            ):
                if isinstance(got, Failure):
                    yield from self._paired(EMPTY, _failed(got))
                    continue
                if not got:
                    yield _NOTHING
                elif not got.immutable:  # what a filter's function writes to an element stays written
                    got = Objects(self._call.arguments(got))
                while got:
                    results = state.call(caller, self._task(got))
                    yield from self._paired(got, results)
                    got = (
                        Objects(got.slice(len(results), len(got)).rows())
                        if len(results) < len(got)
                        else EMPTY
                    )
        finally:
            caller.close()

    def _in_parallel(self) -> Generator[Mapped, None, None]:
        state, queue = self._state, self._queue
        state.meter.calls_function = True
        state.stopwatch.delegated_at = self._oldest_start
        worker_pool = state.executor.worker_pool(state.step, self._call, state.token)
        try:
            while True:
                self._collect()
                workers = list(worker_pool.workers())
                if self._memory:
                    state.meter.workers_memory = sum([self._memory.get(worker, 0) for worker in workers])
                wants_input = self._submit(workers)
                if queue and (results := queue[0].results) is not None:
                    given = queue.popleft().task.block
                    state.active_calls = max(
                        1, min(len(workers), len({each.worker for each in queue if each.future}))
                    )
                    yield from self._paired(given, results)
                    continue
                if not queue and workers and isinstance(self._source.peek(), End):
                    return
                if not workers and time.perf_counter() - self._last_result > _REPLACEMENT_SECONDS:
                    raise StreamAborted(lost=state.step.qualified_name)
                if queue or not workers:
                    pending = any(submission.future for submission in queue)
                    state.wait(
                        self._task_finished, pending, _INPUT_POLL_SECONDS if wants_input else POLL_SECONDS
                    )
                yield _NOTHING
        finally:
            worker_pool.end_pass()

    def _oldest_start(self) -> float | None:
        """When the first unfinished task began. Telemetry calls this from another thread."""
        queue = [submission for submission in self._queue.copy() if submission.future]
        running = [submission for submission in queue if submission.future and not submission.future.done()]
        if not running:
            return None
        before = [submission.finished for submission in queue if submission.worker is running[0].worker]
        return max(running[0].started, *before)

    def _submit(self, workers: list[Worker]) -> bool:
        """Keeps the workers supplied. Returns whether one could take more than the input has ready."""
        load: Counter[Worker | None] = Counter(
            submission.worker for submission in self._queue if submission.future
        )
        if not (workers and self._restart(workers, load)):
            return False
        while len(self._queue) < TASKS_HELD * len(workers):
            worker = min(workers, key=load.__getitem__)
            if load[worker] >= TASKS_IN_FLIGHT:
                break
            if self._queue and self._queue[0].done and not self._source.available and self._input_is_slow:
                break
            began = time.perf_counter()
            coming = self._source.peek(wait=False)
            self._input_is_slow = time.perf_counter() - began > CHUNK_SECONDS
            if isinstance(coming, End) or not coming:
                return not coming
            held = self._source.available + sum(
                len(submission.task.block) for submission in self._queue if submission.future
            )
            size = min(self._task_size, math.ceil(held / len(workers)) or 1)
            got = self._source.read(size)
            if isinstance(got, Block):
                self._queue.append(submission := _Submission(self._task(got)))
                submission.start(worker, self._task_finished)
                load[worker] += 1
            elif isinstance(got, Failure):
                self._queue.append(_Submission(Task(EMPTY), results=_failed(got)))
        return False

    def _restart(self, workers: list[Worker], load: Counter[Worker | None]) -> bool:
        """Gives out the items that were taken back, a task at a time. Returns whether none is left."""
        place = 0
        while place < len(self._queue):
            submission = self._queue[place]
            if submission.future is None and submission.results is None:
                worker = min(workers, key=load.__getitem__)
                if load[worker] >= TASKS_IN_FLIGHT or place >= TASKS_HELD * len(workers):
                    return False
                self._split(submission, min(self._task_size, submission.most))
                submission.start(worker, self._task_finished)
                load[worker] += 1
            place += 1
        return True

    def _split(self, submission: "_Submission", count: int) -> None:
        """Leaves a submission its first `count` items, and puts the rest in a new one after it."""
        task, block = submission.task, submission.task.block
        if count < len(block):
            submission.task = task._replace(block=block.slice(0, count))
            later = task._replace(block=block.slice(count, len(block)), first=task.first + count)
            rest = _Submission(later, most=submission.most)
            self._queue.insert(self._queue.index(submission) + 1, rest)

    def _collect(self) -> None:
        meter = self._state.meter
        for submission in [each for each in self._queue if each.future and each.future.done()]:
            if submission.future is None or submission.worker is None:  # `_redo` has just taken it back
                continue
            self._last_result = time.perf_counter()
            try:
                outcome = submission.worker.collect(submission.future)
            except WorkerLost:
                self._redo(submission)
                continue
            submission.future, submission.results = None, outcome.results
            stopped_early = len(outcome.results) < len(submission.task.block)
            self._split(submission, len(outcome.results))
            for later in self._queue:
                if later.worker is submission.worker:
                    later.started = max(later.started, submission.finished)
            meter.count_outcome(outcome.usage, outcome.results.ledger.cost, outcome.warming)
            meter.stats.startup += outcome.startup
            meter.stats.handoff += outcome.handoff
            meter.stats.process_cpu += outcome.process_cpu
            meter.stats.draws |= outcome.draws
            meter.profile.add(outcome.lines)
            self._memory[submission.worker] = outcome.memory
            count = len(submission.task.block)
            made = [part for part in outcome.results.parts if isinstance(part, Block)]
            fitting = self._state.chunk_size.next_task(
                meter.stats,
                count if stopped_early else self._task_size,
                submission.task.block.nbytes / count,
                sum([block.nbytes for block in made]) / count,
                (outcome.usage.wall - outcome.usage.runnable) / count,
            )
            self._task_size = min(fitting, self._most or fitting)

    def _redo(self, suspect: "_Submission") -> None:
        """Takes back a dead worker's tasks, to close in on a fatal element with smaller ones."""
        self._state.meter.stats.restarts += 1
        lost = suspect.worker
        for submission in self._queue:
            if submission.worker is lost and submission.future:
                submission.future = submission.worker = None
        block, first = suspect.task.block, suspect.task.first
        if len(block) > 1:
            suspect.most = math.ceil(len(block) / _SPLIT)
            return
        suspect.deaths += 1
        if suspect.deaths >= MAX_TRIES:
            reason = f"{self._call.label} lost its worker {MAX_TRIES} times at position {first} of its input"
            suspect.results = _failed(self._state.failure(StageDiedError(reason)))


@dataclass(eq=False)
class _Submission:
    task: Task
    results: Chunk | None = None
    worker: Worker | None = None
    future: Future[Any] | None = None
    most: int = CHUNK_ELEMENTS
    """Items to a task, if it has to be given out again."""
    deaths: int = 0
    started: float = 0.0
    _finished: list[float] = field(default_factory=list)

    def start(self, worker: Worker, finished: Wakeup) -> None:
        self.started = time.perf_counter()
        self.worker, self.future = worker, worker.submit(self.task)
        self.future.add_done_callback(lambda _, times=self._finished: times.append(time.perf_counter()))  # type: ignore[misc]
        self.future.add_done_callback(lambda _: finished.set())

    @property
    def finished(self) -> float:
        return self._finished[-1] if self._finished else 0.0

    @property
    def done(self) -> bool:
        return self.results is not None or (self.future is not None and self.future.done())
