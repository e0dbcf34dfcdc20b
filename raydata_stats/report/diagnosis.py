"""What `diagnose` returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from raydata_stats.diagnosis.hotspots import Hotspot, hotspots
from raydata_stats.diagnosis.job import Job, Loop
from raydata_stats.diagnosis.runs import label, observed_rate
from raydata_stats.diagnosis.sources import Delivered, delivered
from raydata_stats.diagnosis.verdict import Verdict, time_shares
from raydata_stats.report import markup, overview
from raydata_stats.report.advice import Advice, advice_of
from raydata_stats.report.formatting import printable
from raydata_stats.report.markup import el
from raydata_stats.report.sentences import sentences
from raydata_stats.report.tables import Table, rank_table, source_table, stage_table
from raydata_stats.stats.snapshot import Snapshot

MOST_LOOPS = 12  # that are described in full


@dataclass(frozen=True)
class LoopTimes:
    tags: list[str]
    """The tags of the loaders that take turns in the loop."""
    waiting: float
    """This and the next are seconds on a mean rank."""
    stepping: float
    waiting_share: float
    delivered: int
    step_hotspots: list[Hotspot]


def _loop_times(loop: Loop) -> LoopTimes:
    tags, parts = [verdict.tag for verdict in loop.verdicts], loop.parts
    count = loop.verdicts[0].total.consumer.delivered
    return LoopTimes(tags, parts.waiting, parts.stepping, parts.waiting_share, count, loop.step_hotspots)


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
    """Whether a job waits for its data, for which stage, and what to change. Print it for the whole story.

    The attributes that name a stage describe the loader that costs the job most.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._job = job = Job(snapshot)
        self._caveats = caveats(snapshot)
        lead = job.lead
        self.input_bound: bool = job.input_bound
        """False also when there is too little data to tell."""
        self.waiting_share: float = job.parts.waiting_share
        """Waiting as a share of waiting and steps, from 0 to 1, over all loops and ranks."""
        self.recent_waiting_share: float = job.recent.waiting_share if job.recent else self.waiting_share
        """The same at the end of the run, if that differs."""
        parts = overview.wall_parts(job).values()
        self.wall_time: dict[str, float] = dict(
            zip(("startup", "waiting", "stepping", "other"), parts, strict=True)
        )
        self.loops: list[LoopTimes] = list(map(_loop_times, job.loops))
        """The costliest first."""
        self.bottleneck: str | None = label(lead.bottleneck) if lead and lead.bottleneck else None
        """The stage that the loop waits for, such as `Map(decode_jpeg)`."""
        self.straggler: int | None = next(
            (each.straggler.run.rank for each in job.verdicts if each.straggler), None
        )
        """The rank that is clearly behind the others."""
        self.advice: list[Advice] = [advice_of(*each) for each in job.changes]
        """Changes to try, the best first."""
        self.hotspots: list[Hotspot] = lead.hotspots if lead else []
        """Where the bottleneck's time goes, the largest first."""
        longest = max(self.loops, key=lambda loop: loop.stepping, default=None)
        self.step_hotspots: list[Hotspot] = longest.step_hotspots if longest else []
        """Where the steps' own time goes, in the loop that has most of it."""
        self.stack: list[str] = lead.stuck[0].stage.stack if lead and lead.stuck else []
        """Where a stage is stuck, the innermost call last."""
        self.upper_bound: bool = any(verdict.is_upper_bound for verdict in job.verdicts)
        """Whether a device is in use that may have been busy while the loop waited."""
        self.throughput: float = observed_rate(lead.runs) if lead else 0.0
        """Elements a second, over all ranks."""
        self.stages: list[StageTimes] = list(_stage_times(lead)) if lead else []
        self.sources: list[Delivered] = delivered(lead.runs) if lead else []
        """What the loop has got of each, if the pipeline mixes or packs."""
        self.origin: dict[str, str] = lead.total.origin if lead else {}

    def _sections(self) -> Iterator[list[str] | Table]:
        job = self._job
        opening = (
            [overview.headline(job), *overview.qualifications(job), overview.wall_time(job)]
            if job.loops
            else []
        )
        if has_several := len(job.verdicts) > 1:
            yield opening
            yield overview.loop_table(job)
        for loop in job.loops[:MOST_LOOPS]:
            for verdict in loop.verdicts[:MOST_LOOPS]:
                said = [
                    *sentences(job, verdict),
                    *(overview.own_time(loop) if verdict is loop.verdicts[0] else ()),
                ]
                yield [f"[{verdict.name or 'untagged'}]", *said] if has_several else opening + said
                if verdict is not loop.verdicts[0] and len(loop.verdicts) > 2:
                    continue
                if verdict.total.stages:
                    yield stage_table(verdict)
                if (sources := source_table(verdict)).rows:
                    yield sources
                yield rank_table(verdict)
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
    return Diagnosis(snapshot)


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
