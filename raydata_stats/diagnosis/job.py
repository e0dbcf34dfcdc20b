"""The judgement of a whole job: its wall time in parts, and its loops by the time that they cost."""

import operator
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raydata_stats.diagnosis.advice import Change, diluted
from raydata_stats.diagnosis.hotspots import Hotspot, hotspots_among
from raydata_stats.diagnosis.runs import CHANGED, RECENT_SECONDS, active, joined, split, waiting_share
from raydata_stats.diagnosis.verdict import INPUT_BOUND, Verdict, explain, judge
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import LineTime, RunStats

_LEAST_COST = 0.05  # of the job's time, which an input-bound job must lose to waiting
_LEAST_GAIN = 1.05  # of the job, for a change to one of its loops to be worth telling
_NOTABLE = 0.1  # a loader's part of its loop's waiting
_SHORTEST_WINDOW = 2.0


class Parts(NamedTuple):
    """Seconds of wall time."""

    startup: float = 0.0
    waiting: float = 0.0
    stepping: float = 0.0
    paused: float = 0.0
    """Inside `paused()`, and steps far longer than their neighbours."""
    between: float = 0.0
    """Between passes, and in whatever no measured loader feeds."""

    @property
    def active(self) -> float:
        return self.waiting + self.stepping

    @property
    def waiting_share(self) -> float:
        return self.waiting / self.active if self.active else 0.0

    @property
    def after_startup(self) -> float:
        return sum(self) - self.startup

    @property
    def is_input_bound(self) -> bool:
        return self.waiting_share >= INPUT_BOUND and self.waiting >= _LEAST_COST * (
            self.active + self.between
        )


def _mean(parts: list[Parts]) -> Parts:
    return Parts(*np.mean(parts, axis=0).tolist()) if parts else Parts()


def _outermost(runs: list[RunStats]) -> list[RunStats]:
    """The waits for a loader inside another's `next()` are part of the waits for that other."""
    known = {run.run for run in runs}
    return [run for run in runs if not run.inside or run.inside not in known] or runs


def _of_loop(runs: list[RunStats]) -> Parts:
    """The times of loaders that take turns on one rank. Each saw all the loop's time, and its own waits."""
    runs = _outermost(runs)
    waiting = sum(run.consumer.waiting for run in runs)
    startup = sum(run.consumer.startup + run.consumer.warmup for run in runs)
    stepping = max(max(map(active, runs)) - waiting, 0.0)
    return Parts(startup, waiting, stepping, sum(run.consumer.paused for run in runs))


def _grouped(runs: list[RunStats], *names: str) -> list[list[RunStats]]:
    groups: dict[object, list[RunStats]] = {}
    for run in runs:
        groups.setdefault(tuple(getattr(run, name) for name in names), []).append(run)
    return list(groups.values())


def _loops(runs: list[RunStats]) -> list[list[RunStats]]:
    """One process's runs, grouped by loop."""
    return _grouped([replace(run, loop=run.loop or run.tag) for run in runs], "loop")


def _in_foreground(runs: list[RunStats]) -> list[RunStats]:
    """One process's runs that matter. Other threads hold nothing up while the main thread has a loop."""
    main = [run for run in runs if not run.background]
    return main if main and sum(map(active, main)) >= 0.1 * max(map(active, runs)) else runs


def _of_process(runs: list[RunStats], whole: bool) -> Parts:
    """With `whole`, the time between passes counts too, except in a notebook, where it is idle time."""
    runs = _in_foreground(runs)
    parts = Parts(*map(sum, zip(*map(_of_loop, _loops(runs)), strict=True)))
    span = max(run.ended for run in runs) - min(run.began for run in runs)
    if not all(run.began for run in runs):
        return parts
    if parts.active > span * 1.5:  # threads that each run a loop
        return Parts(*(each * span / sum(parts) for each in parts))
    rest = max(span - parts.startup - parts.active, 0.0)
    paused = min(parts.paused, rest)
    return parts._replace(paused=paused, between=(rest - paused) * (whole and "script" in runs[0].origin))


@dataclass
class Loop:
    """Loaders that take turns in one step, on all ranks."""

    verdicts: list[Verdict]
    """The loader that is waited for longest comes first."""

    def __post_init__(self) -> None:
        self.runs = [run for verdict in self.verdicts for run in verdict.runs]
        self.parts = _mean([_of_loop(runs) for runs in _grouped(self.runs, "rank")])
        """On a mean rank of those that run it."""

    @property
    def step_hotspots(self) -> list[Hotspot]:
        lines: list[LineTime] = []
        for verdict in self.verdicts:
            lines = joined(lines, verdict.total.step_lines)
        return hotspots_among(lines)


class Recent(NamedTuple):
    seconds: float
    waiting_share: float
    earlier_share: float


class Job:
    """The diagnosis of the tag that the snapshot was asked for, or else of all tags."""

    def __init__(self, snapshot: Snapshot) -> None:
        runs, verdicts = snapshot.runs, _verdicts(snapshot.runs)
        by_rank = {
            own[0].rank: _mean([_of_process(each, snapshot.tag is None) for each in _grouped(own, "process")])
            for own in _grouped(runs, "rank")
        }
        self.ranks = len(by_rank)
        self.parts = _mean(list(by_rank.values()))
        """On a mean rank."""
        self.enough_data = any(verdict.enough_data for verdict in verdicts)
        self.loops = sorted(
            _joined_into_loops(verdicts),
            key=lambda loop: -loop.parts.waiting * len(loop.runs) / len(loop.verdicts),
        )
        self.recent = _recent(runs) if self.enough_data else None
        """The last minute, or the end of a short job, if the waiting share then differs from that before."""
        lagging = (
            each.straggler.run.rank
            for each in verdicts
            if each.straggler and each.pacesetter is not each.total
        )
        self.straggler = next(
            ((rank, by_rank[rank]) for rank in lagging if by_rank[rank].is_input_bound), None
        )
        """A rank that waits while the others wait for it, with its parts."""
        for loop in self.loops:
            self._explain(loop)
        self.loops.sort(key=lambda loop: not any(verdict.stuck for verdict in loop.verdicts))

    @property
    def input_bound(self) -> bool:
        return self.enough_data and (
            self.parts.is_input_bound or bool(self.straggler) or self.is_bound_lately
        )

    @property
    def is_bound_lately(self) -> bool:
        """Whether a loop has become input bound, and makes the last minute of the job so."""
        changed = any(verdict.is_recent for verdict in self.verdicts)
        return changed and self.recent is not None and self.recent.waiting_share >= INPUT_BOUND

    @property
    def last_minute(self) -> Parts:
        return _before_and_in_last([run for loop in self.loops for run in loop.runs], RECENT_SECONDS)[1]

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for loop in self.loops for verdict in loop.verdicts]

    @property
    def lead(self) -> Verdict | None:
        """The loader that says most about the job: a stuck one, or the costliest whose fault was found."""
        first = self.loops[0].verdicts if self.loops else []
        explained = (each for each in first if each.stuck or each.changes or each.slowest)
        return next(explained, first[0] if first else None)

    @property
    def changes(self) -> list[tuple[Verdict, Change]]:
        """The loader whose first change gains most comes first."""
        advised = [verdict for verdict in self.verdicts if verdict.changes]
        advised.sort(key=lambda verdict: -verdict.changes[0].predicted_speedup)
        return [(verdict, change) for verdict in advised for change in verdict.changes]

    def most_gain(self, verdict: Verdict) -> float:
        """How many times faster the job would be, if it never waited for this loader."""
        return diluted(1 / max(1 - waiting_share(verdict.pacesetter), 1e-3), self._part_of(verdict))

    def _part_of(self, verdict: Verdict) -> float:
        """The share of the job's time, after start-up, that a loader's loop takes."""
        seconds = active(verdict.total) / len(verdict.runs)
        return min(seconds / max(self.parts.after_startup, 1e-9), 1.0)

    def _explain(self, loop: Loop) -> None:
        for verdict in loop.verdicts:
            recent = [each for run in verdict.runs for each in run.recent]
            is_bound = (
                loop.parts.waiting_share >= INPUT_BOUND or waiting_share(verdict.pacesetter) >= INPUT_BOUND
            )
            verdict.is_recent = not is_bound and any(waiting_share(each) >= INPUT_BOUND for each in recent)
            is_notable = verdict.total.consumer.waiting >= _NOTABLE * loop.verdicts[0].total.consumer.waiting
            verdict.holds_up_loop = verdict.enough_data and ((is_bound and is_notable) or verdict.is_recent)
        explain(loop.verdicts)
        for verdict in loop.verdicts:
            part = self._part_of(verdict)
            changes = (
                replace(
                    each,
                    predicted_speedup=diluted(each.predicted_speedup, part),
                    tags=each.tags or (verdict.tag,),
                )
                for each in verdict.changes
            )
            verdict.changes = [each for each in changes if each.predicted_speedup >= _LEAST_GAIN]


def _verdicts(runs: list[RunStats]) -> list[Verdict]:
    """One for each loader. Where several share a tag, each rank's first is one loader, and so on."""
    seen, loaders = Counter[tuple[str, int | None]](), dict[tuple[str, int], list[RunStats]]()
    for run in runs:
        loaders.setdefault((run.tag, seen[run.tag, run.rank]), []).append(run)
        seen[run.tag, run.rank] += 1
    verdicts = [judge(tag, its_runs) for (tag, _), its_runs in loaders.items()]
    for verdict, (tag, number) in zip(verdicts, loaders, strict=True):
        if (tag, 1) in loaders:
            verdict.name = f"{tag} #{number + 1}".strip()
    return verdicts


def _joined_into_loops(verdicts: list[Verdict]) -> list[Loop]:
    groups: list[tuple[set[str], list[Verdict]]] = []
    for verdict in verdicts:
        ids = {run.loop for run in verdict.runs if run.loop}
        shared = [group for group in groups if group[0] & ids]
        groups = [group for group in groups if not group[0] & ids]
        groups.append(
            (ids.union(*(each for each, _ in shared)), [*(v for _, each in shared for v in each), verdict])
        )
    return [Loop(sorted(group, key=lambda each: -each.total.consumer.waiting)) for _, group in groups]


def _before_and_in_last(runs: list[RunStats], seconds: float) -> tuple[Parts, Parts]:
    """A mean loop's times before the last `seconds`, and in them."""
    early, late = [], []
    for own in map(_in_foreground, _grouped(runs, "rank", "process")):
        start = max(run.ended for run in own) - seconds
        for loop in _loops(own):
            before, after = zip(*(split(run, start - run.began) for run in loop), strict=True)
            early.append(_of_loop(list(before)))
            late.append(_of_loop(list(after)))
    return _mean(early), _mean(late)


def _recent(runs: list[RunStats]) -> Recent | None:
    if not (runs := [run for run in runs if run.began and run.points]):
        return None
    span = max(run.ended for run in runs) - min(run.began + run.consumer.startup for run in runs)
    seconds = RECENT_SECONDS if span >= 1.5 * RECENT_SECONDS else span / 4
    earlier, now = _before_and_in_last(runs, seconds)
    least, whole = CHANGED if seconds == RECENT_SECONDS else 2 * CHANGED, _mean([earlier, now])
    changes = (abs(now.waiting_share - each.waiting_share) for each in (earlier, whole))
    differs = all(map(operator.ge, changes, (least, CHANGED / 2)))
    is_enough = seconds >= _SHORTEST_WINDOW and now.active and earlier.active
    return Recent(seconds, now.waiting_share, earlier.waiting_share) if differs and is_enough else None
