"""Timing the consumer: how long it waits for elements, and how long it takes with them."""

import copy
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from raydata_stats.stats.telemetry import ConsumerStats


class LoopClock:
    """The loop appends the time to `stamps` as it enters and leaves `next()`. The rest is done later."""

    def __init__(self) -> None:
        self.stamps: list[float] = []
        self.delivered = 0
        self._stats = ConsumerStats()
        self._began = self._last = time.perf_counter()
        self._folded = 0  # stamps so far; odd while inside `next()`
        self._cpu_mark: float | None = None
        self._pauses = 0
        self._stopped = False
        self._lock = threading.RLock()  # a signal handler may read the statistics
        self._open = 0.0  # the part of the present wait or step that lies before `_last`

    def warmed(self) -> None:
        """Called after the first element."""
        self._cpu_mark = time.process_time()

    def note(self, inside: bool) -> None:
        """Stamps the time unless the stamps already say so. An interrupt may have cost the loop one."""
        with self._lock:
            if not self._stopped and (self._folded + len(self.stamps)) % 2 != inside:
                self.stamps.append(time.perf_counter())

    def after_fork(self) -> None:
        self._lock, self._stopped = threading.RLock(), True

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
            self._advance()
            self._stopped = True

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
            return copy.deepcopy(self._stats)

    def _advance(self) -> None:
        """Accounts for all time up to now."""
        if self._stopped:
            return
        stats, count = self._stats, len(self.stamps)
        times = np.array([self._last, *self.stamps[:count], time.perf_counter()])
        del self.stamps[:count]
        times = np.maximum.accumulate(times)  # a stamp may be taken before, and appended after, the last call
        spans, first = np.diff(times), self._folded
        self._last, self._folded = float(times[-1]), first + count
        stats.wall += float(spans.sum())
        if self._cpu_mark is not None:
            spent, self._cpu_mark = time.process_time() - self._cpu_mark, time.process_time()
            stats.cpu += 0.0 if self._pauses else spent
        if self._pauses:
            stats.paused += float(spans.sum())
            return
        number = np.arange(first, first + count + 1)
        waits, steps = (number % 2 == 1) & (number > 1), (number % 2 == 0) & (number > 0)
        stats.startup += float(spans[number == 0].sum())
        stats.warmup += float(spans[number == 1].sum())
        stats.waiting += float(spans[waits].sum())
        stats.stepping += float(spans[steps].sum())
        spans[0] += self._open
        self._open = float(spans[-1])
        stats.waits.add(spans[:-1][waits[:-1]])
        stats.steps.add(spans[:-1][steps[:-1]])
