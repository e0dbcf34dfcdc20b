"""A thread that only passes batches on, to a queue or a future, is a stage and not a loop.

The waiting that counts is then the waiting of the *taker*, the thread that takes from this *feeder*. Nothing
marks those waits, so they are sampled: the taker waits for data when it is blocked on the hand-over while the
feeder is inside `next()`.
"""

import inspect
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raydata_stats.engine.sampling import attribution, switch_interval
from raydata_stats.engine.sampling.frames import Stack, stacks
from raydata_stats.engine.sampling.sampler import Profile
from raydata_stats.engine.sampling.users_code import PACKAGE, module_of

_QUEUE = ("get",)
_FUTURE = ("result", "wait", "as_completed", "select")
_CONDITION = ("wait", "wait_for", "acquire", "select")
_ENDING = ("join",)
HandOver = tuple[str, ...]
"""The names of the calls in which a taker waits."""

_PUTS = frozenset({"put", "put_nowait", "_put"})
_SIGNALS = frozenset({"notify", "notify_all", "release", "call_soon_threadsafe", "run_coroutine_threadsafe"})
_ITERATING = ("__iter__", "__next__", "next")
_SHORTEST_PERIOD, _LONGEST_PERIOD, _ENOUGH_SAMPLES = 0.004, 0.1, 1000
_MOST_OWN_WORK = 0.35  # the share of its time for which a feeder may do something else with the batches
_MOST_TAKERS = 16
_SWITCH_INTERVAL = 1e-4


def hand_over_of_caller(follows_ended_thread: bool) -> HandOver | None:
    """How the two functions nearest to this `next()` seem to pass batches on, or None.

    A thread that takes over a pass from an ended thread seems to be started for one batch, and then joined.
    """
    is_main, functions = threading.current_thread() is threading.main_thread(), 0
    frame: Any = sys._getframe()
    while (frame := frame.f_back) and functions < 2:
        module, code = module_of(frame), frame.f_code
        if module.startswith((PACKAGE, "threading")):
            continue
        if not _PUTS.isdisjoint(code.co_names) or "_put" in code.co_varnames:
            return _QUEUE
        if not is_main and (module == "concurrent.futures.thread" or "set_result" in code.co_names):
            return _FUTURE
        if not is_main and not _SIGNALS.isdisjoint(code.co_names):
            return _CONDITION
        functions += code.co_name not in _ITERATING and not code.co_flags & inspect.CO_GENERATOR
    return _ENDING if follows_ended_thread and not is_main else None


class Taker:
    """What samples have shown of a thread that may take the batches. Times are in seconds."""

    def __init__(self) -> None:
        self.working = self.waiting = 0.0
        self.starved = 0.0
        """The part of `waiting` during which the feeder was inside `next()`."""
        self.lines = Profile()

    def add(self, stack: Stack, seconds: float, hand_over: HandOver, is_loading: bool) -> None:
        """A thread that runs none of the user's code, or only waits for the job to end, is not counted."""
        if (line := attribution.loop_line(stack)) is None:
            return
        calls = _blocked_in(stack) or [line.call.rpartition(".")[2]]
        if "join" in calls and hand_over is not _ENDING:
            return
        if any(call in hand_over for call in calls):
            self.waiting, self.starved = self.waiting + seconds, self.starved + seconds * is_loading
        else:
            self.working += seconds
            self.lines.charge(line, seconds, 0.0, 0.0)


class Feeder:
    """Samples the threads that seem to pass one loader's batches on, and their possible takers."""

    def __init__(self, hand_over: HandOver, has_started: Callable[[], bool]) -> None:
        """The wait for the first batch is start-up, so nothing is sampled until `has_started`."""
        self._hand_over, self._has_started = hand_over, has_started
        self._lanes: dict[int, tuple[list[float], Callable[[], bool]]] = {}  # by thread id
        self.elapsed = 0.0
        """The seconds for which any of the threads has had a pass going on."""
        self._seconds = self._loading = self._working = 0.0
        self._takers: dict[int, Taker] = {}
        self._is_sampling = threading.Lock()

    def follow(self, stamps: list[float], is_open: Callable[[], bool]) -> None:
        """The calling thread is inside `next()` while it has an odd number of `stamps`."""
        self._lanes[threading.get_ident()] = stamps, is_open
        if self._is_sampling.acquire(blocking=False):
            threading.Thread(target=self._keep_sampling, name="raydata_stats-feeder", daemon=True).start()

    def taker(self) -> Taker | None:
        """The thread that works most, if it works more than the feeder and is seen to depend on it."""
        if self._working >= _MOST_OWN_WORK * self._seconds:
            return None
        is_held_up = self._seconds - self._loading - self._working > self._seconds / 10
        takers = [
            each
            for thread, each in self._takers.copy().items()
            if (each.waiting or is_held_up or thread == threading.main_thread().ident)
            and each.working + each.waiting > self._seconds / 2
            and each.working > self._working
        ]
        return max(takers, key=lambda each: each.working, default=None)

    def hidden_share(self, taker: Taker) -> float:
        """The share of the feeder's waiting during which the taker had something to do."""
        return max(1 - taker.starved / self._loading, 0.0) if self._loading else 1.0

    def _keep_sampling(self) -> None:
        jitter, last = random.Random(), time.perf_counter()
        with suppress(Exception):  # the loader is then judged like any other loader
            while True:
                period = min(max(self._seconds / _ENOUGH_SAMPLES, _SHORTEST_PERIOD), _LONGEST_PERIOD)
                due = last + (0.5 + jitter.random()) * period
                time.sleep(max(due - time.perf_counter() - 1.1 * sys.getswitchinterval(), 0))
                if not self._open_lanes():
                    self.elapsed += time.perf_counter() - last
                    self._is_sampling.release()
                    if not self._open_lanes() or not self._is_sampling.acquire(blocking=False):
                        return
                now = self._sample(due, last) if self._has_started() else _slept_until(due)
                self.elapsed, last = self.elapsed + now - last, now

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
        is_working = any(stack.live and not _blocked_in(stack) for stack in seen[: len(feeders)])
        self._seconds += (seconds := now - last)
        self._loading += seconds * is_loading
        self._working += seconds * (is_working and not is_loading)
        for thread, stack in zip(others, seen[len(feeders) :], strict=True):
            taker = self._takers.get(thread) or self._takers.setdefault(thread, Taker())
            taker.add(stack, seconds, self._hand_over, is_loading)
        for thread in self._takers.keys() - others if len(self._takers) > 4 * _MOST_TAKERS else ():
            del self._takers[thread]
        return now


def _slept_until(due: float) -> float:
    time.sleep(max(due - time.perf_counter(), 0))
    return time.perf_counter()


def _blocked_in(stack: Stack) -> list[str]:
    """The standard library's functions for waiting that the thread is in, the innermost first."""
    calls = []
    for frame in stack.live:
        if not module_of(frame).startswith(attribution.BLOCKING):
            break
        calls.append(frame.f_code.co_name)
    return calls
