"""What `diagnose` returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raydata_stats.diagnosis.hotspots import Hotspot, hotspots
from raydata_stats.diagnosis.runs import label, observed_rate, waiting_share
from raydata_stats.diagnosis.verdict import Verdict, judge, time_shares
from raydata_stats.report import markup
from raydata_stats.report.advice import Advice, advice_of
from raydata_stats.report.formatting import printable
from raydata_stats.report.markup import el
from raydata_stats.report.sentences import sentences
from raydata_stats.report.tables import Table, rank_table, stage_table, wall_time
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats


@dataclass(frozen=True)
class StageTimes:
    stage: str
    location: str
    parallelism: int
    own_seconds: float
    """For each element delivered to the loop, over all its parallel calls."""
    working: float
    """This and the next three are shares of its time."""
    starved: float
    blocked: float
    handoff: float
    memory: int
    hotspots: list[Hotspot]


def _stage_times(verdict: Verdict) -> Iterator[StageTimes]:
    for load in verdict.model.loads.values():
        stage, shares = load.stage, time_shares(verdict.total, verdict.model, load.stage)
        yield StageTimes(
            label(stage), stage.location, load.parallelism, load.own, *shares, stage.memory, hotspots(stage)
        )


class Diagnosis:
    """Whether a loop waits for its data, for which stage, and what to change. Print it for the whole story.

    With several tags, the attributes describe the input-bound one that waited longest.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._verdicts = verdicts(snapshot)
        self._caveats = caveats(snapshot)
        self._describe()

    def _describe(self) -> None:
        first = self._verdicts[0] if self._verdicts else None
        self.input_bound: bool = first is not None and first.input_bound
        """False also when there is too little data to tell."""
        self.waiting_share: float = waiting_share(first.total) if first else 0.0
        """The share of the loop's time spent waiting for an element, from 0 to 1, over all ranks."""
        self.bottleneck: str | None = label(first.bottleneck) if first and first.bottleneck else None
        """The stage that the loop waits for, such as `Map(decode_jpeg)`."""
        self.straggler: int | None = first.straggler.run.rank if first and first.straggler else None
        """The rank that is clearly behind the others."""
        self.advice: list[Advice] = advice_of(first) if first else []
        """Changes to try, the best first."""
        self.hotspots: list[Hotspot] = first.hotspots if first else []
        """Where the bottleneck's time goes, the largest first."""
        self.stack: list[str] = first.stuck[0].stage.stack if first and first.stuck else []
        """Where a stage is stuck, the innermost call last."""
        self.upper_bound: bool = first is not None and first.is_upper_bound
        """Whether a device is in use that may have been busy while the loop waited."""
        self.throughput: float = observed_rate(first.runs) if first else 0.0
        """Elements a second, over all ranks."""
        self.stages: list[StageTimes] = list(_stage_times(first)) if first else []
        self.origin: dict[str, str] = first.total.origin if first else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Judges the runs again, since a verdict that another version pickled may have other fields."""
        vars(self).update(state)
        self._verdicts = [judge(verdict.tag, verdict.runs) for verdict in self._verdicts]
        self._describe()

    def _sections(self) -> Iterator[list[str] | Table]:
        for verdict in self._verdicts:
            tag = f"[{verdict.tag}] " if len(self._verdicts) > 1 and verdict.tag else ""
            headline, *rest = sentences(verdict)
            yield [tag + headline, *rest]
            if verdict.total.stages:
                yield stage_table(verdict)
            yield rank_table(verdict)
            yield [wall_time(verdict)]
        if self._caveats:
            yield self._caveats

    def _text(self, width: float) -> str:
        return "\n\n".join(
            str(section.fitted(width)) if isinstance(section, Table) else "\n".join(map(printable, section))
            for section in self._sections()
        )

    def __str__(self) -> str:
        return self._text(math.inf)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        page = el("div")
        for section in self._sections():
            if isinstance(section, Table):
                page.append(markup.table(section))
            else:
                first, *rest = section
                page.append(el("p", el("strong", first) if "bound: " in first else first))
                page.extend(el("p", line, style="white-space:pre-wrap") for line in rest)
        return markup.html(page)


def diagnose(snapshot: Snapshot) -> Diagnosis:
    """Judges the latest run of each tag and rank in `snapshot`."""
    return Diagnosis(snapshot)


def verdicts(snapshot: Snapshot) -> list[Verdict]:
    """One for each tag, the most pressing first."""
    by_tag: dict[str, list[RunStats]] = {}
    for run in snapshot.runs:
        by_tag.setdefault(run.tag, []).append(run)
    judged = [judge(tag, runs) for tag, runs in by_tag.items()]
    return sorted(judged, key=lambda v: (not v.input_bound, not v.enough_data, -v.total.consumer.waiting))


def caveats(snapshot: Snapshot) -> list[str]:
    """What is missing from a snapshot, and why."""
    lines = [f"Gap: {gap}" for gap in snapshot.gaps]
    if snapshot.runs:
        return lines
    reasons = [
        "No data: no iterator has reported here.",
        "Subscribe one with stats.subscribe(iterator), or wrap another loader in stats.watch(loader).",
        "If you have, it may not have started yet, or it reports to another aggregator or Ray cluster.",
    ]
    if snapshot.tags:
        shown = ", ".join(map(repr, snapshot.tags[:20])) + ", ..." * (len(snapshot.tags) > 20)
        reasons.append(f"Or the tag or rank is wrong. The tags here are {shown}.")
    return reasons + lines
