"""The workers of a stage whose function is `async`: coroutines on the process's event loop."""

import asyncio
import copy
import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

import numpy as np

from raydata_stats.engine.calls.caller import Outcome, Task, with_generators
from raydata_stats.engine.calls.event_loop import event_loop, sample_awaits, working_for
from raydata_stats.engine.calls.workers import TASKS_IN_FLIGHT
from raydata_stats.engine.data.chunk import CHUNK_SECONDS, Chunk, as_parts
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.ownership import SCALARS, detached, taken
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.global_rng import build
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.measuring.meter import Meter, Usage
from raydata_stats.engine.recording import Recorder, current_sink
from raydata_stats.stats.ledger import Ledger
from raydata_stats.stats.run_length import total

_USUAL_THRESHOLDS = gc.get_threshold()
_OBJECTS_FOR_EACH_CALL = 8
"""The objects of a waiting call. Collecting more often finds only those, and takes a third of the time."""


class _Calls:
    """The calls of one task. They begin in order and end in any order, on the event loop's thread."""

    def __init__(self, task: Task, call: CallSpec, generators: Any) -> None:
        self.task, self.elements, self.generators = task, call.arguments(task.block), generators
        self.size = self.unfinished = len(self.elements)
        self.begun = self.handed_over = 0
        self.results: list[Any] = [None] * self.size
        self.seconds: list[float | None] = [None] * self.size  # None until the call has ended
        self.failed: list[int] = []
        self.entries: dict[int, list[tuple[Any, ...]]] = {}

    def hand_over(self, stop: int, call: CallSpec) -> Chunk:
        """The results that have not been handed over yet, of the calls before `stop`."""
        start, self.handed_over = self.handed_over, stop
        ledger, recorder = Ledger(np.array(self.seconds[start:stop])), Recorder(())
        for index in sorted(index for index in list(self.entries) if index < stop):
            for entry in self.entries.pop(index):
                recorder.record_for(index - start, *entry)
        recorder.write(ledger, call.scope)
        results, self.results[start:stop] = self.results[start:stop], [None] * (stop - start)
        breaks = sorted(index - start for index in self.failed.copy() if start <= index < stop)
        return Chunk(as_parts(results, breaks), ledger)


class _Worker:
    """A coroutine, and the call that it is making."""

    __slots__ = ("calls", "coroutine", "index")

    calls: _Calls | None
    coroutine: Any
    index: int

    def record(self, *entry: Any) -> bool:
        if (calls := self.calls) is not None:
            calls.entries.setdefault(self.index, []).append(entry)
        return calls is not None


class CoroutinePool:
    """Each worker is a coroutine that makes one call after another, for as long as any call is waiting."""

    def __init__(self, call: CallSpec, meter: Meter, wakeup: Wakeup, is_in_actor: bool) -> None:
        """The garbage collector is tuned only in an actor, since the loop's process is the user's."""
        self._is_in_actor = is_in_actor
        self._call, self._meter, self._wakeup = call, meter, wakeup
        self._events = event_loop()
        self._waiting: deque[_Calls] = deque()  # the tasks with calls that have not begun
        self._finished: deque[_Calls] = deque()
        self._error: BaseException | None = None
        # The stage's thread changes these:
        self._open: dict[int, _Calls] = {}  # by `Task.first`, in that order
        self._submitted, self._warming, self._look_at = 0, True, 0.0
        self._stop: Callable[[], None] | None = None
        # The event loop's thread changes these:
        self._function: Any = None
        self._workers: set[asyncio.Task[None]] = set()
        self._in_call: dict[Any, float] = {}  # by the worker's coroutine, when its call began
        self._working = self._ended = 0
        self._is_closing = False

    # On the stage's thread

    def size(self) -> int:
        return 1

    def active_calls(self) -> int:
        return min(self._submitted - self._ended, self._meter.stats.parallelism)

    def has_room(self) -> bool:
        """All calls may end in one turn of the event loop, so as many again must be waiting."""
        is_short = self._submitted - self._ended < TASKS_IN_FLIGHT * self._meter.stats.parallelism
        return is_short or len(self._waiting) < TASKS_IN_FLIGHT

    def submit(self, task: Task) -> None:
        generators = self._meter.draws.before() if task.sampled else None
        self._open[task.first] = calls = _Calls(task, self._call, generators)
        self._submitted += calls.size
        self._waiting.append(calls)
        self._stop = self._stop or self._events.start(self._serve)
        if self._working < self._meter.stats.parallelism or len(self._waiting) == 1:
            self._events.loop.call_soon_threadsafe(self._add_workers)

    def finished(self) -> Iterator[tuple[int, Outcome]]:
        """Now and then also gives the oldest task's first results, so that a slow call holds none back."""
        while self._finished:
            calls = self._open.pop(self._finished.popleft().task.first)
            self._meter.draws.after(calls.generators)
            yield self._outcome(calls, calls.size)
        if self._error is not None:
            raise self._error
        if self._open and (now := time.perf_counter()) >= self._look_at:
            self._look_at, calls = now + CHUNK_SECONDS, next(iter(self._open.values()))
            seconds = calls.seconds.copy()
            if None in seconds and (stop := seconds.index(None)) > calls.handed_over:
                yield self._outcome(calls, stop)

    def _outcome(self, calls: _Calls, stop: int) -> tuple[int, Outcome]:
        first = calls.task.first + calls.handed_over
        results = calls.hand_over(stop, self._call)
        self._events.count_work(self._meter)
        usage, warming, self._warming = Usage(total(results.ledger.cost)), self._warming, False
        return first, Outcome(results, usage, warming=warming, goes_on=stop < calls.size)

    def oldest_start(self) -> float | None:
        return min(self._in_call.copy().values(), default=None)

    def oldest_calls(self) -> range | None:
        for calls in self._open.copy().values():
            if None in (seconds := calls.seconds[: calls.begun]):
                position = calls.task.first + seconds.index(None)
                return range(position, position + 1)
        return None

    def end_pass(self) -> None:
        self._is_closing = True
        if self._stop is not None:
            self._stop()
        self._stop = self._error = None
        for held in self._open, self._waiting, self._finished:
            held.clear()

    # On the event loop's thread

    async def _serve(self) -> None:
        """Runs until the pass ends and cancels this coroutine."""
        exits = AsyncExitStack()
        try:
            objects = _OBJECTS_FOR_EACH_CALL * self._meter.stats.parallelism
            if self._is_in_actor and 0 < gc.get_threshold()[0] < objects:
                gc.set_threshold(objects)
                exits.callback(gc.set_threshold, *_USUAL_THRESHOLDS)
            began = time.perf_counter()
            self._function = await self._prepared(exits)
            self._meter.stats.startup += time.perf_counter() - began
            self._add_workers()
            await sample_awaits(self._events, self._meter.profile, self._in_call)
        except BaseException as error:
            self._fail(error)
        self._is_closing = True
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)
        await exits.aclose()

    async def _prepared(self, exits: AsyncExitStack) -> Any:
        """An async context manager is built or copied for this pass. Any other instance is kept."""
        function: Any = self._call.function
        if (storage := self._call.storage) is not None:
            function = storage.contents.pop() if storage.contents else build(function, storage)
        if isinstance(function, AbstractAsyncContextManager):
            function = copy.copy(function) if storage is None else function
            await exits.enter_async_context(function)
        elif storage is not None:
            exits.callback(storage.contents.append, function)
        return function

    def _fail(self, error: BaseException) -> None:
        if not self._is_closing:
            self._error = self._unexpected(error) if isinstance(error, asyncio.CancelledError) else error
            self._wakeup.set()

    def _unexpected(self, cancelled: BaseException) -> Exception:
        """Wraps a `CancelledError`, which the user's code would take for its own cancellation."""
        error = RuntimeError(f"{self._call.label} raised {cancelled!r}")
        error.__cause__ = cancelled
        return error

    def _add_workers(self) -> None:
        if self._function is not None and not self._is_closing:
            for _ in range(self.active_calls() - self._working):
                self._working += 1
                worker = self._events.loop.create_task(self._begin())
                self._workers.add(worker)
                worker.add_done_callback(self._workers.discard)

    async def _begin(self) -> None:
        worker = _Worker()
        current_sink.set(worker.record)
        worker.coroutine = self._work(worker)
        try:
            await working_for(self._meter.profile, worker.coroutine)
        except BaseException as error:
            self._fail(error)
        finally:
            self._working -= 1
            self._in_call.pop(worker.coroutine, None)
            worker.calls = worker.coroutine = None

    async def _work(self, worker: _Worker) -> None:
        """Keeps few new objects during a call: with thousands of calls, collecting them costs the most."""
        waiting, in_call, function, clock = self._waiting, self._in_call, self._function, time.perf_counter
        while waiting and not self._is_closing:
            worker.calls = calls = waiting[0]
            worker.index = index = calls.begun
            calls.begun += 1
            if calls.begun == calls.size:
                waiting.popleft()
                self._wakeup.set()
            task, element = calls.task, calls.elements[index]
            spreads = type(element) is tuple and self._call.spreads
            in_call[worker.coroutine] = began = clock()
            try:
                if task.replay_plan is None and task.entropy is None:
                    holder = [await (function(*element) if spreads else function(element))]
                else:
                    parts = element if spreads else (element,)
                    holder = [await self._call_as_before(task, task.first + index, parts)]
                calls.results[index] = holder[0] if type(holder[0]) in SCALARS else taken(holder)
                del holder
            except (Exception, asyncio.CancelledError) as error:
                if self._is_closing:
                    return
                failure = error if isinstance(error, Exception) else self._unexpected(error)
                calls.results[index] = Failure(failure, self._call.label)
                calls.failed.append(index)
            del in_call[worker.coroutine]
            calls.seconds[index] = clock() - began
            calls.unfinished -= 1
            self._ended += 1
            if not calls.unfinished:
                self._finished.append(calls)
                self._wakeup.set()

    async def _call_as_before(self, task: Task, position: int, parts: tuple[Any, ...]) -> Any:
        """In a replay, fails without a call where the call failed before, and retries where it worked."""
        if (plan := task.replay_plan) is not None:
            if position in plan.failures:
                raise plan.error(position)
            if plan.spares(position):
                return None
            for delay in plan.delays if position < plan.until else ():
                try:
                    return await self._called(task, position, tuple(map(detached, parts)))
                except Exception:
                    await asyncio.sleep(delay)
        return await self._called(task, position, parts)

    def _called(self, task: Task, position: int, parts: tuple[Any, ...]) -> Any:
        entropy, function = task.entropy, self._function
        return (function if entropy is None else with_generators(function, entropy, position))(*parts)
