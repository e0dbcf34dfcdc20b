"""Measuring how long a loop waits for any other loader."""

import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from raydata_stats.actors.start import default_rank
from raydata_stats.running.account import Account
from raydata_stats.running.monitor import Monitor
from raydata_stats.stats.ledger import Ledger, Scope
from raydata_stats.stats.telemetry import RunStats


class Watched:
    """Stands in for a loader. Each pass over it is a run without stages."""

    def __init__(self, iterable: Iterable[Any], aggregator: Any, tag: str) -> None:
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"watch takes something to iterate over, not a {type(iterable).__name__}")
        self._iterable = iterable
        self._aggregator = aggregator
        self._tag = tag
        self._latest: _Pass | None = None
        self._own: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._own is not None:
            return self._own
        self._latest = timed = _Pass(Scope(self._aggregator._address, self._tag, ""))
        try:
            elements = timed.elements(iter(self._iterable), self._aggregator)
        except BaseException:
            timed.monitor.stop()
            raise
        weakref.finalize(elements, timed.monitor.stop).atexit = False  # even if it never starts
        return elements

    def __next__(self) -> Any:
        """For a loader that is itself an iterator."""
        if not isinstance(self._iterable, Iterator):
            raise TypeError(f"a {type(self._iterable).__name__} is not an iterator; call iter() first")
        self._own = self._own or iter(self)
        return next(self._own)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def paused(self) -> AbstractContextManager[None]:
        """Leaves the time inside a `with` block out of the timings."""
        return self._latest.account.clock.paused() if self._latest else nullcontext()


class _Pass:
    def __init__(self, scope: Scope) -> None:
        self._taken = self._settled = 0
        self._lock = threading.Lock()
        self.account = Account(RunStats(os.urandom(8).hex()), self._settle, lambda _: [])
        self.account.attach(scope, default_rank())
        self.monitor = Monitor(self.account.tick, self._finish)
        self.monitor.start()

    def elements(self, source: Iterator[Any], aggregator: object) -> Iterator[Any]:
        """Holds `aggregator`, which may be private, for as long as it runs."""
        stamp = self.account.clock.stamps.append
        try:
            stamp(time.perf_counter())
            for element in source:
                stamp(time.perf_counter())
                if not self._taken:
                    self.account.clock.warmed()
                self._taken += 1
                yield element
                stamp(time.perf_counter())
        finally:
            self.monitor.stop()

    def _settle(self) -> None:
        with self._lock:
            taken = self._taken
            self.account.add(Ledger.blank(0), taken - self._settled)
            self._settled = taken

    def _finish(self) -> None:
        self.account.clock.stop()
        self.account.finish()
