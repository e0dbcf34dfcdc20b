"""What an aggregator knows, free of Ray, threads and storage.

A live reporter's totals are kept apart, since its next report replaces them. To *fold* a reporter is to add
its totals for good to the totals of its tag and rank. The dataclasses' field names are also keys in the state
file.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from raydata_stats.aggregation.encoded_snapshot import EncodedSnapshot
from raydata_stats.aggregation.mergeable_totals import MergeableTotals
from raydata_stats.aggregation.protocol import Receipt, Report, ReportPart
from raydata_stats.limits import MAX_STATISTICS, MAX_TAGS
from raydata_stats.stats.totals import Totals

SILENT_AFTER = 15.0  # seconds without a report, after which snapshots mention a gap
FOLD_AFTER = 300.0  # seconds without a report, after which the reporter is taken for dead
_MOST_FLOORS = 4096  # folded reporters whose late or repeated reports are still recognised
_FINISHED = 1 << 62  # the floor of a reporter that has sent its final report


@dataclass
class _ReporterState:
    """A live reporter's last report. `Report` and `Receipt` describe the fields."""

    tag: str
    rank: int | None
    began: int
    floor: int = 0
    sequence: int = 0
    delivered: int = 0
    parts: list[ReportPart] = field(default_factory=list)
    heard: float = 0.0
    """When it last reported, by the monotonic clock."""


@dataclass
class _RankTotals:
    """What one rank's finished reporters left under one tag, and its latest telemetry."""

    folded: MergeableTotals | str = field(default_factory=MergeableTotals)
    run: str | None = None
    began: int = 0
    lost: int = 0
    """Reporters that were taken for dead."""

    def totals(self) -> MergeableTotals:
        return MergeableTotals.from_text(self.folded) if isinstance(self.folded, str) else self.folded

    def text(self) -> str:
        return self.folded if isinstance(self.folded, str) else self.folded.to_text()


class AggregatorState:
    """Holds the last report of each live reporter, and folds finished ones together by tag and rank."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.delivered = 0
        """Elements delivered under all tags. A reset leaves it alone."""
        self._clock = clock
        self._last_stamp = 0
        self._live: dict[str, _ReporterState] = {}
        self._floors: dict[str, int] = {}
        """For each folded reporter, the last sequence number that has been counted."""
        self._tags: dict[str, dict[int | None, _RankTotals]] = {}
        """The tag that finished longest ago is first."""
        self._resets: dict[str | None, int] = {}
        """The stamp of each tag's last reset, and under None that of the last reset of all tags."""
        self._gaps: list[str] = []
        self._evicted = 0

    def receive(self, report: Report) -> Receipt:
        if self._floors.get(report.reporter) == _FINISHED:
            return Receipt(report.sequence, 0, {}, report.began)
        reporter = self._live.get(report.reporter) or self._admit(report)
        reporter.heard = self._clock()
        if report.sequence > reporter.sequence:
            self._update(reporter, report)
        stamps = {part.sequence: part.stamp for part in reporter.parts}
        refused = self._fold(report.reporter, _FINISHED) if report.final else 0
        return Receipt(report.sequence, reporter.floor, stamps, reporter.began, refused)

    def read(
        self, tag: str | None = None, rank: int | None = None, telemetry: bool = True
    ) -> EncodedSnapshot:
        def wanted(its_tag: str, its_rank: int | None) -> bool:
            return tag in (None, its_tag) and rank in (None, its_rank)

        ranks: dict[int | None, MergeableTotals] = defaultdict(MergeableTotals)
        runs, silent = [], []
        for its_tag, by_rank in self._tags.items():
            for its_rank, rank_totals in by_rank.items():
                if wanted(its_tag, its_rank):
                    ranks[its_rank].merge(rank_totals.totals(), limit=math.inf)
                    runs += [(rank_totals.began, rank_totals.run)] if telemetry and rank_totals.run else []
                    silent += [(its_tag, its_rank)] if rank_totals.lost else []
        now = self._clock()
        for reporter in self._live.values():
            if wanted(reporter.tag, reporter.rank):
                for part in reporter.parts:
                    ranks[reporter.rank].merge(MergeableTotals.from_text(part.totals), part.stamp, math.inf)
                silent += [(reporter.tag, reporter.rank)] if now - reporter.heard > SILENT_AFTER else []

        gaps = self._gaps + _gaps_from_silence(silent)
        if any(each.refused for each in ranks.values()):
            gaps.append(f"Statistics past the limit of {MAX_STATISTICS:,} under one tag were left out.")
        if self._evicted and tag not in self._tags:
            gaps.append(
                f"Finished tags past the limit of {MAX_TAGS:,} were evicted: {self._evicted:,} so far."
            )
        totals = _across_ranks(list(ranks.values()))
        return EncodedSnapshot(
            totals, [run for _, run in sorted(runs)], sorted(self._tags), gaps, self._evicted, tag
        )

    def reset(self, tag: str | None = None) -> None:
        self._resets.pop(tag, None)
        self._resets[tag] = self._stamp()
        _keep_last(self._resets, MAX_TAGS)
        for reporter in self._live.values():
            if tag in (None, reporter.tag):
                reporter.floor, reporter.parts = reporter.sequence, []
        if tag is None:
            self._tags, self._gaps, self._evicted = {}, [], 0
        else:
            self._tags.pop(tag, None)

    def absorb(self, other: "AggregatorState", age: float | None = None) -> None:
        """Adds another process's state, for reading. `age` is the seconds since that was saved."""
        for tag, by_rank in other._tags.items():
            for rank, theirs in by_rank.items():
                own = self._tags.setdefault(tag, {}).setdefault(rank, _RankTotals())
                own.totals().merge(theirs.totals(), limit=math.inf)
                own.lost += theirs.lost
                if theirs.run and theirs.began >= own.began:
                    own.run, own.began = theirs.run, theirs.began
        for name, reporter in other._live.items():
            self._live[name] = replace(reporter, heard=reporter.heard if age is None else self._clock() - age)
        self._gaps = list(dict.fromkeys([*self._gaps, *other._gaps]))
        self._evicted += other._evicted

    def note_gap(self, sentence: str) -> None:
        if sentence not in self._gaps:
            self._gaps.append(sentence)

    def fold_silent(self, after: float = FOLD_AFTER) -> None:
        """Folds in what long-silent reporters had sent. One that comes back goes on from there."""
        now = self._clock()
        for name, reporter in list(self._live.items()):
            if now - reporter.heard >= after:
                self._rank_totals(reporter).lost += 1
                self._fold(name, reporter.sequence)

    def _stamp(self) -> int:
        """The time in µs, made to rise with every call. Unlike a count, it also rises across restarts."""
        self._last_stamp = max(self._last_stamp + 1, time.time_ns() // 1000)
        return self._last_stamp

    def _admit(self, report: Report) -> _ReporterState:
        reporter = _ReporterState(report.tag, report.rank, report.began or self._stamp())
        if report.reporter in self._floors:
            reporter.floor = reporter.sequence = self._floors.pop(report.reporter)
            reporter.delivered = report.delivered
            rank_totals = self._rank_totals(reporter)
            rank_totals.lost = max(rank_totals.lost - 1, 0)
        self._live[report.reporter] = reporter
        return reporter

    def _update(self, reporter: _ReporterState, report: Report) -> None:
        # After a restart, a reset can come before the reports that it has to wipe.
        reset = max(self._resets.get(None, 0), self._resets.get(reporter.tag, 0))
        parts = list(map(ReportPart._make, report.parts))  # they arrive as plain tuples
        reporter.floor = max([reporter.floor, *(part.sequence for part in parts if 0 < part.stamp < reset)])
        known = {part.sequence: part.stamp for part in reporter.parts}
        reporter.parts = [
            ReportPart(part.sequence, part.stamp or known.get(part.sequence) or self._stamp(), part.totals)
            for part in parts
            if part.sequence > reporter.floor
        ]
        self.delivered += report.delivered - reporter.delivered
        reporter.sequence, reporter.delivered = report.sequence, report.delivered
        rank_totals = self._rank_totals(reporter)
        if report.run and reporter.began >= rank_totals.began:
            rank_totals.run, rank_totals.began = report.run, reporter.began

    def _rank_totals(self, reporter: _ReporterState) -> _RankTotals:
        by_rank = self._tags.setdefault(reporter.tag, {})
        if reporter.rank not in by_rank:
            by_rank[reporter.rank] = _RankTotals()
        return by_rank[reporter.rank]

    def _fold(self, name: str, floor: int) -> int:
        """Returns how many of the reporter's statistics found no room."""
        reporter = self._live.pop(name)
        self._floors[name] = floor
        _keep_last(self._floors, _MOST_FLOORS)
        rank_totals = self._rank_totals(reporter)
        folded = rank_totals.totals()
        refused = folded.refused
        for part in reporter.parts:
            folded.merge(MergeableTotals.from_text(part.totals), part.stamp)
        # Text is far smaller. Only untagged totals stay decoded, since each `add_scalar` lands in them.
        rank_totals.folded = folded if (reporter.tag, reporter.rank) == ("", None) else folded.to_text()
        self._tags[reporter.tag] = self._tags.pop(reporter.tag)
        self._evict()
        return folded.refused - refused

    def _evict(self) -> None:
        if (excess := len(self._tags) - MAX_TAGS) > 0:
            live = {reporter.tag for reporter in self._live.values()}
            for tag in [tag for tag in self._tags if tag not in live][:excess]:
                del self._tags[tag]
                self._evicted += 1

    def to_plain(self) -> dict[str, Any]:
        return {
            "delivered": self.delivered,
            "last_stamp": self._last_stamp,
            "evicted": self._evicted,
            "gaps": list(self._gaps),
            "floors": dict(self._floors),
            "live": {name: vars(reporter) | {"heard": 0.0} for name, reporter in self._live.items()},
            "shares": [  # the totals of each tag and rank; format 1 fixes this name
                [tag, rank, vars(rank_totals) | {"folded": rank_totals.text()}]
                for tag, by_rank in self._tags.items()
                for rank, rank_totals in by_rank.items()
            ],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "AggregatorState":
        """Reporters that were live count as silent until they report again."""
        state = cls()
        state.delivered, state._last_stamp = plain["delivered"], plain["last_stamp"]
        state._evicted, state._gaps, state._floors = plain["evicted"], plain["gaps"], plain["floors"]
        heard = state._clock() - SILENT_AFTER - 1
        for name, fields in plain["live"].items():
            parts = list(map(ReportPart._make, fields["parts"]))
            state._live[name] = _ReporterState(**fields | {"parts": parts, "heard": heard})
        for tag, rank, fields in plain["shares"]:
            state._tags.setdefault(tag, {})[rank] = _RankTotals(**fields)
        return state


def _across_ranks(ranks: list[MergeableTotals]) -> Totals:
    if len(ranks) == 1:
        return ranks[0].totals
    merged = MergeableTotals()
    for rank in ranks:
        merged.merge(rank, limit=math.inf)
    for name in merged.totals.tallies:
        merged.totals.scalars[name] = sum(rank.totals.scalars.get(name, 0) for rank in ranks)
    return merged.totals


def _gaps_from_silence(silent: list[tuple[str, int | None]]) -> list[str]:
    if not silent:
        return []
    names = [
        f"tag {tag!r}" + ("" if rank is None else f" rank {rank}") for tag, rank in dict.fromkeys(silent)
    ]
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return [f"Reports stopped before the run's end under {listed}; what came after the last is missing."]


def _keep_last(entries: dict[Any, Any], count: int) -> None:
    while len(entries) > count:
        del entries[next(iter(entries))]
