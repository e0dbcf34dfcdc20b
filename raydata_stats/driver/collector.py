"""What one pass of a pipeline has handed over, on its way to the aggregators."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raydata_stats.driver import reporting
from raydata_stats.driver.loop import timeline
from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.identity import Identity
from raydata_stats.driver.loop.loader import Loader
from raydata_stats.driver.tags import REPORT_SECONDS, Tag
from raydata_stats.service.client import client_at
from raydata_stats.stats.ledger import STATISTICS, Key, Ledger, Scope, commit
from raydata_stats.stats.run_length import Numbers
from raydata_stats.stats.telemetry import RunStats, StageStats
from raydata_stats.stats.totals import Totals

_MOST_PENDING = 200_000  # numbers held, with `_SMALL` more for each piece
_SMALL = 256


@dataclass(eq=False)
class _Source:
    """The stages of this pass, as the pass's `Loader` reads them."""

    stages: Callable[[bool], list[StageStats]]
    tick: Callable[[], list[StageStats]]


class StatsCollector:
    """Entries wait here to be committed in bulk. Any thread may call any method."""

    def __init__(
        self,
        description: RunStats,
        settle: Callable[[], None],
        stages: Callable[[bool], list[StageStats]],
        buffers: Callable[[], list[StageStats]],
        scopes: Sequence[Scope],
        delimiter: str,
    ) -> None:
        """`settle` calls `add` for all that was handed over.

        `stages(fresh)` gives the telemetry, and `buffers` the prefetches' part, which is read between
        reports.
        """
        self._description, self._settle, self._source = description, settle, _Source(stages, buffers)
        self.marks = timeline.Pass(Loader(description))
        self.marks.loader.sources.append(self._source)
        self._scopes, self._delimiter = list(scopes), delimiter
        self._default: Scope | None = None
        self._tags: list[Tag] = []
        self._outer: Loader | None = None
        self._reporters: dict[tuple[str, str], reporting.Reporter] = {}
        self.items = self.delivered = 0
        """How many items' entries have been added, and how many of those items were elements."""
        self._pending: list[tuple[Key, Numbers]] = []
        self._deltas: list[tuple[Scope, Totals]] = []
        self._entries = self._unreported = 0
        self._reported_at = time.monotonic()
        self._lock = threading.RLock()
        reporting.register(self)

    @property
    def watched(self) -> bool:
        return bool(self._default or self._scopes or self._tags or self._outer)

    def attach(self, scope: Scope, rank: int | None) -> None:
        """From the next element on, `scope` takes the entries that have no scope."""
        self._settle()
        with self._lock:
            self._commit()
            self._default, self._description.rank = scope, rank

    def outermost_tag(self) -> Tag | None:
        """The tag that is to get the telemetry."""
        scopes = self._outermost()
        return Tag.at(scopes[-1].address, scopes[-1].tag, self._description.rank) if scopes else None

    def report_to(self, tag: Tag, identity: Identity, earlier: Loader | None) -> None:
        """`earlier` is the loader of which this pass is a later epoch, if any."""
        timeline.account()
        if earlier not in (None, self.marks.loader) and not self._tags and not self.marks.batches:
            self.marks.move_to(earlier)
        loader = self.marks.loader
        loader.identity = loader.identity or identity
        if self.marks.closed_at is None:
            self._tags.append(tag)
            tag.pass_began(loader)
            self.marks.lane().connect()

    def show_as(self, outer: Loader) -> None:
        """`outer` is the pipeline as `watch` times it from outside, and gets the stages of this pass."""
        self._outer, outer.description = outer, self._description
        outer.sources = [*outer.sources, self._source]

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
                self.delivered += delivered
                self._unreported += delivered
                self._pending += entries
                self._entries += size
            if self._entries > _MOST_PENDING:
                self._total_pending()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._tags = []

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
        """Adds the pending entries up. Only the last line changes state, since an interrupt may come."""
        by_key: dict[Key, list[Numbers]] = {}
        for key, values in (pending := self._pending):
            by_key.setdefault(key, []).append(values)
        deltas: dict[Scope, Totals] = {}
        for key, parts in by_key.items():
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
        timeline.account()
        return self.marks.loader.read()

    def collect(self, telemetry: bool) -> list[reporting.Reporter]:
        """Collects only the totals. A `Tag` reports the telemetry."""
        self._settle()
        with self._lock:
            self._commit()
            return list(self._reporters.values())

    def tick(self) -> None:
        if time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.monotonic()
            timeline.account()
            for reporter in self.collect(False):
                reporter.send()

    def finish(self) -> None:
        loader, reporters = self.marks.loader, self.collect(False)
        for reporter in reporters:  # the totals travel while the telemetry is gathered
            reporter.send_final()
        try:
            timeline.account()
            if self._tags:
                loader.retire(self._source)
            if self._outer:
                self._outer.retire(self._source)
        except Exception as error:
            give_up(error, [loader, self._outer])
        loader.open_passes.discard(self.marks)
        loader.sources = [each for each in loader.sources if each is not self._source]
        for tag in self._tags:
            if not tag.is_automatic:
                tag.pass_ended()
        for reporter in reporters:
            reporter.finish()
        reporting.unregister(self)
        with self._lock:
            self._settle, self._source = lambda: None, _Source(lambda _: [], list)  # both refer to the run
            self._reporters, self._scopes, self._default = {}, [], None  # these keep an aggregator alive
