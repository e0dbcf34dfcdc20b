"""One thread in each process, which looks now and then at the threads that work for a stage or run a loop."""

import math
import os
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress

from raydata_stats.engine.sampling import attribution, switch_interval
from raydata_stats.engine.sampling.attribution import Line
from raydata_stats.engine.sampling.frames import Stack, stacks, thread_ids
from raydata_stats.engine.sampling.thread_state import ThreadStates
from raydata_stats.stats.telemetry import LineTime

_SHORT_PERIOD, _LONG_PERIOD = 1 / 30, 0.2
_ENOUGH_SAMPLES = 50
"""Within those bounds, the period is the time so far over this number, for each thread that shares the work.

A sample weighs as much as the time before it. After a sudden change of period, a few samples would dominate.
"""
_OWN_CODE_PERIOD = 0.5
_UNSAMPLED_SECONDS = 0.5
_IDLE_AFTER = 8  # samples in a row that find no work
_MOST_LINES = 512
_MOST_HELPERS = 64  # other threads that are looked at while a loop waits
_MOST_THREADS = 8  # of one stage, in one sample
_MOST_SITES = 1024
_SWITCH_INTERVAL = 1e-4
_CROWD = 32
"""With more threads at work the switch interval is kept: each thread that wants the GIL wakes once in it."""

working: dict[int, "Profile"] = {}
"""By thread id, the profile that the thread works for. Each thread sets and removes its own entry."""

Sink = Callable[[float, Line, float, bool | None], None]
"""Takes a sample's `perf_counter` time, its line, its weight in seconds, and whether the thread ran."""

_followed: dict[int, Sink] = {}
_sites: set[int] = set()  # hashes of the user's stacks from which sampling has been started
_sampled: "weakref.WeakSet[Profile]" = weakref.WeakSet()
_with_users_code: "weakref.WeakSet[Profile]" = weakref.WeakSet()  # a part of `_sampled`
_lock = threading.RLock()
_pause: "threading.Lock | None" = None  # set while the sampler runs; releasing the lock wakes the sampler
_worked = 0.0  # seconds for which samples found work, since the period was last at its shortest
_processes = 1


class Profile:
    """Where one stage's time goes. It gathers samples between `start` and `stop`.

    A sample costs up to half a millisecond. So a stage without `users_code` is sampled only once it has
    worked for a while, and never at the short period.
    """

    def __init__(self, users_code: bool = True) -> None:
        self.is_on = self.is_sampled = False
        self.users_code = users_code
        self.awaiting: list[str] = []
        """The stack of the stage's oldest coroutine, if the coroutine has been in its call for a while."""
        self._unsampled = 0.0 if users_code else _UNSAMPLED_SECONDS
        self._lines: dict[Line, tuple[float, float, float]] = {}

    def start(self) -> None:
        with _lock:
            self.is_on = True
            if self._unsampled > 0:
                return
            if self.users_code:
                _shorten_period(again=not _followed)
                _with_users_code.add(self)
            self.is_sampled = True
            _sampled.add(self)
            _start_thread()

    def count_work(self, seconds: float) -> None:
        if self._unsampled > 0:
            self._unsampled -= seconds
            with _lock:
                if self.is_on:
                    self.start()

    def stop(self) -> None:
        with _lock:
            self.is_on = self.is_sampled = False
            _sampled.discard(self)
            _with_users_code.discard(self)
            if _pause is not None and not _sampled and not _followed:
                with suppress(RuntimeError):  # the sampler has been woken already
                    _pause.release()

    def add(self, lines: Iterable[LineTime]) -> None:
        for each in lines:
            self.charge(
                Line(each.function, each.location, each.call, each.path, each.source),
                each.seconds,
                each.computing,
                each.waiting,
            )

    def charge(self, line: Line, seconds: float, computing: float, waiting: float) -> None:
        if known := self._lines.get(line):
            self._lines[line] = known[0] + seconds, known[1] + computing, known[2] + waiting
        elif len(self._lines) < _MOST_LINES:
            self._lines[line] = seconds, computing, waiting

    def lines(self) -> list[LineTime]:
        return [LineTime(*line[:3], *times, *line[3:]) for line, times in self._lines.copy().items()]

    def take(self) -> list[LineTime]:
        taken, self._lines = self._lines, {}
        return [LineTime(*line[:3], *times, *line[3:]) for line, times in taken.copy().items()]

    def stack(self) -> list[str]:
        """The stack of the thread that has been working for this stage longest."""
        threads = [thread for thread, profile in working.copy().items() if profile is self]
        found = (attribution.described(stack) for stack in stacks(threads[:_MOST_THREADS]) if stack.live)
        return self.awaiting or next(found, [])


def follow(thread: int, sink: Sink) -> None:
    """Gives `sink`, on the sampler's thread, each sample that finds `thread` working for no stage."""
    with _lock:
        _shorten_period(again=False)
        _followed[thread] = sink
        _start_thread()


def unfollow(thread: int) -> None:
    """The sampler's thread stays for a moment, so that passes shorter than its period get their samples."""
    _followed.pop(thread, None)


def _shorten_period(again: bool) -> None:
    """New work needs samples soon. A loop's next pass, which starts from the same lines, is not new work."""
    global _worked
    site = hash(attribution.users_stack())
    if site not in _sites and len(_sites) < _MOST_SITES:
        _sites.add(site)
    elif not again:
        return
    _worked = 0.0


def _start_thread() -> None:
    global _pause
    if _pause is None:
        _pause = pause = threading.Lock()
        pause.acquire()
        threading.Thread(target=_serve, args=(pause,), name="raydata_stats-sampler", daemon=True).start()


def share_samples(processes: int) -> None:
    """So many processes do the same work as this one, so each needs fewer samples."""
    global _processes
    _processes = processes


def _serve(pause: threading.Lock) -> None:
    """The sampler's loop. It wakes a little early, so as to get the GIL on time: see `switch_interval`.

    After each sleep the processor's caches are cold, and Python runs several times slower than usual. So this
    loop does as little as it can.
    """
    global _pause, _worked
    jitter, states, last, idle, threads = random.Random(), ThreadStates(), time.perf_counter(), 0, 1
    while True:
        if _sampled and not _with_users_code and not _followed:
            period = _OWN_CODE_PERIOD
        elif idle < _IDLE_AFTER:
            period = min(max(_SHORT_PERIOD, _worked / _ENOUGH_SAMPLES) * _processes * threads, _LONG_PERIOD)
        else:
            period = _LONG_PERIOD
        due = last + (0.5 + jitter.random()) * period
        is_woken = pause.acquire(True, max(due - time.perf_counter() - 1.1 * sys.getswitchinterval(), 0.001))
        if is_woken or idle:
            with _lock:
                if not _sampled and not _followed:
                    _pause = None
                    return
        if not is_woken:
            now, found = _sample(due, last, states, jitter)
            # Parallel calls each give their stage a sample.
            threads = min([found.count(profile) for profile in found if profile.users_code], default=1)
            is_busy = bool(found or _followed)
            last, idle, _worked = now, 0 if is_busy else idle + 1, _worked + (now - last) * is_busy
            del found


def _sample(
    due: float, last: float, states: ThreadStates, chance: random.Random
) -> tuple[float, list[Profile]]:
    """Returns the time of the sample, and the profile that each working thread was working for.

    A long call that holds the GIL delays the sample, and so gets all of its time.
    """
    interval = _SWITCH_INTERVAL if len(working) <= _CROWD else math.inf
    switch_interval.shorten(interval)
    try:
        if (early := due - time.perf_counter()) > 0:
            time.sleep(early)
        now = time.perf_counter()
        at_work = working.copy()
        found, weights = _chosen(at_work, chance)
        loops = {thread: sink for thread, sink in _followed.copy().items() if thread not in at_work}
        threads = [*found, *loops]
        seen = stacks(threads) if threads else []
        waiting = {
            thread
            for thread, stack in zip(threads, seen, strict=True)
            if thread in loops and attribution.is_in_loader(stack)
        }
        others = _other_threads([*at_work, *loops]) if waiting else {}
    finally:
        switch_interval.restore(interval)
    running = [
        not attribution.is_in_call(stack) or states.is_running(thread)
        for thread, stack in zip(threads, seen, strict=True)
    ]
    seconds = now - last
    for thread, stack, runs in zip(threads, seen, running, strict=True):
        with suppress(Exception):  # measuring must not fail, whatever code is on the stack
            if thread in found:
                if line := attribution.charged_line(stack):
                    share = seconds * weights[found[thread]]
                    found[thread].charge(line, share, share * (runs is True), share * (runs is False))
            elif not stack.live:  # the thread has ended
                unfollow(thread)
            elif thread in waiting:
                lines = attribution.working_for_loader(stack, runs, others)
                for worker, line in lines.items():
                    its_state = (
                        runs
                        if worker is None
                        else not attribution.is_in_call(others[worker]) or states.is_running(worker)
                    )
                    loops[thread](now, line, seconds / len(lines), its_state)
            elif line := attribution.loop_line(stack):
                loops[thread](now, line, seconds, runs)
    return now, list(found.values())


def _chosen(
    at_work: dict[int, Profile], chance: random.Random
) -> tuple[dict[int, Profile], dict[Profile, float]]:
    """A few threads of each stage that is sampled, and for how many threads each one stands."""
    by_profile: dict[Profile, list[int]] = {}
    for thread, profile in at_work.items():
        if profile.is_sampled:
            by_profile.setdefault(profile, []).append(thread)
    chosen, weights = dict[int, Profile](), {}
    for profile, threads in by_profile.items():
        few = threads if len(threads) <= _MOST_THREADS else chance.sample(threads, _MOST_THREADS)
        chosen |= dict.fromkeys(few, profile)
        weights[profile] = len(threads) / len(few)
    return chosen, weights


def _other_threads(known: list[int]) -> dict[int, Stack]:
    """The other threads' stacks. A thread started in native code is included while it runs Python."""
    unwanted = {*known, threading.get_ident(), threading.main_thread().ident}
    others = [thread for thread in thread_ids() if thread not in unwanted][:_MOST_HELPERS]
    return dict(zip(others, stacks(others), strict=True))


def _after_fork() -> None:
    global _lock, _pause
    _lock, _pause = threading.RLock(), None
    for profile in _sampled:
        profile.is_sampled = False
    _sampled.clear()
    _with_users_code.clear()
    working.clear()
    _followed.clear()
    _sites.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
