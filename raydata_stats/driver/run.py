"""Handing a pipeline's elements over one by one, and committing their entries."""

import functools
import math
import os
import threading
import time
import warnings
import weakref
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raydata_stats.driver.collector import StatsCollector
from raydata_stats.driver.delivered import Deliveries
from raydata_stats.driver.failure_log import FailureLog
from raydata_stats.driver.loop.lane import FAILED
from raydata_stats.driver.monitor import Monitor
from raydata_stats.driver.stall import StallWatch
from raydata_stats.driver.supervisor import Supervisor
from raydata_stats.driver.undelivered import Undelivered, UndeliveredLog
from raydata_stats.engine.data.chunk import END, Chunk, Position, as_items
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.history import History, failures_in
from raydata_stats.engine.interrupts import LoopWait
from raydata_stats.engine.streams.stream import Cancelled
from raydata_stats.errors import DeadlineExceededError, FailedPreconditionError
from raydata_stats.operators.ignore_errors import error_of_empty_epoch, raised_for_empty_epoch
from raydata_stats.plan.ops import Plan
from raydata_stats.ranks import default_rank
from raydata_stats.stats.ledger import Scope
from raydata_stats.stats.telemetry import RunStats

_TUNE_SECONDS = 0.45
_LONGEST_TUNE_WINDOW = 10.0
_FORKED = (
    "This iterator was started in the process that this one was forked from, and its actors serve only that. "
    "Use multiprocessing's 'spawn' method and make the iterator in the child, or set options.placement = "
    "'local'."
)

_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Run:
    """One epoch of a pipeline, as the loop sees it.

    A signal handler may raise at any call here. So each change of state is one statement without a call,
    and whatever comes before that statement can be done again.
    """

    def __init__(
        self,
        plan: Plan,
        epoch_context: EpochContext,
        position: Position,
        tuned: dict[str, int],
        warned: set[str],
        convert: Callable[[Any], Any] | None,
        undelivered: Undelivered | None,
    ) -> None:
        entered = time.perf_counter()
        self._epoch_context = epoch_context
        self._plan = plan
        self._failures = FailureLog(plan.op, epoch_context.history.listed())
        self._undelivered = None if undelivered is None else UndeliveredLog(undelivered)
        self._warn = functools.partial(_warn_once, warned)  # a method would keep the run in a cycle
        self._convert = convert
        self._chunk = Chunk()
        self._items: list[Any] = []
        self._breaks: list[int] = []  # the indices of the items that are not elements
        self._before = position  # where the chunk begins
        self._first = position.used
        self._used = 0
        self._plain = 0  # the chunk's items from `_used` up to here are elements
        self._broken: Exception | None = None
        self._closed = False
        self._taking = threading.RLock()
        self._settling = threading.RLock()
        self._monitor = Monitor(self._tick, self._finish, self._stopping)
        self._supervisor = supervisor = Supervisor(plan, epoch_context, tuned, self._monitor.wake, self._warn)
        self._stall = StallWatch(supervisor.stages, lambda: supervisor.rebuilding, plan.options.timeout)
        supervisor.description.epoch, supervisor.description.rank = epoch_context.path[0], default_rank()
        supervisor.description.length = plan.op.cardinality
        delimiter = plan.options.experimental_stats.delimiter
        self._deliveries = Deliveries(plan.op, position.marks)
        self.collector = StatsCollector(
            supervisor.description,
            self._settle,
            self._deliveries.telling(supervisor.stages, self._settle),
            supervisor.buffers,
            plan.scopes,
            delimiter,
        )
        self._marks = self.collector.marks
        self._marks.begin(entered)
        self._here = self._marks.here
        self._tunes = any(op.node.autotuned for op in plan.op.walk())
        self._tuned_from: RunStats | None = None
        self._tuned_at = 0.0
        _runs.add(self)

    def attach(self, scope: Scope, rank: int | None) -> None:
        self.collector.attach(scope, rank)
        self._supervisor.sample()

    def start(self) -> None:
        if self.collector.watched:
            self._supervisor.sample()
        self._monitor.start()
        try:
            if not self._before.ended:
                self._supervisor.start()
            self._marks.begun()
        except Cancelled:  # closed by another thread
            self.close()
        except BaseException:
            self.close()
            raise

    def take(self) -> Any:
        """The next element. Raises `StopIteration` at the end, and once closed."""
        with self._taking:
            lane = getattr(self._here, "lane", None) or self._marks.lane()
            try:
                lane.enter(time.perf_counter())
                index = self._used
                if index >= self._plain:
                    index = self._advance()
                items = self._items
                self._used = index + 1
                element, items[index] = items[index], None
                if self._convert is not None:
                    element = self._convert(element)
                lane.leave(time.perf_counter())
                return element
            except BaseException:
                self._plain = 0
                lane.leave_without_batch(FAILED)
                raise

    def _advance(self) -> int:
        """The next element's index, pulling a chunk if need be. Uses up and raises a failure or the end."""
        self._marks.lane().ensure_entered()
        if self._broken is not None:
            raise self._broken.with_traceback(None)
        if self._closed or self.position().ended:
            self.close()
            raise StopIteration
        if self._used == len(self._items):
            self._pull()
        items, breaks, index = self._items, self._breaks, self._used
        following = bisect_left(breaks, index)
        plain = breaks[following] if following < len(breaks) else len(items)
        if plain > index:
            self._plain = plain
            if self._closed:  # another thread closed the run, and the last line may have overwritten its 0
                raise StopIteration
            return index
        self._used += 1
        if items[index] is END:
            self._supervisor.description.length = self.used - 1
            self.close()
            if (ignored := error_of_empty_epoch(self._before, self._chunk)) is not None:
                raise raised_for_empty_epoch(ignored)
            raise StopIteration
        raise items[index].exception()

    def _pull(self) -> None:
        position, began = self.position(), time.monotonic()
        wait = LoopWait(began + (self._plan.options.timeout or math.inf))
        try:
            self._stall.since = began
            if (chunk := self._supervisor.pull(self._with_history, position, wait)) is None:
                wait.interrupt = DeadlineExceededError(self._stall.describe())
                raise wait.interrupt
            items, breaks = as_items(chunk.parts)
        except Cancelled:
            self.close()
            raise StopIteration from None
        except Exception as error:
            if wait.interrupt_behind(error) is None:
                self._broken = error
                self.close()
            raise
        finally:
            self._stall.since = wait.interrupt = None
        for message in chunk.ledger.warnings():
            self._warn(message)
        with self._settling:
            self._settle()
            if self._closed:  # by another thread, meanwhile
                raise StopIteration
            state = chunk, items, breaks, position, 0, 0, list[Any]()
            self._chunk, self._items, self._breaks, self._before, self._used, self._plain, chunk.parts = state

    def _settle(self) -> None:
        with self._settling:
            chunk, stop, settled = self._chunk, self._used, self.collector.items
            start = self._first + settled - self._before.used
            if stop > start:
                ledger = chunk.ledger.slice(start, stop)
                for op_id, fact in ledger.facts():
                    self._plan.op.record_fact(op_id, fact)
                self._failures.add((past for past, _ in failures_in(ledger)), self._before)
                if self._undelivered is not None:
                    self._undelivered.add(ledger, settled)
                others = self._breaks[bisect_left(self._breaks, start) : bisect_left(self._breaks, stop)]
                if self.collector.watched:
                    ledger = self._deliveries.with_entries(ledger, settled, [at - start for at in others])
                self.collector.add(ledger, stop - start - len(others), settled)

    @property
    def used(self) -> int:
        """The items that the loop has taken in this epoch."""
        return self._before.used + self._used

    def take_end(self) -> None:
        """If the end is the next item, uses the end."""
        with self._taking, suppress(StopIteration):
            if self._used == len(self._items) and not self._closed:
                self._pull()
            if self._items[self._used : self._used + 1] and self._items[self._used] is END:
                self.take()

    def position(self, unused: int = 0) -> Position:
        with self._settling:
            used = max(self._used - unused, 0)
            return self._chunk.position(self._before, used) if used else self._before

    def _with_history(self) -> EpochContext:
        return self.checkpoint()[0]

    def checkpoint(self, unused: int = 0) -> tuple[EpochContext, Position, int]:
        """All that it takes to go on from where the loop is, and how many errors the loop has got."""
        with self._settling:
            position = self.position(unused)
            self._settle()
            history = History.of(self._failures.needed_at(position), position.marks)
            errors = max(self.collector.items - self.collector.delivered - position.ended, 0)
        return self._epoch_context._replace(history=history), position, errors

    def saved(self, unused: int) -> tuple[EpochContext, Position, int, Undelivered | None]:
        """Like `checkpoint`, with the records that have been read and not delivered."""
        with self._settling:
            saved = self.checkpoint(unused)
            return *saved, None if self._undelivered is None else self._undelivered.now(
                min(unused, self._used)
            )

    def close(self) -> None:
        self._closed, self._plain = True, 0
        self._marks.close()
        self._monitor.stop()

    def _stopping(self) -> None:
        self._supervisor.cancel()

    def _after_fork(self) -> None:
        """The threads that held the locks are not in this process."""
        self._taking, self._settling = threading.RLock(), threading.RLock()
        self.collector.after_fork()
        if not self._supervisor.after_fork() and not self._closed:
            self._broken, self._plain = FailedPreconditionError(_FORKED), 0

    def _tick(self) -> None:
        self._supervisor.reconcile()
        self.collector.tick()
        if message := self._stall.tick():
            self._warn(message)
        if self._tunes and self._items and time.monotonic() - self._tuned_at > _TUNE_SECONDS:
            self._tuned_at = time.monotonic()
            self._tune()

    def _tune(self) -> None:
        """Judges the time since the last change, or since the workers that tuning asked for arrived."""
        from raydata_stats.diagnosis.tuning import tune  # actors that build datasets import this module too

        if self._supervisor.changing:
            self._tuned_from = None
            return
        before, now = self._tuned_from, self.collector.telemetry()
        if before is not None and (values := tune(before, now)):
            self._supervisor.tune(values)
            self._tuned_from = now
        elif before is None or now.consumer.wall - before.consumer.wall > _LONGEST_TUNE_WINDOW:
            self._tuned_from = now

    def _finish(self) -> None:
        self._marks.close()
        try:
            self._supervisor.stop(self.collector.watched)
        finally:
            self.collector.finish()


def _warn_once(warned: set[str], message: str) -> None:
    if message not in warned:
        warned.add(message)
        warnings.warn_explicit(message, UserWarning, "raydata_stats", 0)  # no line is to blame


def _after_fork() -> None:
    for run in list(_runs):
        run._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
