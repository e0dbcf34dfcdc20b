"""Timing the consumer: how long it waits for elements, and how long it takes with them."""

import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.driver.device import (
    CudaWaits,
    TrackedResults,
    cuda_device,
    cuda_in_use,
    other_device_in_use,
)
from raydata_stats.stats.telemetry import CUDA, TRACKED, UNSEEN, ConsumerStats

_running: "weakref.WeakSet[LoopClock]" = weakref.WeakSet()
_running_lock = threading.RLock()


def _after_fork() -> None:
    global _running, _running_lock
    _running, _running_lock = weakref.WeakSet(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _InStep(NamedTuple):
    """Another loop of this thread, as it was when this one began."""

    clock: "weakref.ref[LoopClock]"
    stamps: int
    stepping: float
    cpu: float


def _ignore(_: float) -> None:
    """Stands for stamping, once a clock has stopped."""


class LoopClock:
    """The loop gives the time to `enter` and `leave` as it does so with `next()`. The rest is done later."""

    def __init__(self) -> None:
        self.stamps: list[float] = []
        self.enter: Callable[[float], None] = self.stamps.append
        self.leave: Callable[[float], None] = self.stamps.append
        self.delivered = 0
        self._stats = ConsumerStats()
        self._began = self._last = time.perf_counter()
        self._folded = 0  # stamps so far; odd while inside `next()`
        self._cpu_mark: float | None = None
        self._pauses = 0
        self._stopped = False
        self._lock = threading.RLock()  # a signal handler may read the statistics
        self._open = 0.0  # the part of the present wait or step that lies before `_last`
        self._cuda: CudaWaits | None = None
        self._tracked = TrackedResults()
        self._unseen_device = False
        self._thread = threading.get_ident()
        with _running_lock:
            others = [clock for clock in _running if clock._thread == self._thread]
            _running.add(self)
        self._around = [each for each in (clock._in_step() for clock in others) if each.stamps % 2 == 0]

    def warmed(self) -> None:
        """Called after the first element."""
        self._cpu_mark = time.process_time()
        self.look_for_devices()

    def look_for_devices(self) -> None:
        with self._lock:
            if self._cpu_mark is None or self._stopped or self._cuda:
                return
            if (cuda := cuda_in_use()) and (device := cuda_device(cuda)) is not None:
                self._cuda = CudaWaits(cuda, device, self.stamps.append)
                self.enter, self.leave = self._cuda.enter, self._cuda.leave

    def track(self, result: Any) -> Any:
        """Notes when a step's result is ready, and returns it at once."""
        self._tracked.add(result)
        return result

    def ended_workers(self) -> None:
        """The present wait was for a DataLoader to end its workers, and so counts with starting them."""
        with self._lock:
            self._advance()
            if self._folded > 1 and self._folded % 2 and not self._stopped:
                spent, self._open = min(self._open, self._stats.waiting), 0.0
                self._stats.waiting, self._stats.startup = (
                    self._stats.waiting - spent,
                    self._stats.startup + spent,
                )

    def note(self, inside: bool) -> None:
        """Stamps the time unless the stamps already say so. An interrupt may have cost the loop one."""
        with self._lock:
            if not self._stopped and (self._folded + len(self.stamps)) % 2 != inside:
                self.stamps.append(time.perf_counter())

    def after_fork(self) -> None:
        self._lock, self._stopped = threading.RLock(), True
        self.enter = self.leave = _ignore

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pause(1)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int) -> None:
        with self._lock:
            self._advance()
            self._pauses += change

    def stop(self) -> None:
        with self._lock:
            if self._stopped:
                return
            self._advance()
            self._stopped, self.enter, self.leave = True, _ignore, _ignore
            self._tracked.stop(self._last, self._stats.waiting)
        with _running_lock:
            _running.discard(self)
        for began in self._around:
            if (outer := began.clock()) is not None:
                outer._leave_out(began)

    def _in_step(self) -> _InStep:
        with self._lock:
            self._advance()
            return _InStep(weakref.ref(self), self._folded, self._stats.stepping, self._stats.cpu)

    def _leave_out(self, since: _InStep) -> None:
        """A pass that began and ended within one of this loop's steps, as validation does, was a pause."""
        with self._lock:
            now, stats = self._in_step(), self._stats
            if now.stamps == since.stamps and (spent := now.stepping - since.stepping) > 0:
                stats.stepping, stats.paused, stats.cpu = since.stepping, stats.paused + spent, since.cpu
                self._open = max(self._open - spent, 0.0)

    @property
    def age(self) -> float:
        return time.perf_counter() - self._began

    def fold(self) -> None:
        with self._lock:
            self._advance()

    def read(self) -> ConsumerStats:
        with self._lock:
            self._advance()
            self._stats.delivered = self.delivered
            stats = replace(
                self._stats, waits=copy.copy(self._stats.waits), steps=copy.copy(self._stats.steps)
            )
            hidden = 0.0
            if self._tracked:
                stats.device, hidden = TRACKED, min(self._tracked.hidden, stats.waiting)
                backlog = self._tracked.backlog(self._last)
                stats.wall, stats.stepping = stats.wall + backlog, stats.stepping + backlog
            elif self._cuda and (share := self._cuda.hidden_share) is not None:
                stats.device, hidden = CUDA, share * stats.waiting
            elif self._unseen_device or cuda_in_use() or other_device_in_use():
                stats.device, self._unseen_device = UNSEEN, True
            stats.waiting, stats.stepping = stats.waiting - hidden, stats.stepping + hidden
            return stats

    def _advance(self) -> None:
        """Accounts for all time up to now."""
        if self._stopped:
            return
        stats, count = self._stats, len(self.stamps)
        times = np.array([self._last, *self.stamps[:count], time.perf_counter()])
        del self.stamps[:count]
        times = np.maximum.accumulate(times)  # a stamp may be taken before, and appended after, the last call
        spans, first, whole = times[1:] - times[:-1], self._folded, times.item(-1) - self._last
        self._last, self._folded = times.item(-1), first + count
        stats.wall += whole
        if self._cpu_mark is not None:
            spent, self._cpu_mark = time.process_time() - self._cpu_mark, time.process_time()
            stats.cpu += 0.0 if self._pauses else spent
        if self._pauses:
            stats.paused += whole
            return
        # The spans are the start, the wait for the first element, and then a step and a wait in turn.
        early = max(2 - first, 0)  # how many of the first two may be among these
        startup, warmup, *_ = [0.0] * min(first, 2) + list(map(float, spans[:early])) + [0.0]
        stats.startup, stats.warmup = stats.startup + startup, stats.warmup + warmup
        odd = (first + early) % 2  # 1 if the rest begin with a wait
        waits, steps = slice(early + 1 - odd, None, 2), slice(early + odd, None, 2)
        if self._tracked:
            waited = np.zeros(len(times))
            waited[1:][waits] = spans[waits]
            self._tracked.advance(times, stats.waiting + waited.cumsum())
        stats.waiting += float(spans[waits].sum())
        stats.stepping += float(spans[steps].sum())
        spans[0] += self._open
        self._open = spans.item(-1)
        stats.waits.add(spans[:-1][waits])
        stats.steps.add(spans[:-1][steps])
