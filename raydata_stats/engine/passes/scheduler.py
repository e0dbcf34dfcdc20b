"""Sharing a stage's input among its workers, and putting their results back in order.

A task is known by the position of its first item. The scheduler's work for a task does not depend on the
number of workers.
"""

import heapq
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from raydata_stats.engine.calls.caller import Outcome, Task
from raydata_stats.engine.calls.workers import TASKS_IN_FLIGHT, Lost
from raydata_stats.engine.data.blocks import Block, Objects
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, CHUNK_SECONDS, Chunk, End, merged
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.size_estimates import object_overhead
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.input import Input
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.passes.samples import count_slow_calls, named
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.engine.streams.reorder_budget import ReorderBudget
from raydata_stats.engine.streams.stream import POLL_SECONDS, StreamAborted
from raydata_stats.errors import StageDiedError
from raydata_stats.limits import MAX_TRIES
from raydata_stats.stats.ledger import Ledger

_INPUT_POLL_SECONDS = 0.004
_REPLACEMENT_SECONDS = 30.0
_SPLIT = 8
_TASK_BYTES, _ITEM_BYTES = 1024, 32  # what the engine itself holds for each task and item
_MEASURE_EVERY = 16  # tasks


@dataclass(slots=True)
class _Unfinished:
    task: Task
    nbytes: float = 0.0
    """The bytes that the task's items and their results are expected to take."""
    most: int = CHUNK_ELEMENTS
    """The most items in one task, if these items have to be given out again."""
    deaths: int = 0


@dataclass(slots=True)
class _Finished:
    results: Chunk | Failure
    """A lone failure is a failure of the input, for which there was no call."""
    nbytes: float = _TASK_BYTES
    warming: bool = False
    seconds: float = 0.0


class Scheduler:
    def __init__(
        self,
        state: StageState,
        source: Input,
        call: CallSpec,
        task_for: Callable[[Block], Task],
        most: int | None,
    ) -> None:
        self._state, self._source, self._call = state, source, call
        self._task_for, self._most = task_for, most
        self._wakeup = Wakeup()
        self._pool = state.executor.worker_pool(state.op, call, state.token, self._wakeup)
        self._budget = ReorderBudget(state.meter.stats, state.meter.stopwatches)
        self._next = source.read_count  # the position of the next result
        self._unfinished: dict[int, _Unfinished] = {}
        self._finished: dict[int, _Finished] = {}
        self._taken_back: list[int] = []  # a heap of the unfinished tasks that no worker has
        self._items_out = 0  # in the tasks that workers have
        self._task_size = 1
        self._item_bytes = self._overhead = 0.0
        self._collected = 0
        self._input_is_slow = False
        self._last_result = time.perf_counter()

    def results(self) -> Generator[Chunk | Failure | None, None, None]:
        """Gives results, failures of the input, and None while it waits, until the input's end is next."""
        state, pool = self._state, self._pool
        state.meter.calls_function = True
        state.stopwatch.delegated_at = pool.oldest_start
        state.stopwatch.sample_in_hand = lambda: named(self._source.origins, pool.oldest_calls())
        try:
            while True:
                self._collect()
                workers = pool.size()
                wants_input = bool(workers) and self._submit(workers)
                if self._next in self._finished:
                    state.active_calls = max(1, min(pool.active_calls(), state.meter.stats.parallelism))
                    yield self._take()
                    continue
                if not self._unfinished and workers and isinstance(self._source.peek(), End):
                    return
                if not workers and time.perf_counter() - self._last_result > _REPLACEMENT_SECONDS:
                    raise StreamAborted(lost=state.op.qualified_name)
                if self._unfinished or not workers:
                    self._wait(_INPUT_POLL_SECONDS if wants_input else POLL_SECONDS)
                yield None
        finally:
            pool.end_pass()

    def _wait(self, seconds: float) -> None:
        began, active = time.perf_counter(), self._pool.active_calls()
        self._state.wait(self._wakeup, bool(self._items_out), seconds)
        self._budget.count_waiting(self._source.read_count - self._next - self._items_out)
        input_goes_on = self._source.available or self._source.drained
        if self._budget.is_spent and input_goes_on:
            self._budget.count_idle(time.perf_counter() - began, active)

    def _take(self) -> Chunk | Failure:
        """The next results, of as many tasks as the stage's chunk has room for.

        Workers get tasks only while a chunk is being made. So the results that waited behind a slow call go
        out in chunks that the workers take `CHUNK_SECONDS` to make, or the workers would run dry meanwhile.
        """
        state, chunks = self._state, list[Chunk]()
        seconds = CHUNK_SECONDS * state.meter.stats.parallelism
        items, nbytes = self._most or state.room, float(state.chunk_size.nbytes - state.output.size)
        while (finished := self._finished.get(self._next)) is not None:
            results = finished.results
            items, nbytes = items - len(results), nbytes - finished.nbytes
            if chunks and (items < 0 or nbytes < 0 or isinstance(results, Failure)):
                break
            if seconds < 0:
                state.chunk_is_cut = True
                break
            seconds -= finished.seconds
            del self._finished[self._next]
            self._next += len(results)
            self._budget.release(finished.nbytes)
            if finished.warming:
                self._budget.forget()
            if isinstance(results, Failure):
                return results
            chunks.append(results)
        if len(chunks) == 1:
            return chunks[0]
        parts = merged([part for chunk in chunks for part in chunk.parts])
        return Chunk(parts, Ledger.concatenated([chunk.ledger for chunk in chunks]))

    def _submit(self, workers: int) -> bool:
        """Keeps the workers supplied. Returns whether a worker could take more than the input has ready."""
        source, pool = self._source, self._pool
        while self._taken_back and pool.has_room():
            unfinished = self._unfinished[heapq.heappop(self._taken_back)]
            self._split(unfinished, min(self._task_size, unfinished.most))
            self._start(unfinished)
        while pool.has_room() and not self._taken_back and self._may_read_on(workers):
            if not source.available:
                if self._input_is_slow:
                    self._collect()
                    if self._next in self._finished or self._taken_back:
                        break
                began = time.perf_counter()
                coming = source.peek(wait=False)
                self._input_is_slow = time.perf_counter() - began > CHUNK_SECONDS
                if isinstance(coming, End) or not coming:
                    return not coming
            first, share = source.read_count, math.ceil((source.available + self._items_out) / workers)
            # An event loop takes thousands of items before its first result tells what size suits.
            size = max(self._task_size, min(self._items_out // (_SPLIT * workers), self._most or share))
            got = source.read(min(size, share or 1))
            if isinstance(got, Block):
                self._start(self._hold(_Unfinished(self._task_for(got))))
            elif isinstance(got, Failure):
                self._finish(first, _Finished(got))
        return False

    def _may_read_on(self, workers: int) -> bool:
        """Each call that can go on at once gets its items, however large they are."""
        if self._source.read_count - self._next < TASKS_IN_FLIGHT * self._state.meter.stats.parallelism:
            return True
        if len(self._finished) < TASKS_IN_FLIGHT * workers:
            return not self._budget.is_spent
        return self._budget.allows_more(self._next not in self._finished)

    def _hold(self, unfinished: _Unfinished) -> _Unfinished:
        unfinished.nbytes = _TASK_BYTES + len(unfinished.task.block) * self._item_bytes
        self._unfinished[unfinished.task.first] = unfinished
        self._budget.held += unfinished.nbytes
        return unfinished

    def _start(self, unfinished: _Unfinished) -> None:
        self._items_out += len(unfinished.task.block)
        self._pool.submit(unfinished.task)

    def _finish(self, first: int, finished: _Finished) -> None:
        if (unfinished := self._unfinished.pop(first, None)) is not None:
            self._budget.held -= unfinished.nbytes
        self._finished[first] = finished
        self._budget.held += finished.nbytes

    def _split(self, unfinished: _Unfinished, count: int, takes_back: bool = True) -> None:
        """Leaves a task its first `count` items, and makes another task of the rest."""
        task, block = unfinished.task, unfinished.task.block
        if count < len(block):
            self._budget.held -= unfinished.nbytes
            unfinished.task = task._replace(block=block.slice(0, count))
            self._hold(unfinished)
            rest = task._replace(block=block.slice(count, len(block)), first=task.first + count)
            self._hold(_Unfinished(rest, most=unfinished.most))
            if takes_back:
                heapq.heappush(self._taken_back, rest.first)

    def _collect(self) -> None:
        for first, outcome in self._pool.finished():
            self._last_result = time.perf_counter()
            unfinished = self._unfinished[first]
            if isinstance(outcome, Lost):
                self._items_out -= len(unfinished.task.block)
                self._take_back(unfinished, outcome)
            else:
                self._accept(unfinished, outcome)

    def _accept(self, unfinished: _Unfinished, outcome: Outcome) -> None:
        meter, results, count = self._state.meter, outcome.results, len(outcome.results)
        stopped_early = count < len(unfinished.task.block) and not outcome.goes_on
        self._items_out -= len(unfinished.task.block) if stopped_early else count
        self._split(unfinished, count, stopped_early)
        meter.count_outcome(outcome.usage, results.ledger.cost, outcome.warming)
        meter.stats.startup += outcome.startup
        meter.stats.handoff += outcome.handoff
        meter.stats.process_cpu += outcome.process_cpu
        meter.stats.draws |= outcome.draws
        meter.profile.add(outcome.lines)
        if meter.profile.is_on and meter.is_slow(outcome.usage.wall):
            first, origins, ended = unfinished.task.first, self._source.origins, outcome.usage.ended
            count_slow_calls(meter, results.ledger.cost, first, origins, self._call.in_bulk, ended)
        blocks = [part for part in results.parts if isinstance(part, Block)]
        if not self._collected % _MEASURE_EVERY and blocks and isinstance(blocks[0], Objects):
            self._overhead = object_overhead(blocks[0].items[0])
        self._collected += 1
        given, made = unfinished.task.block.nbytes / count, sum([block.nbytes for block in blocks]) / count
        held = made + self._overhead + _ITEM_BYTES
        self._item_bytes = given + held
        pieces = len(results.parts) + len(results.ledger.series)  # each piece takes about `_TASK_BYTES`
        nbytes = pieces * _TASK_BYTES + count * held
        self._finish(unfinished.task.first, _Finished(results, nbytes, outcome.warming, outcome.usage.wall))
        seconds = (outcome.usage.wall - outcome.usage.runnable) / count
        fitting = self._state.chunk_size.next_task(
            meter.stats, count if stopped_early else self._task_size, given, made, seconds
        )
        self._task_size = min(fitting, self._most or fitting)

    def _take_back(self, unfinished: _Unfinished, lost: Lost) -> None:
        """A dead worker's task is given out again, in smaller tasks that close in on a fatal element."""
        block, first = unfinished.task.block, unfinished.task.first
        if lost is Lost.RUNNING:
            self._state.meter.stats.restarts += 1
            unfinished.most = math.ceil(len(block) / _SPLIT)
            unfinished.deaths += len(block) == 1
        if unfinished.deaths < MAX_TRIES:
            heapq.heappush(self._taken_back, first)
        else:
            reason = f"{self._call.label} lost its worker {MAX_TRIES} times at position {first} of its input"
            failure = self._state.failure(StageDiedError(reason))
            self._finish(first, _Finished(Chunk([failure], Ledger.blank(1))))
