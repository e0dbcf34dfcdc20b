"""How one run differs from another, and whether by more than noise."""

import math
import re
from dataclasses import dataclass
from statistics import stdev
from typing import NamedTuple

import numpy as np

from raydata_stats.diagnosis.hotspots import hotspots
from raydata_stats.diagnosis.runs import (
    active,
    batch_size,
    in_one_pass,
    label,
    observed_rate,
    timed_elements,
    waiting_share,
    within_passes,
)
from raydata_stats.diagnosis.verdict import Verdict
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import RunStats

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
    def unit(self) -> str:
        """What is compared: samples, if both runs know how many a batch has."""
        return "sample" if batch_size(self.before.total) and batch_size(self.after.total) else "element"

    def _size(self, verdict: Verdict) -> float:
        return (self.unit == "sample" and batch_size(verdict.total)) or 1.0

    @property
    def throughput(self) -> tuple[float, float]:
        """The starts of passes count, if both runs have timed those."""
        sides = self.before, self.after
        is_timed = not any(
            1 < run.consumer.passes <= run.consumer.untimed for each in sides for run in each.runs
        )
        before, after = (
            observed_rate(each.runs if is_timed else list(map(within_passes, each.runs))) * self._size(each)
            for each in sides
        )
        return before, after

    @property
    def differences(self) -> dict[str, tuple[object, object]]:
        """The loader's settings that differ. None stands for one that a run lacks."""
        before, after = self.before.total.settings, self.after.total.settings
        names = (name for name in before | after if before.get(name) != after.get(name))
        return {name: (before.get(name), after.get(name)) for name in names}

    def _for_each_unit(self, before: "Times", after: "Times") -> list[Pair]:
        sides = zip((before, after), map(self._size, (self.before, self.after)), strict=True)
        return _paired(
            *({key: (name, each / size) for key, (name, each) in times.items()} for times, size in sides)
        )

    @property
    def waiting(self) -> tuple[float, float]:
        return waiting_share(self.before.total), waiting_share(self.after.total)

    @property
    def slower(self) -> float:
        """0.25 if a sample or element takes a quarter longer. Negative if it is faster."""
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
        """Each stage's own seconds for a sample or element delivered, divided among its parallel calls."""
        return self._for_each_unit(_stage_times(self.before), _stage_times(self.after))

    @property
    def hotspots(self) -> list[Pair]:
        """The same for lines, those that changed most first."""
        notable = _notable_lines(self.before) | _notable_lines(self.after)
        before, after = (
            {key: line for key, line in _line_times(each).items() if key in notable}
            for each in (self.before, self.after)
        )
        pairs = self._for_each_unit(before, after)
        return sorted(pairs, key=lambda pair: -abs((pair.after or 0) - (pair.before or 0)))


def compared(before: list[Verdict], after: list[Verdict]) -> list[Comparison]:
    """Loader by loader, for those with enough data on both sides. Two single ones match whatever they are."""
    if len(before) == len(after) == 1:
        pairs = [(*before, *after)]
    else:
        pairs = []
        scored = [(_likeness(one, other), one, other) for one in before for other in after]
        for score, one, other in sorted(scored, key=lambda each: -each[0]):
            if score and not any(one is first or other is second for first, second in pairs):
                pairs.append((one, other))
    found = [Comparison(one, other) for one, other in pairs if one.enough_data and other.enough_data]
    return sorted(found, key=lambda each: -active(each.before.total))


def _likeness(one: Verdict, other: Verdict) -> float:
    """0 for loaders that cannot be the same. `run` numbers its tags in order of use, so those say little.

    An edit moves the lines at which loaders are built, so the variables and the data count too.
    """
    first, second = one.total, other.total
    if not (first.automatic_tag or second.automatic_tag):
        return (one.tag == other.tag) * (1 + (one.name == other.name) + 2 * (first.site == second.site))
    names = {re.sub(r"_\d+$", "", each.tag) for each in (one, other)}
    same_variables = bool(first.variables) and first.variables == second.variables
    if len(names) > 1 and not same_variables:
        return 0.0
    lengths = sorted(in_one_pass(run) * (batch_size(run) or 1) for run in (first, second))
    return (
        1
        + 4 * same_variables
        + 2 * (first.site == second.site)
        + 2 * (first.settings.get("sampler") == second.settings.get("sampler"))
        + 2 * lengths[0] / max(lengths[1], 1)
        + (one.tag == other.tag) / 10
    )


def _relative_error(run: RunStats) -> float:
    """The error of the time per element: from equal parts of the run, or if short from single elements."""
    points = [(at.delivered, at.waiting - at.open_wait + at.stepping) for at in run.points if at.delivered]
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
"""A name to show and seconds, under a key that stays the same when the script is edited."""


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
