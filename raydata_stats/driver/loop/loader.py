"""What is known of one loader, over all its passes."""

import copy
import functools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol

from raydata_stats.aggregation.batch_counts import BatchCount
from raydata_stats.diagnosis import runs
from raydata_stats.driver.loop.cuda import CudaWaits, cuda_waits
from raydata_stats.driver.loop.device import TrackedResults, other_device_in_use
from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.feeder import Feeder
from raydata_stats.driver.loop.identity import Identity
from raydata_stats.driver.loop.long_steps import STEP, LongSteps, Suspect
from raydata_stats.driver.loop.points import Points
from raydata_stats.driver.loop.span_keeper import SpanKeeper
from raydata_stats.driver.machine import core_seconds
from raydata_stats.driver.provenance import provenance
from raydata_stats.engine.sampling.sampler import Profile
from raydata_stats.stats.telemetry import (
    CUDA,
    TO_DATE,
    TRACKED,
    UNSEEN,
    ConsumerStats,
    LineTime,
    RunStats,
    StageStats,
)

_MOST_LINES = 24
_KEEP_EVERY = 10.0  # seconds between the earlier readings that the last minute is told from


class _Process:
    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.lock = threading.RLock()
        """Held while any timeline or loader changes. A signal handler may read the statistics."""
        self.fed_at = -math.inf
        """When a thread that passes batches on last got one that was past its loader's start-up."""


process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.__init__)  # type: ignore[misc]


class Stages(Protocol):
    def stages(self, fresh: bool) -> list[StageStats]:
        """With `fresh`, other processes may be asked for their latest telemetry."""

    def tick(self) -> list[StageStats]:
        """Called a few times a second. Gives the stages that have a buffer and are cheap to read."""


class Loop:
    """Loaders that take turns in one step."""

    def __init__(self, first: "Loader") -> None:
        self.id = os.urandom(8).hex()
        self.loaders = weakref.WeakSet([first])

    def absorb(self, other: "Loop") -> None:
        for loader in list(other.loaders) if other is not self else ():
            loader.loop = self
            self.loaders.add(loader)


class Loader:
    """One loader's figures, to which the timelines of its consuming threads add. Any thread may read."""

    def __init__(self, description: RunStats) -> None:
        self.id = os.urandom(8).hex()
        self.description = description
        """The loader's latest pass keeps the description up to date."""
        self.identity: Identity | None = None
        self.times = ConsumerStats(passes=0)
        """Raw times: suspect long steps are left out, and waiting that a device or a queue hid is in."""
        self.loop = Loop(self)
        self.long_steps = LongSteps()
        self.spans = SpanKeeper()
        self.step_lines, self.wait_lines = Profile(), Profile()
        self.known_at = self.began = self.pass_began = self.ended = time.perf_counter()
        self.last_batch_at = 0.0
        self.joins_job = False
        """Whether the loader is part of a job that is under way, even if it was built only now."""
        self.warm_at: float | None = None
        """When the start-up wait ended. `inf` until then, and `-inf` if the loader had no start-up."""
        self.open_wait = 0.0
        self.open_passes: set[object] = set()
        self.inside = ""
        self.on_main_thread = False
        self.cuda: CudaWaits | None = None
        self.tracked = TrackedResults()
        self.feeder: Feeder | None = None
        self.count: BatchCount | None = None
        self.before_wait: Callable[[Loader, int], None] | None = None
        """Is given the loader and its count of batches before each wait, and may end the script."""
        self.is_broken = False
        self.sources: list[Stages] = []
        self._ended_stages: list[StageStats] = []
        self._cpu = self._cpu_seconds = 0.0
        self._unseen_device = False
        self._idle = _IdleCores()
        self._points = Points()
        self._earlier: deque[RunStats] = deque()
        self._provenance: dict[str, str] = {}

    @property
    def is_asynchronous(self) -> bool:
        """Whether a device may work on while the loop waits."""
        self._unseen_device = self._unseen_device or other_device_in_use()
        return bool(self._unseen_device or self.cuda or self.tracked)

    def look_for_cuda(self) -> None:
        self.cuda = self.cuda or cuda_waits()

    def track(self, result: Any) -> Any:
        """Notes when a step's result is ready, and returns the result at once."""
        try:
            if not self.is_broken:
                self.tracked.add(result)
        except Exception as error:
            give_up(error, [self])
        return result

    def stop_counting(self) -> None:
        if self.count is not None:
            self.count.remove()

    def count_cpu(self, cores: float, seconds: float) -> None:
        """The process used so many cores during `seconds` of the loop."""
        self._cpu, self._cpu_seconds = self._cpu + cores * seconds, self._cpu_seconds + seconds

    def settle_long_steps(self) -> None:
        asynchronous = bool(self.long_steps.suspects) and self.is_asynchronous
        for suspect, part in self.long_steps.take_settled(asynchronous):
            for loader in self.loop.loaders:
                _count(suspect, part, loader.times, loader.step_lines if loader is self else None)

    def retire(self, source: Stages) -> None:
        """Keeps the last figures of a pass's stages, and lets go of the pass."""
        last = source.stages(True)
        with process.lock:
            if source in self.sources:
                self.sources.remove(source)
                self._ended_stages = runs.added_by_name(self._without_tasks(last), self._ended_stages)

    def _without_tasks(self, stages: list[StageStats]) -> list[StageStats]:
        with process.lock:
            self.spans.add_tasks(stages)
        return [replace(stage, tasks=[]) for stage in stages]

    def add_point(self, buffers: list[StageStats]) -> None:
        with process.lock:
            self._points.add(self.ended - self.began, self._consumer(Profile()), self.open_wait, buffers)

    def read(self, fresh: bool = True) -> RunStats:
        """The loader's telemetry, from what the timelines have added so far."""
        finished = not self.open_passes  # first, so that only the last stages count as finished
        with process.lock:
            sources, ended = self.sources.copy(), self._ended_stages
        stages = functools.reduce(
            runs.added_by_name, [*(self._without_tasks(each.stages(fresh)) for each in sources[::-1]), ended]
        )
        with process.lock:
            step_lines = Profile()
            taker = self.feeder and self.feeder.taker()
            step_lines.add((taker.lines if taker else self.step_lines).lines())
            consumer = self._consumer(Profile() if taker else step_lines)
            return replace(
                self.description,
                run=self.id,
                finished=finished,
                consumer=consumer,
                stages=stages,
                restarts=sum(stage.restarts for stage in stages),
                step_lines=_longest(step_lines),
                wait_lines=_longest(self.wait_lines),
                idle_cores=self._idle.mean(consumer.waiting + consumer.stepping),
                process=process.id,
                loop=self.loop.id,
                inside=self.inside,
                fed=bool(taker),
                background=not (self.on_main_thread or taker),
                began=self.began + TO_DATE,
                pass_began=self.pass_began + TO_DATE,
                ended=self.ended + TO_DATE,
            )

    def report(self) -> RunStats:
        """`read`, with the history and the provenance that only an aggregator needs."""
        run = self.read()
        self._provenance = self._provenance or provenance(
            datetime.fromtimestamp(run.began), run.machine_cores
        )
        with process.lock:
            self._points.add(run.ended - run.began, run.consumer, self.open_wait, run.stages)
            described = self.identity.described() if self.identity else {}
            points, recent = self._points.points.copy(), self._recent(run)
            spans = self.spans.spans().to_text()
            return replace(
                run, spans=spans, points=points, recent=recent, origin=self._provenance, **described
            )

    def _recent(self, run: RunStats) -> list[RunStats]:
        earlier = self._earlier
        if run.ended - (earlier[-1].ended if earlier else run.began) >= _KEEP_EVERY:
            earlier.append(run)
        while len(earlier) > 1 and run.ended - earlier[1].ended >= runs.RECENT_SECONDS:
            earlier.popleft()
        if not earlier or run.ended - earlier[0].ended < runs.RECENT_SECONDS:
            return []
        window = runs.since(earlier[0], run)
        return [window] if runs.waiting_share(window) > runs.waiting_share(earlier[0]) + runs.CHANGED else []

    def _consumer(self, step_lines: Profile) -> ConsumerStats:
        """The times as they are judged now. Adds the samples of long steps to `step_lines`."""
        times = replace(self.times, waits=copy.copy(self.times.waits), steps=copy.copy(self.times.steps))
        asynchronous = self.is_asynchronous
        for loader in self.loop.loaders:
            for suspect in loader.long_steps.suspects:
                part = loader.long_steps.judged(suspect, asynchronous)
                _count(suspect, part, times, step_lines if loader is self else None)
        hidden_share, most_stepping = 0.0, math.inf
        if tracked := next((each.tracked for each in self.loop.loaders if each.tracked), None):
            times.device, hidden_share = TRACKED, tracked.hidden_share
            times.stepping += tracked.backlog(max(each.ended for each in self.loop.loaders))
        elif self.feeder and (taker := self.feeder.taker()):
            times.device = UNSEEN * asynchronous
            hidden_share = self.feeder.hidden(taker) / max(times.waiting, 1e-9)
            # A feeder loads on through a checkpoint, and each thread of a pool sees all the time as its own.
            most_stepping = times.delivered * self.feeder.step_seconds(taker, asynchronous)
        elif self.cuda and (share := self.cuda.hidden_share) is not None:
            times.device, hidden_share = CUDA, share
        elif asynchronous:
            times.device = UNSEEN
        times.stepping = min(times.stepping + hidden_share * times.waiting, most_stepping)
        times.waiting, times.restarting = (
            (1 - hidden_share) * each for each in (times.waiting, times.restarting)
        )
        times.cpu = self._cpu / max(self._cpu_seconds, 1e-9) * (times.waiting + times.stepping)
        return times


def _count(suspect: Suspect, part: str, times: ConsumerStats, lines: Profile | None) -> None:
    """`lines` is given for the loader whose batch the step followed, and not for the rest of its loop."""
    if part == STEP or lines is not None:
        setattr(times, part, getattr(times, part) + suspect.seconds)
    if part == STEP and lines is not None:
        times.steps.add(suspect.seconds)
        for sample in suspect.samples:
            sample.charge(lines)


def _longest(profile: Profile) -> list[LineTime]:
    return sorted(profile.lines(), key=lambda line: -line.seconds)[:_MOST_LINES]


class _IdleCores:
    """The mean of the machine's unused cores, weighted by the time that the loop ran."""

    def __init__(self) -> None:
        self._last: tuple[float, float, float] | None = None
        self._sum = self._weight = 0.0

    def mean(self, active: float) -> float | None:
        unused, passed = core_seconds()
        if self._last is None:
            self._last = unused, passed, active
        elif (seconds := passed - self._last[1]) > 0.1:  # the system counts in hundredths of a second
            weight = min(max(active - self._last[2], 0.0), seconds) ** 2 / seconds
            self._sum += weight * (unused - self._last[0]) / seconds
            self._weight += weight
            self._last = unused, passed, active
        return self._sum / self._weight if self._weight else None
