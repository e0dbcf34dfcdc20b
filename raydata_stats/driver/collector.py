"""What one run has handed over, on its way to the aggregators."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from raydata_stats.actors.client import client_at
from raydata_stats.driver import reporting
from raydata_stats.driver.loop_clock import LoopClock
from raydata_stats.driver.origin import origin
from raydata_stats.stats.ledger import STATISTICS, Key, Ledger, Scope, commit
from raydata_stats.stats.run_length import Numbers
from raydata_stats.stats.telemetry import ConsumerStats, RunStats, StageStats, TimelinePoint
from raydata_stats.stats.totals import Totals

REPORT_SECONDS = 1.0
MOST_POINTS = 100
_MOST_PENDING = 200_000  # numbers held, with `_SMALL` more for each piece
_SMALL = 256


class StatsCollector:
    """Entries wait here to be committed in bulk. Any thread may call any method."""

    def __init__(
        self,
        description: RunStats,
        settle: Callable[[], None],
        stages: Callable[[bool], list[StageStats]],
        buffers: Callable[[], list[StageStats]] = list,
        scopes: Sequence[Scope] = (),
        delimiter: str = "_",
    ) -> None:
        """`settle` calls `add` for all that was handed over.

        `stages(fresh)` gives the telemetry, and `buffers` the part of it that is read between reports.
        """
        self.clock = LoopClock()
        self._description, self._settle, self._stages, self._buffers = description, settle, stages, buffers
        self._scopes, self._delimiter = list(scopes), delimiter
        self._default: Scope | None = None
        self._observer: tuple[reporting.Reporter, Callable[[RunStats], RunStats]] | None = None
        self._began = datetime.now()
        self._reporters: dict[tuple[str, str], reporting.Reporter] = {}
        self.items = 0
        """How many items' entries have been added."""
        self._pending: list[tuple[Key, Numbers]] = []
        self._deltas: list[tuple[Scope, Totals]] = []
        self._entries = self._unreported = 0
        self._timeline = _Timeline()
        self._reported_at = time.monotonic()
        self._lock = threading.RLock()
        reporting.register(self)

    @property
    def watched(self) -> bool:
        return bool(self._default or self._scopes or self._observer)

    def attach(self, scope: Scope, rank: int | None) -> None:
        """From the next element on, `scope` takes the entries that have none, and the telemetry."""
        self._settle()
        with self._lock:
            self._commit()
            self._default, self._description.rank = scope, rank

    def observe(self, scope: Scope, rank: int | None, changed: Callable[[RunStats], RunStats]) -> None:
        """`scope` gets the telemetry as `changed` makes it, whoever else gets that and the entries."""
        self._observer = reporting.Reporter(client_at(scope.address), scope.tag, rank), changed

    def add(self, ledger: Ledger, delivered: int, first: int = 0) -> None:
        """Adds the entries of the items from number `first` on, unless they have been added."""
        with self._lock:
            entries = [
                (key, values)
                for key, (values, _) in ledger.series.items()
                if key.kind in STATISTICS and (key.scope or self._default)
            ]
            size = sum([len(getattr(values, "firsts", values)) + _SMALL for _, values in entries])
            if first == self.items:  # signal handlers run only at calls and loops, so this is all or nothing
                self.items += ledger.items
                self.clock.delivered += delivered
                self._unreported += delivered
                self._pending += entries
                self._entries += size
            if self._entries > _MOST_PENDING:
                self._total_pending()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.clock.after_fork()

    def _reporter(self, scope: Scope) -> reporting.Reporter:
        if (place := (scope.address, scope.tag)) not in self._reporters:
            self._reporters[place] = reporting.Reporter(
                client_at(scope.address), scope.tag, self._description.rank
            )
        return self._reporters[place]

    def _outermost(self) -> list[Scope]:
        """One scope of each aggregator. The last is the outermost of all."""
        scopes = [*self._scopes, *filter(None, [self._default])]
        return [
            scope
            for i, scope in enumerate(scopes)
            if all(s.address != scope.address for s in scopes[i + 1 :])
        ]

    def _total_pending(self) -> None:
        """It changes nothing until its last line, since the loop's thread may be interrupted."""
        series: dict[Key, list[Numbers]] = {}
        for key, values in (pending := self._pending):
            series.setdefault(key, []).append(values)
        deltas: dict[Scope, Totals] = {}
        for key, parts in series.items():
            scope = key.scope or self._default
            assert scope is not None
            commit(key, parts, deltas.setdefault(scope, Totals()), scope, self._delimiter)
        totalled = list(deltas.items())
        if self._pending is pending:  # else a signal handler has read the statistics meanwhile
            self._deltas, self._pending, self._entries = self._deltas + totalled, [], 0

    def _commit(self) -> None:
        self._total_pending()
        while self._deltas:
            scope, delta = self._deltas.pop(0)
            self._reporter(scope).add(delta, 0)
        for scope in self._outermost():
            self._reporter(scope).add(Totals(), self._unreported)
        self._unreported = 0

    def telemetry(self) -> RunStats:
        description = replace(self._description)  # first, so that only the last stages count as finished
        stages = self._stages(True)
        self._settle()
        with self._lock:
            restarts = sum(stage.restarts for stage in stages)
            run = replace(description, consumer=self.clock.read(), stages=stages, restarts=restarts)
            return replace(run, series=self._timeline.extended(run))

    def collect(self, telemetry: bool) -> list[reporting.Reporter]:
        if telemetry and self.watched and not self._description.origin:
            self._description.origin = origin(self._began, self._description.machine_cores)
        run = self.telemetry() if telemetry and self.watched else None
        self._settle()
        with self._lock:
            self._commit()
            # Another thread may have finished the run meanwhile.
            if run is not None and run.finished == self._description.finished:
                for scope in self._outermost()[-1:]:
                    self._reporter(scope).set_telemetry(run)
                if self._observer:
                    self._observer[0].set_telemetry(self._observer[1](run))
            return [*self._reporters.values(), *(self._observer[:1] if self._observer else ())]

    def tick(self) -> None:
        self.clock.look_for_devices()
        if time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.monotonic()
            self.clock.fold()
            for reporter in self.collect(True):
                reporter.send()
        elif self.watched and self._timeline.wants_extra_point(self.clock.age):
            stages = self._buffers() if self._timeline.has_begun else self._stages(False)
            self._settle()
            with self._lock:
                self._timeline.add(self.clock.read(), stages)

    def finish(self) -> None:
        self._description.finished = True
        for reporter in self.collect(True):
            reporter.finish()
        reporting.unregister(self)
        with self._lock:
            self._settle, self._stages = lambda: None, lambda _: []  # these refer to the run and its data
            self._buffers = list
            self._reporters, self._scopes, self._default = {}, [], None  # they keep an aggregator alive
            self._observer = None


class _Timeline:
    """Points of a run, thinned so that they always span all of it."""

    def __init__(self) -> None:
        self._points: list[TimelinePoint] = []
        self._spacing = 0.2
        self._filled: dict[str, tuple[float, int]] = {}
        self._memory: dict[str, int] = {}
        self._reported_at = 0.0  # the last point that had all stages

    @property
    def has_begun(self) -> bool:
        return bool(self._points)

    def wants_extra_point(self, wall: float) -> bool:
        """Only a young run has points between its reports."""
        spacing = max(self._spacing, wall / 8)
        return (
            spacing < REPORT_SECONDS / 2 and wall - (self._points[-1].wall if self._points else 0) >= spacing
        )

    def extended(self, run: RunStats) -> list[TimelinePoint]:
        wall = run.consumer.wall
        if run.finished or wall - self._reported_at >= max(
            self._spacing, min(wall / 8, 0.9 * REPORT_SECONDS)
        ):
            self._reported_at = wall
            self.add(run.consumer, run.stages)
        return self._points.copy()

    def add(self, loop: ConsumerStats, stages: list[StageStats]) -> None:
        """Where the stages tell no memory, it is that of the point before."""
        self._memory = {stage.memory_owner: stage.memory for stage in stages if stage.memory} or self._memory
        point = TimelinePoint(loop.wall, loop.delivered, loop.waiting, loop.stepping, memory=self._memory)
        point.open_wait = max(loop.waiting - loop.waits.sum, 0.0)
        for stage in stages:
            fill, taken = self._filled.get(stage.name, (0.0, 0))
            if stage.capacity and stage.elements_out > taken:
                point.fill[stage.name] = min((stage.fill - fill) / (stage.elements_out - taken), 1.0)
                self._filled[stage.name] = stage.fill, stage.elements_out
        self._points.append(point)
        if len(self._points) > MOST_POINTS:
            self._points, self._spacing = self._points[::2], self._spacing * 2
