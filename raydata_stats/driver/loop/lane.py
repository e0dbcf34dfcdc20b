"""Where the waits of one pass begin and end, on one thread."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from raydata_stats.driver.loop.feeder import Feeder
from raydata_stats.driver.loop.hand_overs import UNKNOWN, HandOver
from raydata_stats.driver.loop.loader import Loader

BATCH, FIRST_BATCH, BEGIN, END, FAILED, OPEN = range(6)
"""How a wait ended. `BEGIN` is `iter()`, `END` is also dropping the iterator, and `OPEN` has not ended."""


class Waits(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    kinds: np.ndarray
    opening: np.ndarray
    """Whether each wait came no later than the first batch of its pass."""


class PassState:
    """What the lanes of one pass share. Threads may share an iterator, and each has its own lane."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.batches = 0
        self.closed_at: float | None = None


def _ignore(_: float) -> None:
    """Stands for stamping, once nothing reads the stamps."""


class Lane:
    """The loop calls `enter` and `leave` with the time, around each `next()`. The rest is done later."""

    def __init__(self, state: PassState, pause: list[float] | None) -> None:
        self.state = state
        self.pause = pause
        """The start and stop of the pause in which the lane began. That pause does not apply to the lane."""
        self.stamps: list[float] = []
        """The times of entering and leaving `next()`. Their number is odd while the thread waits."""
        self.enter: Callable[[float], None] = self.stamps.append
        self.leave: Callable[[float], None] = self.stamps.append
        self.hand_over: HandOver | None = None
        """How the thread seems to pass its batches on, if it may."""
        self._thread = threading.get_ident()
        self.is_in_iter = self.is_done = self._has_batch = self._is_stopped = False
        self.stepped_before: float | None = None
        """The timeline's sum of steps when the first batch came."""
        self.first_batch_at = 0.0
        self._endings: deque[tuple[float, int]] = deque()
        self._connected: object = None, None, None

    def connect(self) -> None:
        """Lets the loader's CUDA events, feeder and count see each wait too. Most loaders have none."""
        loader, stamp = self.state.loader, self.stamps.append
        if loader.is_broken or self._is_stopped:
            return self.stop()
        if self.hand_over and loader.identity:  # else nobody reads the loader's times
            loader.feeder = loader.feeder or Feeder()
        feeder = loader.feeder if self.hand_over else None
        cuda = loader.cuda if self.hand_over in (None, UNKNOWN) else None
        if self._connected == (cuda, feeder, count := loader.count):
            return
        if feeder and self.hand_over:
            state = self.state
            feeder.follow(self._thread, self.hand_over, self.stamps, lambda: state.closed_at is None)
        is_warm = bool(loader.last_batch_at)

        def enter(now: float) -> None:
            if count and loader.before_wait:
                loader.before_wait(loader, count.value)
            stamp(now)
            if cuda and is_warm:
                cuda.enter(now)

        def leave(now: float) -> None:
            nonlocal is_warm
            is_warm = True
            if cuda:
                cuda.leave(now)
            stamp(now)
            if feeder:
                feeder.batches += 1
            if count:
                count.add_one()

        self.enter, self.leave, self._connected = enter, leave, (cuda, feeder, count)

    def stop(self) -> None:
        self._is_stopped = True
        self.enter = self.leave = _ignore

    def ensure_entered(self, now: float | None = None) -> None:
        """An interrupt may have cost the loop a stamp."""
        if len(self.stamps) % 2 == 0 and not self._is_stopped:
            self.stamps.append(now or time.perf_counter())

    def leave_without_batch(self, kind: int) -> None:
        if len(self.stamps) % 2 and not self._is_stopped:
            self._endings.append((now := time.perf_counter(), kind))
            self.stamps.append(now)

    def take(self, now: float) -> Waits:
        """The waits up to `now`. A wait that is still open is given again by the next call."""
        state = self.state
        closed_at, stamps = state.closed_at, np.fromiter(self.stamps, np.float64, len(self.stamps))
        count = int(stamps.searchsorted(now, side="right"))
        whole = count - count % 2
        del self.stamps[:whole]
        starts, stops, kinds = stamps[:count:2], stamps[1:whole:2], np.full(whole // 2, BATCH, np.int8)
        while self._endings and whole and self._endings[0][0] <= stops[-1]:
            stop, kind = self._endings.popleft()
            if stops[place := stops.searchsorted(stop)] == stop:
                kinds[place] = kind
        batches = np.flatnonzero(kinds == BATCH)
        self._has_batch |= bool(len(batches))
        self.is_done = closed_at is not None and closed_at <= now
        if count % 2:
            stop = max(closed_at or now, starts[-1]) if self.is_done else now
            stops, kinds = np.append(stops, stop), np.append(kinds, END if self.is_done else OPEN)
        elif self.is_done and self._has_batch:
            stop = max(closed_at or now, stops[-1] if whole else 0.0)
            starts, stops, kinds = np.append(starts, stop), np.append(stops, stop), np.append(kinds, END)
        opening = np.full(len(kinds), not state.batches)
        if not state.batches and len(batches):
            kinds[batches[0]], opening[batches[0] + 1 :] = FIRST_BATCH, False
        state.batches += len(batches)
        return Waits(starts, stops, kinds, opening)
