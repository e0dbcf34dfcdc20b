"""A thread that only passes batches on, to a queue or a future, is a stage and not a loop.

The waiting that counts is then the waiting of the *taker*, the thread that takes from this *feeder*. Nothing
marks those waits, so they are sampled: the taker waits for data when it is blocked on the hand-over while the
feeder is inside `next()`.
"""

import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from raydata_stats.driver.loop.hand_overs import ENDING, UNKNOWN, HandOver, blocked_in
from raydata_stats.driver.loop.long_steps import FAR_LONGER, STEP, LongSteps, Suspect
from raydata_stats.engine.sampling import attribution, switch_interval
from raydata_stats.engine.sampling.frames import Stack, stacks
from raydata_stats.engine.sampling.sampler import Profile
from raydata_stats.engine.sampling.users_code import PACKAGE, module_of

_SHORTEST_PERIOD, _LONGEST_PERIOD, _ENOUGH_SAMPLES = 0.004, 0.1, 1000
_MOST_OWN_WORK = 0.35  # the share of its time for which a feeder may do something else with the batches
_NO_OWN_WORK = 0.03  # a share too small for training
_MOST_TAKERS = 16
_SWITCH_INTERVAL = 1e-4
_MEASURED = (PACKAGE + "watching.timed_iterator", PACKAGE + "api.iterator")


class Taker:
    """What samples have shown of a thread that may take the batches. Times are in seconds.

    A *spell* is the thread's work between two of its waits: one step, or several if batches were ready.
    """

    def __init__(self) -> None:
        self.working = self.waiting = 0.0
        self.starved = 0.0
        """The part of `waiting` during which the feeder was inside `next()`."""
        self.lines = Profile()
        self._spell = 0.0
        self._batches_before_spell = 0
        self._spells = LongSteps()
        self._left_out = np.zeros(2)  # the seconds and batches of settled spells that held more than steps

    def add(self, stack: Stack, seconds: float, hand_over: HandOver, is_loading: bool, batches: int) -> None:
        """A thread that runs none of the user's code, or only waits for the job to end, is not counted.

        Nor is a wait for a measured loader, which is on the thread's own timeline.
        """
        if (line := attribution.loop_line(stack)) is None:
            return
        calls = blocked_in(stack) or [line.call.rpartition(".")[2]]
        is_measured = any(module_of(frame) in _MEASURED for frame in stack.live)
        if is_measured or ("join" in calls and hand_over is not ENDING):
            return
        if any(call in hand_over for call in calls):
            self.waiting, self.starved = self.waiting + seconds, self.starved + seconds * is_loading
            if self._spell:
                self._end_spell(batches)
        else:
            self.working, self._spell = self.working + seconds, self._spell + seconds
            self.lines.charge(line, seconds, 0.0, 0.0)

    def step_seconds(self, batches: int, asynchronous: bool) -> float:
        """The mean step over so many batches, leaving out the spells that held a checkpoint or compiling."""
        spells = self._spells
        judged = [(each, spells.judged(each, asynchronous)) for each in spells.suspects]
        seconds, count = self._left_out + self._with_long_steps(judged, batches)
        return float((self.working - seconds) / max(batches - count, 1))

    def _end_spell(self, batches: int) -> None:
        for suspect in self._spells.add(np.array([self._spell])).values():
            suspect.batches = max(batches - self._batches_before_spell, 1)
        self._spell, self._batches_before_spell = 0.0, batches
        self._left_out += self._with_long_steps(self._spells.take_settled(False), batches)

    def _with_long_steps(self, judged: list[tuple[Suspect, str]], batches: int) -> np.ndarray:
        """The seconds and batches of the spells that are too long to be only the steps of their batches."""
        long = np.array([(each.seconds, each.batches) for each, part in judged if part != STEP]).reshape(
            -1, 2
        )
        seconds, count = self._left_out + long.sum(axis=0)
        usual = (self.working - seconds) / max(batches - count, 1)
        return long[long[:, 0] > FAR_LONGER / 2 * usual * long[:, 1]].sum(axis=0)


class Feeder:
    """Samples the threads that seem to pass one loader's batches on, and their possible takers."""

    def __init__(self) -> None:
        self.batches = 0
        """The threads count each batch here. The wait for the first is start-up, and is not sampled."""
        self.waited = 0.0
        """The part of the loader's waiting that was on these threads."""
        self._lock = threading.RLock()  # held while a taker changes
        self._hand_over: HandOver = UNKNOWN
        self._lanes: dict[int, tuple[list[float], Callable[[], bool]]] = {}  # by thread id
        self._seconds = self._loading = self._working = 0.0
        self._takers: dict[int, Taker] = {}
        self._is_sampling = threading.Lock()

    def follow(
        self, thread: int, hand_over: HandOver, stamps: list[float], is_open: Callable[[], bool]
    ) -> None:
        """The thread is inside `next()` while it has an odd number of `stamps`."""
        if self._hand_over is UNKNOWN:
            self._hand_over = hand_over
        self._lanes[thread] = stamps, is_open
        if self._is_sampling.acquire(blocking=False):
            threading.Thread(target=self._keep_sampling, name="raydata_stats-feeder", daemon=True).start()

    def taker(self) -> Taker | None:
        """The thread that works most, if it works more than the feeder and is seen to depend on it."""
        if self._working >= _MOST_OWN_WORK * self._seconds:
            return None
        is_held_up = self._seconds - self._loading - self._working > self._seconds / 10
        # A true loop may run on a thread, whatever the main thread does meanwhile.
        feeds_main = self._hand_over is not UNKNOWN or self._working < _NO_OWN_WORK * self._seconds
        takers = [
            each
            for thread, each in self._takers.copy().items()
            if (each.waiting or is_held_up or (feeds_main and thread == threading.main_thread().ident))
            and each.working + each.waiting > self._seconds / 2
            and each.working > self._working
        ]
        return max(takers, key=lambda each: each.working, default=None)

    def hidden(self, taker: Taker) -> float:
        """The seconds of the feeder's waiting during which the taker had something to do."""
        return self.waited * (max(1 - taker.starved / self._loading, 0.0) if self._loading else 1.0)

    def step_seconds(self, taker: Taker, asynchronous: bool) -> float:
        with self._lock:
            return taker.step_seconds(self.batches, asynchronous)

    def _keep_sampling(self) -> None:
        jitter, last = random.Random(), time.perf_counter()
        with suppress(Exception):  # the loader is then judged like any other loader
            while True:
                period = min(max(self._seconds / _ENOUGH_SAMPLES, _SHORTEST_PERIOD), _LONGEST_PERIOD)
                if self._seconds > 1 and self._working >= _MOST_OWN_WORK * self._seconds:
                    period = _LONGEST_PERIOD  # a true loop
                due = last + (0.5 + jitter.random()) * period
                time.sleep(max(due - time.perf_counter() - 1.1 * sys.getswitchinterval(), 0))
                if not self._open_lanes():
                    self._is_sampling.release()
                    if not self._open_lanes() or not self._is_sampling.acquire(blocking=False):
                        return
                last = self._sample(due, last) if self.batches else _slept_until(due)

    def _open_lanes(self) -> dict[int, list[float]]:
        """The stamps of each thread whose pass is going on."""
        return {thread: stamps for thread, (stamps, is_open) in self._lanes.copy().items() if is_open()}

    def _sample(self, due: float, last: float) -> float:
        """Returns the time of the sample."""
        feeders = self._open_lanes()
        others = [
            each.ident or 0 for each in threading.enumerate() if not each.name.startswith("raydata_stats")
        ]
        others = [thread for thread in others if thread not in feeders][:_MOST_TAKERS]
        switch_interval.shorten(_SWITCH_INTERVAL)
        try:
            now, seen = _slept_until(due), stacks([*feeders, *others])
            is_loading = any(len(stamps) % 2 for stamps in feeders.values())
        finally:
            switch_interval.restore(_SWITCH_INTERVAL)
        is_working = not is_loading and any(
            each.live and not blocked_in(each) for each in seen[: len(feeders)]
        )
        self._seconds += (seconds := now - last)
        self._loading += seconds * is_loading
        self._working += seconds * is_working
        with self._lock:
            for thread, stack in zip(others, seen[len(feeders) :], strict=True):
                taker = self._takers.get(thread) or self._takers.setdefault(thread, Taker())
                taker.add(stack, seconds, self._hand_over, is_loading, self.batches)
        for thread in self._takers.keys() - others if len(self._takers) > 4 * _MOST_TAKERS else ():
            del self._takers[thread]
        return now


def _slept_until(due: float) -> float:
    time.sleep(max(due - time.perf_counter(), 0))
    return time.perf_counter()
