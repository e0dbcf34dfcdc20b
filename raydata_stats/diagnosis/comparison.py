"""How one run differs from another, and whether by more than noise."""

import math
from dataclasses import dataclass
from statistics import stdev
from typing import NamedTuple

import numpy as np

from raydata_stats.diagnosis.hotspots import hotspots
from raydata_stats.diagnosis.runs import active, label, observed_rate, timed_elements, waiting_share
from raydata_stats.diagnosis.verdict import Verdict
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import DATALOADER, RunStats

_MOST_PARTS, _FEWEST_PARTS = 10, 4
_LEAST_NOISE = 0.03  # two runs differ by this much however steady each is
_STANDARD_ERRORS = 2.5  # for about 97 cases in 100, given so few parts
_NOTABLE = 0.03  # of the work, for a hotspot to be shown
_SEEN_SECONDS = 0.1  # and it must have been seen for a few samples, since one or two can fall anywhere


class Pair(NamedTuple):
    """One figure of both runs. None where only the other has it."""

    name: str
    before: float | None
    after: float | None


@dataclass(frozen=True)
class Comparison:
    before: Verdict
    after: Verdict

    @property
    def throughput(self) -> tuple[float, float]:
        """Over several passes of a DataLoader, starting its workers for each is part of the time."""
        runs = *self.before.runs, *self.after.runs
        recurs = all(run.placement == DATALOADER and run.consumer.passes > 1 for run in runs)
        rate = _rate_with_starts if recurs else observed_rate
        return rate(self.before.runs), rate(self.after.runs)

    @property
    def waiting(self) -> tuple[float, float]:
        return waiting_share(self.before.total), waiting_share(self.after.total)

    @property
    def slower(self) -> float:
        """0.25 if an element takes a quarter longer. Negative if it is faster."""
        before, after = self.throughput
        return before / after - 1

    @property
    def noise(self) -> float:
        """The change that the runs' own unsteadiness could explain, as a share."""
        errors = [max(_relative_error(run) for run in each.runs) for each in (self.before, self.after)]
        return max(_STANDARD_ERRORS * math.hypot(*errors), _LEAST_NOISE)

    @property
    def beyond_noise(self) -> bool:
        return abs(math.log1p(self.slower)) > math.log1p(self.noise)

    def fails(self, most_slower: float) -> bool:
        return self.slower > most_slower and self.beyond_noise

    @property
    def stages(self) -> list[Pair]:
        """Each stage's own seconds for an element delivered, divided among its parallel calls."""
        return _paired(_stage_times(self.before), _stage_times(self.after))

    @property
    def hotspots(self) -> list[Pair]:
        """The same for lines, those that changed most first."""
        notable = _notable_lines(self.before) | _notable_lines(self.after)
        before, after = (
            {key: line for key, line in _line_times(each).items() if key in notable}
            for each in (self.before, self.after)
        )
        pairs = _paired(before, after)
        return sorted(pairs, key=lambda pair: -abs((pair.after or 0) - (pair.before or 0)))


def compared(before: list[Verdict], after: list[Verdict]) -> list[Comparison]:
    """Tag by tag, for those with enough data on both sides. Two single tags match whatever their names."""
    before, after = ([each for each in side if each.enough_data] for side in (before, after))
    if len(before) == len(after) == 1:
        return [Comparison(*before, *after)]
    return [Comparison(one, other) for one in before for other in after if one.tag == other.tag]


def _rate_with_starts(runs: list[RunStats]) -> float:
    return sum(
        run.consumer.delivered / (active(run) + run.consumer.startup + run.consumer.warmup) for run in runs
    )


def _relative_error(run: RunStats) -> float:
    """Of its time for an element: from equal parts of the run, or in a short one from single elements."""
    points = [(at.delivered, at.waiting - at.open_wait + at.stepping) for at in run.series if at.delivered]
    points = list(dict([(1, 0.0), *points, (run.consumer.delivered, active(run))]).items())
    if (parts := min(len(points) - 1, _MOST_PARTS)) >= _FEWEST_PARTS:
        counts, times = zip(*sorted(points), strict=True)
        spans = np.diff(np.interp(np.linspace(counts[0], counts[-1], parts + 1), counts, times))
        return stdev(spans.tolist()) / max(float(spans.mean()), 1e-12) / math.sqrt(parts)
    waits = _squared_deviations(run.consumer.waits)
    if run.stages:  # elements arrive several at a time, which makes waits uneven even where work is steady
        waits = min(waits, sum(_squared_deviations(stage.own_time) for stage in run.stages))
    squares = waits + _squared_deviations(run.consumer.steps)
    return math.sqrt(squares) / active(run) if timed_elements(run) > 1 and active(run) else 1.0


def _squared_deviations(times: Histogram) -> float:
    return max(times.sum_squares - times.sum**2 / times.count, 0) if times.count else 0.0


Times = dict[object, tuple[str, float]]
"""By what stays the same when the script is edited: a name to show, and seconds."""


def _stage_times(verdict: Verdict) -> Times:
    """A `Map` that becomes a `ParallelMap` is still known by its function, unless it has a name."""
    times: Times = {}
    for name, load in verdict.model.loads.items():
        if not load.stage.prefetches:
            detail = label(load.stage).removeprefix(name.rpartition("/")[2])
            by_function = name.startswith(load.stage.kind) and detail[1:2].isalpha() and detail not in times
            shown = label(load.stage) + (f" x{load.parallelism}" if load.workers else "")
            key = detail if by_function else name.removeprefix("Parallel")
            times[key] = shown, load.own / verdict.model.concurrency(name)
    return times


def _notable_lines(verdict: Verdict) -> set[object]:
    work = sum(seconds for _, seconds in _stage_times(verdict).values())
    lines = _line_times(verdict, _SEEN_SECONDS)
    return {key for key, (_, seconds) in lines.items() if seconds > _NOTABLE * work}


def _line_times(verdict: Verdict, seen_for: float = 0.0) -> Times:
    """An edit moves lines, so they are known by their function and their call."""
    times: Times = {}
    for name, load in verdict.model.loads.items():
        for spot in (each for each in hotspots(load.stage) if each.share * load.stage.sampled >= seen_for):
            shown = f"{spot.function} at {spot.location}" + (f", in {spot.call}" if spot.call else "")
            shown, seconds = times.get((spot.function, spot.call), (shown, 0.0))
            times[spot.function, spot.call] = (
                shown,
                seconds + spot.share * load.own / verdict.model.concurrency(name),
            )
    return times


def _paired(before: Times, after: Times) -> list[Pair]:
    names = {key: name for key, (name, _) in (*before.items(), *after.items())}
    return [
        Pair(name, *(side[key][1] if key in side else None for side in (before, after)))
        for key, name in names.items()
    ]
