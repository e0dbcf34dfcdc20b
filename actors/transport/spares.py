"""Things that are costly to make, kept for a moment in case the next epoch wants them.

The things are slabs of shared memory and their mappings. Without spares, an epoch of the `arrays` benchmark
on actors takes 53% more CPU time, which goes to faulting in new pages.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from raydata_stats.engine.calls.daemon_threads import run_in_thread

SPARE_SECONDS = 2.0

_Thing = TypeVar("_Thing")


class Spares(Generic[_Thing]):
    def __init__(self, most: int) -> None:
        self._most = most
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._things: list[tuple[float, _Thing]] = []  # with the time at which each expires, the oldest first
        self._sweeping = False
        self._lock = threading.Lock()

    def add(self, things: Iterable[_Thing]) -> None:
        with self._lock:
            self._things += [(time.monotonic() + SPARE_SECONDS, thing) for thing in things]
            del self._things[: -self._most]
            if self._things and not self._sweeping:
                self._sweeping = True
                run_in_thread(self._sweep)

    def take(self, fits: Callable[[_Thing], bool]) -> _Thing | None:
        with self._lock:
            for index in reversed(range(len(self._things))):
                if fits(self._things[index][1]):
                    return self._things.pop(index)[1]
        return None

    def _sweep(self) -> None:
        while True:
            with self._lock:
                self._things = [entry for entry in self._things if entry[0] > time.monotonic()]
                if not self._things:
                    self._sweeping = False
                    return
                due = self._things[0][0]
            time.sleep(max(due - time.monotonic(), 0))
