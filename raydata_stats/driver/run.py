"""Handing a chain's elements over one by one, and committing their entries."""

import os
import threading
import time
import warnings
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from raydata_stats.actors.ranks import default_rank
from raydata_stats.driver.collector import StatsCollector
from raydata_stats.driver.failure_log import FailureLog
from raydata_stats.driver.monitor import Monitor
from raydata_stats.driver.supervisor import Supervisor
from raydata_stats.engine.chunk import END, Chunk, Position, as_items
from raydata_stats.engine.history import History, failures_in
from raydata_stats.engine.stream import Cancelled, EpochContext
from raydata_stats.plan.steps import Plan
from raydata_stats.stats.telemetry import RunStats

_TUNE_SECONDS = 0.45
_LONGEST_TUNE_WINDOW = 10.0


class Run:
    def __init__(
        self,
        plan: Plan,
        epoch_context: EpochContext,
        position: Position,
        tuned: dict[str, int],
        warned: set[str],
        convert: Callable[[Any], Any] | None,
    ) -> None:
        self._epoch_context = epoch_context
        self._plan = plan
        self._failures = FailureLog(plan.step, epoch_context.history.listed())
        self._warned = warned
        self._convert = convert
        self._chunk = Chunk()
        self._items: list[Any] = []
        self._breaks: list[int] = []  # the indices of the items that are not elements
        self._before = position  # where the chunk begins
        self._used = self._settled = 0
        self._plain = 0  # the chunk's items from `_used` up to here are elements
        self._broken: Exception | None = None
        self._closed = False
        self._taking = threading.RLock()
        self._settling = threading.RLock()
        self._monitor = Monitor(self._tick, self._finish)
        self._supervisor = supervisor = Supervisor(plan, tuned, self._monitor.wake)
        supervisor.description.run, supervisor.description.rank = os.urandom(8).hex(), default_rank()
        delimiter = plan.options.experimental_stats.delimiter
        self.collector = StatsCollector(
            supervisor.description, self._settle, supervisor.stages, plan.scopes, delimiter
        )
        self._stamp: Callable[[float], None] = self.collector.clock.stamps.append
        self._tunes = any(step.node.autotuned for step in plan.step.walk())
        self._tuned_from: RunStats | None = None
        self._tuned_at = 0.0

    def start(self) -> None:
        self._monitor.start()
        try:
            if not self._before.ended:
                self._supervisor.start()
        except BaseException:
            self.close()
            raise

    def take(self) -> Any:
        """The next element. Raises `StopIteration` at the end, and once closed."""
        with self._taking:
            self._stamp(time.perf_counter())
            try:
                index = self._used
                if index >= self._plain:
                    index = self._advance()
                items = self._items
                element, items[index] = items[index], None
                self._used = index + 1
                return element if self._convert is None else self._convert(element)
            finally:
                self._stamp(time.perf_counter())

    def _advance(self) -> int:
        """The index of the next element, pulling a chunk if need be. Uses and raises anything else."""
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
            return index
        self._used += 1
        if items[index] is END:
            self.close()
            raise StopIteration
        raise items[index].exception()

    def _pull(self) -> None:
        position, first = self.position(), not self._items
        try:
            chunk = self._supervisor.pull(self._with_history, position)
            (items, breaks), chunk.parts = as_items(chunk.parts), []
        except Cancelled:
            self.close()
            raise StopIteration from None
        except Exception as error:
            self._broken = error
            self.close()
            raise
        with self._settling:
            self._settle()
            if self._closed:  # by another thread, meanwhile
                raise StopIteration
            self._chunk, self._items, self._breaks, self._before = chunk, items, breaks, position
            self._used = self._settled = self._plain = 0
        if first:
            self.collector.clock.warmed()
        for message in chunk.ledger.warnings():
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn_explicit(message, UserWarning, "raydata_stats", 0)  # no line is to blame

    def _settle(self) -> None:
        with self._settling:
            chunk, start, stop = self._chunk, self._settled, self._used
            if stop > start:
                self._settled = stop
                ledger = chunk.ledger.slice(start, stop)
                for step_id, fact in ledger.facts():
                    self._plan.step.learn(step_id, fact)
                self._failures.add((past for past, _ in failures_in(ledger)), self._before)
                others = bisect_left(self._breaks, stop) - bisect_left(self._breaks, start)
                self.collector.add(ledger, stop - start - others)

    def position(self) -> Position:
        with self._settling:
            used = self._used
            return self._chunk.position(self._before, used) if used else self._before

    def _with_history(self) -> EpochContext:
        return self.checkpoint()[0]

    def checkpoint(self) -> tuple[EpochContext, Position]:
        """All that it takes to go on from where the loop is."""
        with self._settling:
            position = self.position()
            self._settle()
            history = History.of(self._failures.needed_at(position), position.marks)
        return self._epoch_context._replace(history=history), position

    def close(self) -> None:
        self._closed, self._plain = True, 0
        self._supervisor.token.cancel()
        self._monitor.stop()

    def _tick(self) -> None:
        self._supervisor.reconcile()
        self.collector.tick()
        if self._tunes and self._items and time.monotonic() - self._tuned_at > _TUNE_SECONDS:
            self._tuned_at = time.monotonic()
            self._tune()

    def _tune(self) -> None:
        """Judges the time since the last change, or since workers that it asked for arrived."""
        from raydata_stats.diagnosis.tuning import tune  # actors that build datasets import this module too

        if self._supervisor.changing:
            self._tuned_from = None
            return
        before, now = self._tuned_from, self.collector.telemetry(True)
        if before is not None and (values := tune(before, now)):
            self._supervisor.tune(values)
            self._tuned_from = now
        elif before is None or now.consumer.wall - before.consumer.wall > _LONGEST_TUNE_WINDOW:
            self._tuned_from = now

    def _finish(self) -> None:
        self.collector.clock.stop()
        try:
            self._supervisor.stop(self.collector.watched)
        finally:
            self.collector.finish()
            self._stamp = lambda _: None
