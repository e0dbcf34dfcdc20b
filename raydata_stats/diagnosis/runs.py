"""Arithmetic on telemetry: a run's rates, the sum of several runs, and the difference between two moments."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import (
    DATALOADER,
    SAMPLER,
    UNSEEN,
    ConsumerStats,
    LineTime,
    RunStats,
    StageStats,
    latest_of,
    slowest_of,
)
from raydata_stats.stats.traits import Trait

RECENT_SECONDS = 60.0
CHANGED = 0.1  # the difference between two waiting shares that is worth telling

_Stats = TypeVar("_Stats", StageStats, ConsumerStats)
_MOST_LINES = 48

_CUMULATIVE = {
    StageStats: "passes elements_in elements_out errors bytes_out bytes_read chunks work cpu runnable "
    "starved blocked handoff process_cpu startup warmup fill restarts sampled held_up loop_busy "
    "files_read file_seconds "
    "delivered tokens_delivered",
    ConsumerStats: "startup warmup waiting stepping paused restarting delivered untimed cpu passes",
}


def active(run: RunStats) -> float:
    """The loop's seconds of waiting and stepping."""
    return run.consumer.waiting + run.consumer.stepping


def waiting_share(run: RunStats) -> float:
    return run.consumer.waiting / active(run) if active(run) else 0.0


def timed_elements(run: RunStats) -> int:
    """The elements that `active` time paid for."""
    return max(run.consumer.delivered - run.consumer.untimed, 1)


def within_passes(run: RunStats) -> RunStats:
    """Without starting and ending passes, as a pipeline's stages leave out each pass's first element."""
    loop = run.consumer
    untimed = max(loop.passes, loop.untimed) if loop.restarting else loop.untimed
    kept = max(loop.delivered - untimed, 1) / timed_elements(run)
    within = replace(
        loop,
        warmup=loop.warmup + loop.restarting,
        waiting=max(loop.waiting - loop.restarting, 0.0),
        stepping=loop.stepping * kept,
        cpu=loop.cpu * kept,
        restarting=0.0,
        untimed=untimed,
    )
    return replace(run, consumer=within)


def batch_size(run: RunStats) -> float | None:
    """The mean number of samples in what the loop gets, if that is known to be a batch."""
    sizes = [stage.elements_in / stage.elements_out for stage in _batching(run, run.stages[-1:])]
    return math.prod(sizes) or None if sizes else run.settings.get("batch_size")


def _batching(run: RunStats, last: list[StageStats]) -> Iterator[StageStats]:
    """The stages up to `last` that have batched its elements, unless a later one took the batches apart."""
    by_name = {stage.name: stage for stage in run.stages}
    while last and (stage := last[0]).elements_out <= 1.5 * stage.elements_in:
        if Trait.BATCHES in stage.traits and stage.elements_out:
            yield stage
        last = [by_name[name] for name in stage.inputs[:1] if name in by_name]


def unit(run: RunStats, stage: StageStats | None = None) -> str:
    """The word for what the loop gets, or for what a stage makes."""
    if stage is None:
        return "batch" if batch_size(run) else "element"
    if run.placement == DATALOADER and stage.name == SAMPLER:
        return unit(run)
    return "batch" if any(_batching(run, [stage])) else "sample" if batch_size(run) else "element"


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
    """The ranks of one loader as if they had followed one another, so that its rates are a mean rank's."""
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
            step_lines=joined(total.step_lines, run.step_lines),
            wait_lines=joined(total.wait_lines, run.wait_lines),
            points=[],
            recent=[],
        )
    return total


def added(first: StageStats, second: StageStats) -> StageStats:
    """What is not cumulative is the first's."""
    return _sum(first, second, 1)


def added_by_name(later: list[StageStats], earlier: list[StageStats]) -> list[StageStats]:
    """The stages of two passes. A pass that has only begun may lack some."""
    first, second = ({stage.name: stage for stage in stages} for stages in (later, earlier))
    names = second | first if len(second) > len(first) else first | second
    both = ([each[name] for each in (first, second) if name in each] for name in names)
    return [added(*found) if len(found) > 1 else found[0] for found in both]


def since(before: RunStats, now: RunStats) -> RunStats:
    """What happened between two moments. Histograms stay whole, and so does a stage that made nothing."""
    earlier = {stage.name: stage for stage in before.stages}
    stages = [
        _sum(stage, earlier[stage.name], -1)
        if stage.name in earlier and stage.elements_out > earlier[stage.name].elements_out
        else stage
        for stage in now.stages
    ]
    return replace(
        now,
        consumer=_sum(now.consumer, before.consumer, -1),
        stages=stages,
        step_lines=joined(now.step_lines, before.step_lines, -1),
        wait_lines=joined(now.wait_lines, before.wait_lines, -1),
    )


def split(run: RunStats, wall: float) -> tuple[RunStats, RunStats]:
    """The loop's elements, waiting and stepping before and after a moment, from the run's points."""
    loop, walls = run.consumer, [0.0, *(point.wall for point in run.points)]
    early: dict[str, Any] = {
        name: np.interp(wall, walls, [0, *(getattr(point, name) for point in run.points)]).item()
        for name in ("delivered", "waiting", "stepping")
    }
    late: dict[str, Any] = {name: max(getattr(loop, name) - value, 0) for name, value in early.items()}
    late["untimed"] = max(loop.untimed - early["delivered"], 0)
    return replace(run, consumer=replace(loop, **early)), replace(run, consumer=replace(loop, **late))


def _sum(first: _Stats, second: _Stats, sign: int) -> _Stats:
    names = _CUMULATIVE[type(first)].split()
    changes: dict[str, Any] = {
        name: max(getattr(first, name) + sign * getattr(second, name), 0) for name in names
    }
    if isinstance(first, StageStats) and isinstance(second, StageStats):
        combine = Counter.__add__ if sign > 0 else Counter.__sub__
        changes["used"] = dict(combine(Counter(first.used), Counter(second.used)))
        changes["lines"] = joined(first.lines, second.lines, sign)
        if sign > 0:
            changes["slowest"] = slowest_of(first.slowest + second.slowest)
            changes["slowest_files"] = slowest_of(first.slowest_files + second.slowest_files)
            changes["dropped"] = latest_of(first.dropped + second.dropped)
            for name in "pass_length", "pass_delivered", "ran_out":
                changes[name] = max(getattr(first, name), getattr(second, name))
            changes["tasks"] = first.tasks + second.tasks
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


def joined(first: list[LineTime], second: list[LineTime], sign: int = 1) -> list[LineTime]:
    lines = {(line.function, line.location, line.call): line for line in first}
    for line in second:
        if (key := (line.function, line.location, line.call)) in lines:
            lines[key] = lines[key].plus(line, sign)
        elif sign > 0:
            lines[key] = line
    return sorted((each for each in lines.values() if each.seconds > 0), key=lambda line: -line.seconds)[
        :_MOST_LINES
    ]
