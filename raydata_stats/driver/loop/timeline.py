"""The timeline of each thread that takes batches. A loader only marks where its waits begin and end."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raydata_stats.driver.loop.accounting import Carried, Sample, Stretch
from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.hand_overs import hand_over_of_caller
from raydata_stats.driver.loop.lane import BEGIN, Lane, PassState
from raydata_stats.driver.loop.loader import Loader, process
from raydata_stats.engine.sampling import sampler

_MOST_HELD = 10_000  # samples and pauses since the last wait


class _Timeline:
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.lanes: list[Lane] = []
        self.pauses: deque[list[float]] = deque(maxlen=_MOST_HELD)
        """Each pause is a start and a stop."""
        self.carried = Carried()
        self._depth = 0  # of pauses inside one another
        self._cpu = time.perf_counter(), time.process_time()

    def pause(self, change: int) -> None:
        with process.lock:
            self._depth += change
            if self._depth == 1 == change:
                self.pauses.append([time.perf_counter(), math.inf])
            elif not self._depth:
                self.pauses[-1][1] = time.perf_counter()

    def open_pause(self) -> list[float] | None:
        return self.pauses[-1] if self._depth else None

    def sample(self, *found: Any) -> None:
        if len(self.carried.samples) < _MOST_HELD:
            self.carried.samples.append(Sample(*found))

    def account(self) -> None:
        """Adds what has happened since the last call to the loaders."""
        for lane in [each for each in self.lanes if each.state.loader.is_broken]:
            lane.stop()
            self.lanes.remove(lane)  # its last wait may never end, and would swallow all later waits
        now, cpu, lanes = time.perf_counter(), time.process_time(), self.lanes.copy()
        try:
            taken = [lane.take(now) for lane in lanes]
            if any(len(waits.kinds) for waits in taken):
                (then, cpu_then), self._cpu = self._cpu, (now, cpu)
                Stretch(lanes, taken, list(self.pauses), self.carried).account(
                    now, (cpu - cpu_then) / (now - then)
                )
            while self.pauses and self.carried.last_wait and self.pauses[0][1] < self.carried.last_wait[1]:
                self.pauses.popleft()
            for lane in lanes:
                if lane.is_done:
                    self.lanes.remove(lane)
                else:
                    lane.state.loader.look_for_cuda()
                    lane.connect()
        except Exception as error:
            self.carried, self.lanes = Carried(), []
            give_up(error, [lane.state.loader for lane in lanes])
            for lane in lanes:
                lane.stop()


class _Timelines:
    def __init__(self) -> None:
        self.all: list[_Timeline] = []
        self.local = threading.local()
        self.samplers: set[object] = set()
        self.accounting_thread: int | None = None

    def own(self) -> _Timeline:
        if (timeline := getattr(self.local, "timeline", None)) is None:
            timeline = self.local.timeline = _Timeline()
            self.all.append(timeline)
            if self.samplers:
                sampler.follow(threading.get_ident(), timeline.sample)
        return timeline


_timelines = _Timelines()


def account() -> None:
    """Brings every loader up to date."""
    with process.lock:
        if _timelines.accounting_thread is not None:  # called from a signal handler or a finalizer
            return
        try:
            _timelines.accounting_thread = threading.get_ident()
            for timeline in _timelines.all.copy():
                timeline.account()
                if not timeline.thread.is_alive():
                    _timelines.all.remove(timeline)
                    if not any(each.thread.ident == timeline.thread.ident for each in _timelines.all):
                        sampler.unfollow(timeline.thread.ident or 0)
        finally:
            _timelines.accounting_thread = None


def is_accounting_here() -> bool:
    """A finalizer that runs in the middle of `account` must not wait for another thread."""
    return _timelines.accounting_thread == threading.get_ident()


def sample_loops(reader: object, wanted: bool) -> None:
    """The loops' threads are sampled while any reader wants their lines."""
    with process.lock:
        (_timelines.samplers.add if wanted else _timelines.samplers.discard)(reader)
        for timeline in _timelines.all:
            if _timelines.samplers:
                sampler.follow(timeline.thread.ident or 0, timeline.sample)
            else:
                sampler.unfollow(timeline.thread.ident or 0)


def end_script(loaders: list[Loader]) -> None:
    """The time since the main thread's last batch ends now, as if its loader had begun another pass."""
    account()
    if last := _timelines.own().carried.last_wait:
        (final := Pass(last[0].state.loader)).begin(time.perf_counter())
        final.begun()
        final.close()
        final.loader.open_passes.discard(final)
        account()
    max(loaders, key=lambda loader: loader.ended).ended = time.perf_counter()


@contextmanager
def paused(loader: Loader) -> Iterator[None]:
    """Pauses this thread's timeline, and the timelines of the threads that take from `loader`."""
    taking = [each for each in _timelines.all if any(lane.state.loader is loader for lane in each.lanes)]
    timelines = {_timelines.own(), *taking}
    for timeline in timelines:
        timeline.pause(1)
    try:
        yield
    finally:
        for timeline in timelines:
            timeline.pause(-1)


class Pass(PassState):
    """One pass over a loader. The pass's owner removes it from the loader's `open_passes` at the end."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.here = threading.local()
        """`here.lane` is the calling thread's lane, once `lane()` has made the lane."""
        self._lanes: dict[int, Lane] = {}
        """By thread id. A new thread takes the id of an ended thread, so the lanes stay few."""
        self._latest_thread = threading.current_thread()
        self._pid = os.getpid()

    def lane(self) -> Lane:
        if (lane := getattr(self.here, "lane", None)) is None:
            timeline, loader = _timelines.own(), self.loader
            lane = Lane(self, timeline.open_pause())
            if self.closed_at is None and self._pid == os.getpid():
                earlier_thread, self._latest_thread = self._latest_thread, timeline.thread
                lane.hand_over = hand_over_of_caller(not earlier_thread.is_alive())
                loader.on_main_thread |= timeline.thread is threading.main_thread()
                loader.look_for_cuda()
                lane.connect()
                self._lanes[threading.get_ident()] = lane
                timeline.lanes.append(lane)
            else:
                lane.stop()
            self.here.lane = lane
        return lane

    def begin(self, entered: float) -> None:
        """The thread has entered `iter()`."""
        self.loader.open_passes.add(self)
        self.loader.pass_began = entered
        lane = self.lane()
        lane.is_in_iter = True
        lane.ensure_entered(entered)

    def begun(self) -> None:
        lane = self.lane()
        lane.leave_without_batch(BEGIN)
        lane.is_in_iter = False

    def close(self) -> None:
        """Ends the pass, and any open wait. Takes no lock, so the garbage collector may call this method."""
        for lane in list(self._lanes.values()):
            lane.stop()
        self.closed_at = self.closed_at or time.perf_counter()
        self._lanes = {}

    def move_to(self, earlier: Loader) -> None:
        """Before its first batch, the pass turns out to be a later pass of the loader `earlier`."""
        with process.lock:
            account()
            new, times = self.loader, earlier.times
            spent = new.times.startup + new.times.warmup
            if earlier.warm_at in (None, math.inf):
                earlier.warm_at, times.startup = math.inf, times.startup + spent
            else:
                times.waiting, times.restarting = times.waiting + spent, times.restarting + spent
            earlier.description, earlier.pass_began = new.description, new.pass_began
            earlier.sources += new.sources
            earlier.open_passes.add(self)
            self.loader = earlier
            for lane in list(self._lanes.values()):
                lane.connect()


def _after_fork() -> None:
    for timeline in _timelines.all:
        for lane in timeline.lanes:
            lane.stop()
    _timelines.__init__()  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
