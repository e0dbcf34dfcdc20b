"""Measuring how long a loop waits for any other loader."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from raydata_stats.actors.start import default_rank
from raydata_stats.driver.collector import StatsCollector
from raydata_stats.driver.monitor import Monitor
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
        self._latest: Callable[[], _TimedIterator | None] = lambda: None
        self._for_next: _TimedIterator | None = None

    def __iter__(self) -> Iterator[Any]:
        timed = self._for_next or _TimedIterator(self._iterable, self._aggregator, self._tag)
        self._latest = weakref.ref(timed)
        return timed

    def __next__(self) -> Any:
        """For a loader that is itself an iterator."""
        if not isinstance(self._iterable, Iterator):
            raise TypeError(f"a {type(self._iterable).__name__} is not an iterator; call iter() first")
        self._for_next = self._for_next or cast(_TimedIterator, iter(self))
        return next(self._for_next)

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
        return timed.paused() if (timed := self._latest()) else nullcontext()


class _TimedIterator:
    """Stands in for the loader's iterator."""

    def __init__(self, iterable: Iterable[Any], aggregator: Any, tag: str) -> None:
        self._aggregator = aggregator  # a private one lasts as long as its handles
        self._stats = stats = _LoopStats(Scope(aggregator._address, tag, ""))
        self._stop = weakref.finalize(self, stats.monitor.stop)
        self._stop.atexit = False
        self._iterator = iter(iterable)
        self.paused = stats.collector.clock.paused

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        stats, stamp = self._stats, self._stats.collector.clock.stamps.append
        stamp(time.perf_counter())
        try:
            element = next(self._iterator)
        except StopIteration:
            self._stop()
            raise
        finally:
            stamp(time.perf_counter())
        if not stats.taken:
            stats.collector.clock.warmed()
        stats.taken += 1
        return element

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator, name)


class _LoopStats:
    """Apart from the iterator, so that the monitor's thread does not keep an abandoned iterator alive."""

    def __init__(self, scope: Scope) -> None:
        self.taken = self._collected = 0
        self._lock = threading.Lock()
        self.collector = StatsCollector(RunStats(os.urandom(8).hex()), self._collect_count, lambda _: [])
        self.collector.attach(scope, default_rank())
        self.monitor = Monitor(self.collector.tick, self._finish)
        self.monitor.start()

    def _collect_count(self) -> None:
        with self._lock:
            taken = self.taken
            self.collector.add(Ledger.blank(0), taken - self._collected)
            self._collected = taken

    def _finish(self) -> None:
        self.collector.clock.stop()
        self.collector.finish()
