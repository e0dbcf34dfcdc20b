"""Dividing a stretch of one thread's timeline among its loaders: start-up, waiting, steps and other time.

The accounting works on arrays, since a loop may take a million elements a second.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raydata_stats.driver.loop.hand_overs import UNKNOWN
from raydata_stats.driver.loop.lane import BEGIN, END, FAILED, FIRST_BATCH, OPEN, Lane, Waits
from raydata_stats.driver.loop.loader import Loader, Loop, process
from raydata_stats.engine.sampling.attribution import Line
from raydata_stats.engine.sampling.sampler import Profile

_NO_STEP = 3e-4  # seconds between two batches, on average, in which a loop cannot have trained on them
_LONGEST_TURN = 16  # batches in a row of one loader, in a loop that takes from several


class Sample(NamedTuple):
    time: float
    line: Line
    seconds: float
    running: bool | None

    def charge(self, profile: Profile) -> None:
        computing, waiting = self.seconds * (self.running is True), self.seconds * (self.running is False)
        profile.charge(self.line, self.seconds, computing, waiting)


@dataclass
class Carried:
    """What one stretch of a timeline hands to the next stretch."""

    time: float = -math.inf
    last_wait: tuple[Lane, float, int] | None = None
    """The lane, stop and kind of the latest wait that was inside no other wait."""
    stepped: float = 0.0
    """The sum of all the times between a batch and the next wait."""
    steady_at: float = -math.inf
    """When the latest batch came that was past its loader's start-up."""
    turns: list[tuple[Lane, int]] = field(default_factory=list)
    """The latest lanes that gave batches in turn, each with its number of batches in a row."""
    samples: list[Sample] = field(default_factory=list)


def _shifted(first: float, values: np.ndarray) -> np.ndarray:
    """`first`, and then all values but the last."""
    shifted = np.empty_like(values)
    shifted[0], shifted[1:] = first, values[:-1]
    return shifted


class Stretch:
    """The waits of all lanes since the last stretch, in order, and the gaps between outermost waits."""

    def __init__(
        self, lanes: list[Lane], taken: list[Waits], pauses: list[list[float]], carried: Carried
    ) -> None:
        self._carried, self._pauses = carried, pauses
        self._lanes = [*lanes, carried.last_wait[0] if carried.last_wait else lanes[0]]
        self._loaders = list(dict.fromkeys(lane.state.loader for lane in self._lanes))
        self._loader_of_lane = np.array([self._loaders.index(lane.state.loader) for lane in self._lanes])
        columns = [*map(np.concatenate, zip(*taken, strict=True))]
        columns.append(np.repeat(np.arange(len(lanes)), [len(each.kinds) for each in taken]))
        if len(lanes) > 1:
            order = np.argsort(columns[0], kind="stable")
            columns = [column[order] for column in columns]
        self._entered, self._stops, self._kinds, self._opening, self._lane = columns
        self._starts = np.minimum(np.maximum(self._entered, carried.time), self._stops)
        self._loader = self._loader_of_lane[self._lane]
        self._is_outermost = np.append(True, self._entered[1:] >= np.maximum.accumulate(self._stops)[:-1])
        self._outermost = np.flatnonzero(self._is_outermost)
        self._is_timed = np.zeros(len(self._kinds), bool)
        self._waited = {loader: 0.0 for loader in self._loaders}
        self._loop_seconds: dict[Loop, float] = {}

    def account(self, now: float, cores: float) -> None:
        """`cores` is how many cores the process has used meanwhile."""
        if len(self._loaders) > 1:
            self._join_inner_loaders()
            self._join_loaders_that_take_turns()
        paused = self._paused(self._starts, self._stops, self._lane)
        seconds = self._stops - self._starts - paused
        _, firsts = np.unique(self._loader, return_index=True) if len(self._loaders) > 1 else (None, [0])
        for index in self._loader[np.sort(firsts)].tolist():
            self._count_waits(self._loaders[index], np.flatnonzero(self._loader == index), seconds, paused)
        self._count_gaps()
        steady = self._stops[self._is_timed & (self._kinds <= FIRST_BATCH)]
        self._carried.steady_at = float(steady.max(initial=self._carried.steady_at))
        if any(lane.hand_over not in (None, UNKNOWN) for lane in self._lanes):
            process.fed_at = max(process.fed_at, self._carried.steady_at)
        for loader, waited in self._waited.items():
            in_loop = self._loop_seconds.get(loader.loop, 0.0)
            loader.times.stepping += max(in_loop - waited, 0.0)
            loader.count_cpu(cores, in_loop)
            loader.settle_long_steps()
            if loader.tracked:
                self._advance_tracked(loader, seconds, now)
        last = self._outermost[-1]
        self._carried.time = now
        self._carried.last_wait = (
            self._lanes[self._lane[last]],
            self._stops.item(last),
            self._kinds.item(last),
        )

    def _join_inner_loaders(self) -> None:
        """A loader that is drawn on inside another loader's `next()` is part of that outer loader."""
        inner = np.flatnonzero(~self._is_outermost & (self._kinds <= FIRST_BATCH))
        outer = self._outermost[self._outermost.searchsorted(inner) - 1]
        for pair in np.unique(self._loader[inner] * len(self._loaders) + self._loader[outer]).tolist():
            drawn_on, drawing = (self._loaders[index] for index in divmod(pair, len(self._loaders)))
            if drawn_on is not drawing:
                drawn_on.inside = drawing.id
                drawing.loop.absorb(drawn_on.loop)

    def _join_loaders_that_take_turns(self) -> None:
        """Two passes share a loop if each gives a few batches, waits for a few of the other's, and goes on.

        Validation begins and ends within one step of training, so validation never goes on in this way.
        """
        lanes = self._lane[self._is_outermost & (self._kinds <= FIRST_BATCH)][: 64 * _LONGEST_TURN]
        turns = self._carried.turns
        for lane in map(self._lanes.__getitem__, lanes.tolist()):
            if turns and turns[-1][0] is lane:
                turns[-1] = lane, turns[-1][1] + 1
                continue
            earlier = [each for each, _ in turns]
            turns.append((lane, 1))
            if lane in earlier:
                place = len(earlier) - 1 - earlier[::-1].index(lane)
                for other in earlier[place + 1 :]:
                    counts = [count for each, count in turns[max(place - 1, 0) :] if each in (lane, other)]
                    if other in earlier[:place] and max(counts) <= _LONGEST_TURN:
                        other.state.loader.loop.absorb(lane.state.loader.loop)
            del turns[: -2 * len(self._lanes) - 2]

    def _paused(self, starts: np.ndarray, stops: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """How much of each interval lies in a pause."""
        if not self._pauses:
            return np.zeros(len(starts))
        edges = np.minimum(np.array(self._pauses), self._stops.max() + 1).ravel()
        total = np.append(0.0, (np.diff(edges) * (np.arange(len(edges) - 1) % 2 == 0)).cumsum())
        exempt_until = np.array([lane.pause[1] if lane.pause else -math.inf for lane in self._lanes])
        starts = np.clip(exempt_until[lanes], starts, stops)
        return np.interp(stops, edges, total) - np.interp(starts, edges, total)

    def _count_waits(self, loader: Loader, own: np.ndarray, seconds: np.ndarray, paused: np.ndarray) -> None:
        times, at = loader.times, self._picking(own)
        kinds, entered, stops, seconds = self._kinds[at], self._entered[at], self._stops[at], seconds[at]
        is_batch = kinds <= FIRST_BATCH
        if loader.warm_at is None:
            loader.warm_at = -math.inf if self._is_under_way(loader, own[0]) else math.inf
        if loader.warm_at == math.inf and is_batch.any():
            loader.warm_at = stops.item(is_batch.argmax())
        self._is_timed[at] = timed = stops > loader.warm_at
        if not timed[0]:
            is_warmup = ~timed & (kinds != BEGIN) & (kinds != END) & ~self._is_in_iter(own)
            times.warmup += float(seconds[is_warmup].sum())
            times.startup += float(seconds[~timed & ~is_warmup].sum())
            times.untimed += int((is_batch & ~timed).sum())
        self._waited[loader] = waited = float(seconds[timed].sum())
        times.waiting += waited
        if loader.feeder:
            feeds = np.array([bool(lane.hand_over) for lane in self._lanes])[self._lane[own]]
            loader.feeder.waited += float(seconds[timed & feeds].sum())
        times.restarting += float(seconds[timed & (self._opening[at] | (kinds == END))].sum())
        times.paused += float(paused[at].sum())
        times.delivered += int(is_batch.sum())
        loader.last_batch_at = float(stops[is_batch].max(initial=loader.last_batch_at))
        times.passes += int((kinds == FIRST_BATCH).sum())
        times.waits.add((stops - entered)[timed & is_batch])
        if len(ended := kinds[is_batch | (kinds == FAILED)]):
            times.failed = bool(ended[-1] == FAILED)
        over = slice(len(own) - int(kinds[-1] == OPEN))
        loader.spans.add_waits(entered[over], stops[over], np.minimum(kinds[over], FAILED), timed[over])
        is_open = kinds[-1] == OPEN and timed[-1]
        loader.open_wait = float(stops[-1] - entered[-1]) if is_open else 0.0
        loader.ended = max(loader.ended, float(stops.max()))
        self._add_to_loop(loader, float(seconds[timed & self._is_outermost[at]].sum()))

    def _picking(self, waits: np.ndarray) -> np.ndarray | slice:
        """An index for these waits. They are usually all, and a slice copies nothing."""
        return slice(None) if len(waits) == len(self._kinds) else waits

    def _is_in_iter(self, waits: np.ndarray) -> np.ndarray:
        in_iter = np.array([lane.is_in_iter for lane in self._lanes])
        return (self._kinds[waits] == OPEN) & in_iter[self._lane[waits]]

    def _is_under_way(self, loader: Loader, first_wait: int) -> bool:
        """Whether a new loader's job is past its start-up. A loader built later begins a new job."""
        is_steady = (self._is_timed & (self._kinds <= FIRST_BATCH))[:first_wait]
        steady_at = self._stops[:first_wait][is_steady].max(
            initial=max(self._carried.steady_at, process.fed_at)
        )
        return bool(steady_at > (-math.inf if loader.joins_job else loader.known_at))

    def _add_to_loop(self, loader: Loader, seconds: float) -> None:
        self._loop_seconds[loader.loop] = self._loop_seconds.get(loader.loop, 0.0) + seconds

    def _count_gaps(self) -> None:
        """Gap i lies before outermost wait i. It is a step if it follows a batch, or lies inside a pass."""
        carried, after = self._carried, self._outermost
        _, last_stop, last_kind = carried.last_wait or (None, self._starts[0], OPEN)
        at = self._picking(after)
        kinds, lanes = _shifted(last_kind, self._kinds[at]), _shifted(-1, self._lane[at])
        starts = _shifted(last_stop, self._stops[at])
        stops = np.maximum(self._starts[at], starts)
        is_step = (kinds <= FIRST_BATCH) | (kinds == FAILED)
        resumes = ((kinds == END) | (kinds == BEGIN)) & ~self._opening[at] & (self._kinds[at] != END)
        np.copyto(lanes, self._lane[at], where=resumes)
        paused = self._paused(starts, stops, lanes)
        seconds = stops - starts
        seconds -= paused
        stepped = carried.stepped + (seconds * is_step).cumsum()
        carried.stepped, is_step, owners = stepped.item(-1), is_step | resumes, self._loader_of_lane[lanes]
        is_startup, is_certain = np.zeros_like(is_step), np.zeros_like(is_step)
        for gap in np.flatnonzero((kinds == BEGIN) | (kinds == END) | (kinds == FIRST_BATCH)).tolist():
            if resumes[gap]:
                continue
            lane = self._lanes[lanes[gap]]
            loader, batches = lane.state.loader, lane.state.batches
            assert loader.warm_at is not None
            if kinds[gap] == BEGIN:
                is_startup[gap] = stops[gap] <= loader.warm_at
            elif kinds[gap] == FIRST_BATCH:
                lane.stepped_before, lane.first_batch_at = stepped[gap] - seconds[gap], starts[gap]
                is_startup[gap] = starts[gap] == loader.warm_at
            elif lane.stepped_before is not None and stepped[gap] - lane.stepped_before < _NO_STEP * batches:
                # The loop took a whole pass at once, as `next(iter(loader))` does. Its step comes now.
                is_step[gap] = batches == 1 or self._loaders[self._loader[after[gap]]] is loader
                is_startup[gap], is_certain[gap] = (
                    batches == 1 and lane.first_batch_at == loader.warm_at,
                    batches > 1,
                )
        samples = self._samples_in_gaps(starts, stops)
        for index in np.unique(owners[is_step | is_startup]).tolist() if len(self._loaders) > 1 else [0]:
            loader, own = self._loaders[index], owners == index
            loader.times.startup += float(seconds[own & is_startup].sum())
            loader.times.paused += float(paused[own & (is_step | is_startup)].sum())
            if len(steps := np.flatnonzero(own & is_step & ~is_startup)):
                loader.ended = max(loader.ended, stops.item(steps[-1]))
                self._count_steps(loader, steps, seconds, is_certain, samples)

    def _count_steps(
        self,
        loader: Loader,
        gaps: np.ndarray,
        seconds: np.ndarray,
        is_certain: np.ndarray,
        samples: dict[int, list[Sample]],
    ) -> None:
        judged = gaps[~is_certain[gaps]] if is_certain.any() else gaps
        suspects = {judged.item(at): each for at, each in loader.long_steps.add(seconds[judged]).items()}
        ordinary = gaps[~np.isin(gaps, list(suspects))] if suspects else gaps
        loader.times.steps.add(steps := seconds[ordinary])
        self._add_to_loop(loader, float(steps.sum()))
        for gap, found in samples.items():
            if gap in suspects:
                suspects[gap].samples = found
            elif gap in ordinary:
                for sample in found:
                    sample.charge(loader.step_lines)

    def _samples_in_gaps(self, starts: np.ndarray, stops: np.ndarray) -> dict[int, list[Sample]]:
        """The samples by gap. Samples in a wait are charged here, and those after the last are kept."""
        by_gap: dict[int, list[Sample]] = {}
        kept, end = self._carried.samples, self._stops[self._outermost[-1]]
        while kept and kept[0].time <= end:
            sample = kept.pop(0)
            gap = int(starts.searchsorted(sample.time)) - 1
            if gap < 0 or any(start <= sample.time <= stop for start, stop in self._pauses):
                continue
            if sample.time <= stops[gap]:
                by_gap.setdefault(gap, []).append(sample)
            elif self._is_timed[wait := self._outermost[gap]] or self._kinds[wait] == OPEN:
                sample.charge(self._loaders[self._loader[wait]].wait_lines)
        return by_gap

    def _advance_tracked(self, loader: Loader, seconds: np.ndarray, now: float) -> None:
        in_loop = np.array([each.loop is loader.loop for each in self._loaders])
        own = self._is_outermost & self._is_timed & in_loop[self._loader]
        waited = np.append(0.0, seconds[own].cumsum())
        times = np.append(np.column_stack([self._starts[own], self._stops[own]]).ravel(), now)
        loader.tracked.advance(
            times, np.append(np.column_stack([waited[:-1], waited[1:]]).ravel(), waited[-1])
        )
