"""One thread in each process, which looks now and then at the threads that are working for a stage."""

import os
import random
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from raydata_stats.engine import attribution
from raydata_stats.engine.attribution import Line
from raydata_stats.engine.frames import Frame, stacks
from raydata_stats.engine.switch_interval import short_switch_interval
from raydata_stats.stats.telemetry import LineTime

_SHORT_PERIOD, _LONG_PERIOD = 0.025, 0.2
_EARLY_SAMPLES = 100  # so many come at the short period, so that a brief run has enough
_OWN_CODE_PERIOD = 0.5
_UNSAMPLED_SECONDS = 0.5
_IDLE_AFTER = 8  # samples in a row that find no work
_MOST_LINES = 512

working: dict[int, "Profile"] = {}
"""By thread, whose work it is doing. Each thread sets and removes its own entry."""

_sampled: "weakref.WeakSet[Profile]" = weakref.WeakSet()
_lock = threading.RLock()
_wake: SimpleQueue[None] | None = None  # while the thread runs
_samples = 0  # that found work, since the latest start
_processes = 1


class Profile:
    """Where one stage's time goes. It gathers samples between `start` and `stop`.

    A sample costs up to a millisecond. So a stage without `users_code` gets them only once it has worked for
    a while, and never at the short period.
    """

    def __init__(self, users_code: bool = True) -> None:
        self.is_on = False
        self.users_code = users_code
        self._unsampled = 0.0 if users_code else _UNSAMPLED_SECONDS
        self._lines: dict[Line, LineTime] = {}

    def start(self) -> None:
        global _wake, _samples
        with _lock:
            self.is_on = True
            if self._unsampled > 0:
                return
            _samples = 0 if self.users_code else _samples
            _sampled.add(self)
            if _wake is None:
                _wake = SimpleQueue()
                threading.Thread(
                    target=_serve, args=(_wake,), name="raydata_stats-sampler", daemon=True
                ).start()

    def count_work(self, seconds: float) -> None:
        if self._unsampled > 0:
            self._unsampled -= seconds
            with _lock:
                if self.is_on:
                    self.start()

    def stop(self) -> None:
        with _lock:
            self.is_on = False
            _sampled.discard(self)
            if _wake is not None and not _sampled:
                _wake.put(None)

    def add(self, lines: Iterable[LineTime]) -> None:
        for each in lines:
            line = Line(each.function, each.location, each.call)
            if known := self._lines.get(line):
                self._lines[line] = known.plus(each)
            elif len(self._lines) < _MOST_LINES:
                self._lines[line] = each

    def lines(self) -> list[LineTime]:
        return list(self._lines.copy().values())

    def take(self) -> list[LineTime]:
        taken, self._lines = self._lines, {}
        return list(taken.values())

    def stack(self) -> list[str]:
        """Of the thread that has been working for it longest."""
        threads = [thread for thread, profile in working.copy().items() if profile is self]
        return attribution.stack(next(filter(None, stacks(threads).values()), []))


def share_samples(processes: int) -> None:
    """So many processes do the same work as this one, so each needs fewer samples."""
    global _processes
    _processes = processes


def _serve(wake: SimpleQueue[None]) -> None:
    """It wakes a little early, so as to get the GIL on time: see `switch_interval`."""
    global _wake, _samples
    jitter, last, idle, threads = random.Random(), time.perf_counter(), 0, 1
    while True:
        is_early = _samples * _processes < _EARLY_SAMPLES and idle < _IDLE_AFTER
        period = min(_SHORT_PERIOD * _processes * threads, _LONG_PERIOD) if is_early else _LONG_PERIOD
        with _lock:
            period = period if any(profile.users_code for profile in _sampled) else _OWN_CODE_PERIOD
        due = last + jitter.uniform(0.5, 1.5) * period
        with suppress(Empty):
            wake.get(timeout=max(due - time.perf_counter() - 1.1 * sys.getswitchinterval(), 0.001))
        with _lock:
            if not _sampled:
                _wake = None
                return
        with short_switch_interval():
            if (early := due - time.perf_counter()) > 0:
                time.sleep(early)
            now, seen = time.perf_counter(), _look()
        found = Counter([profile for profile, _, _ in seen if profile.users_code])
        threads = min(found.values(), default=1)  # parallel calls each give their stage a sample
        idle, _samples = 0 if seen else idle + 1, _samples + threads * bool(seen)
        # A long call that holds the GIL delays the sample, and so gets all of its time.
        _charge(seen, now - last)
        last, seen, found = now, [], Counter()


def _look() -> list[tuple[Profile, int, list[Frame]]]:
    threads = {thread: profile for thread, profile in working.copy().items() if profile in _sampled}
    found = stacks(threads) if threads else {}
    return [(threads[thread], thread, frames) for thread, frames in found.items()]


def _charge(seen: list[tuple[Profile, int, list[Frame]]], seconds: float) -> None:
    states = [
        not frames or not attribution.is_in_call(frames[0]) or _is_running(thread)
        for _, thread, frames in seen
    ]
    for (profile, _, frames), runs in zip(seen, states, strict=True):
        with suppress(Exception):  # measuring must not fail, whatever code is on the stack
            if line := attribution.charged_line(frames):
                profile.add([LineTime(*line, seconds, seconds * (runs is True), seconds * (runs is False))])


def _is_running(thread: int) -> bool | None:
    """None where the system does not tell. Reading lets go of the GIL, so one that only lacked it runs."""
    native = next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
    if thread == threading.main_thread().ident:
        native = os.getpid()  # in a forked child, `threading` still has the parent's
    try:
        file = os.open(f"/proc/self/task/{native}/stat", os.O_RDONLY)  # `open` would let go twice more
        try:
            return os.read(file, 128).rpartition(b") ")[2][:1] == b"R"
        finally:
            os.close(file)
    except OSError:
        return None


def _after_fork() -> None:
    global _lock, _wake
    _lock, _wake = threading.RLock(), None
    _sampled.clear()
    working.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
