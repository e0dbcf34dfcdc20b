"""Arithmetic on telemetry: a run's rates, the sum of several runs, and the difference between two moments."""

from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar

from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import UNSEEN, ConsumerStats, LineTime, RunStats, StageStats, TimelinePoint

_Stats = TypeVar("_Stats", StageStats, ConsumerStats)
_MOST_POINTS, _MOST_LINES = 100, 48

_CUMULATIVE = {
    StageStats: "passes elements_in elements_out errors bytes_out bytes_read chunks work cpu runnable "
    "starved blocked handoff process_cpu startup warmup fill restarts",
    ConsumerStats: "wall startup warmup waiting stepping paused delivered cpu passes",
}


def active(run: RunStats) -> float:
    """The loop's seconds without start-up, warm-up and pauses."""
    return run.consumer.waiting + run.consumer.stepping


def waiting_share(run: RunStats) -> float:
    return run.consumer.waiting / active(run) if active(run) else 0.0


def timed_elements(run: RunStats) -> int:
    """The elements that `active` time paid for: each pass's first is warm-up."""
    return max(run.consumer.delivered - bool(run.consumer.warmup) * max(run.consumer.passes, 1), 1)


def in_one_pass(run: RunStats) -> int:
    """The elements that the run's longest pass has had at least."""
    return run.consumer.delivered // max(run.consumer.passes, 1)


def throughput(run: RunStats) -> float:
    return timed_elements(run) / active(run) if active(run) and run.consumer.delivered else 0.0


def observed_rate(runs: list[RunStats]) -> float:
    """The elements a second of ranks that run side by side."""
    return sum(map(throughput, runs))


def label(stage: StageStats) -> str:
    return stage.label or stage.name


def plan_of(run: RunStats) -> tuple[str, ...]:
    """What two runs of the same pipeline have in common."""
    return tuple(label(stage) for stage in run.stages if not stage.parent)


def merged(runs: list[RunStats]) -> RunStats:
    """Runs of one plan as if they had followed one another, so that its rates are those of a mean rank."""
    total = runs[0]
    for run in runs[1:]:
        others = {stage.name: stage for stage in run.stages}
        total = replace(
            total,
            rank=None,
            finished=total.finished and run.finished,
            restarts=total.restarts + run.restarts,
            consumer=_sum(total.consumer, run.consumer, 1),
            stages=[_sum(s, others[s.name], 1) if s.name in others else s for s in total.stages],
            series=[],
        )
    return total


def followed_by(first: RunStats, second: RunStats) -> RunStats:
    """Two passes of one loop as one run."""
    loop = first.consumer
    later = [
        replace(
            point,
            wall=point.wall + loop.wall,
            delivered=point.delivered + loop.delivered,
            waiting=point.waiting + loop.waiting,
            stepping=point.stepping + loop.stepping,
        )
        for point in second.series
    ]
    series, span = list[TimelinePoint](), (loop.wall + second.consumer.wall) / _MOST_POINTS
    for point in [*first.series, *later]:
        if not series or point.wall // span > series[-1].wall // span:
            series.append(point)
    total = merged([second, first] if second.stages else [first, second])
    return replace(
        total, rank=second.rank, series=series, origin=first.origin, length=max(first.length, second.length)
    )


def added(first: StageStats, second: StageStats) -> StageStats:
    return _sum(first, second, 1)


def subtracted(first: StageStats, second: StageStats) -> StageStats:
    return _sum(first, second, -1)


def since(before: RunStats, now: RunStats) -> RunStats:
    """What happened between two moments. Histograms stay whole, and so does a stage that made nothing."""
    earlier = {stage.name: stage for stage in before.stages}
    stages = [
        _sum(stage, earlier[stage.name], -1)
        if stage.name in earlier and stage.elements_out > earlier[stage.name].elements_out
        else stage
        for stage in now.stages
    ]
    return replace(now, consumer=_sum(now.consumer, before.consumer, -1), stages=stages)


def _sum(first: _Stats, second: _Stats, sign: int) -> _Stats:
    names = _CUMULATIVE[type(first)].split()
    changes: dict[str, Any] = {
        name: max(getattr(first, name) + sign * getattr(second, name), 0) for name in names
    }
    if isinstance(first, StageStats) and isinstance(second, StageStats):
        combine = Counter.__add__ if sign > 0 else Counter.__sub__
        changes["used"] = dict(combine(Counter(first.used), Counter(second.used)))
        if sign > 0:
            changes["lines"], changes["sampled"] = (
                _joined(first.lines, second.lines),
                first.sampled + second.sampled,
            )
            changes["draws"], changes["memory"] = (
                first.draws or second.draws,
                max(first.memory, second.memory),
            )
    elif isinstance(first, ConsumerStats) and isinstance(second, ConsumerStats):
        changes["device"] = (
            first.device if first.device not in ("", UNSEEN) else second.device or first.device
        )
    for name, value in vars(first).items():
        if sign > 0 and isinstance(value, Histogram):
            changes[name] = Histogram()
            changes[name].merge(value)
            changes[name].merge(getattr(second, name))
    return replace(first, **changes)


def _joined(first: list[LineTime], second: list[LineTime]) -> list[LineTime]:
    lines: dict[tuple[str, ...], LineTime] = {}
    for line in (*first, *second):
        key = line.function, line.location, line.call
        lines[key] = lines[key].plus(line) if key in lines else line
    return sorted(lines.values(), key=lambda line: -line.seconds)[:_MOST_LINES]
