"""Measuring how long a loop waits for any other loader."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from raydata_stats.actors.ranks import default_rank
from raydata_stats.driver.collector import StatsCollector
from raydata_stats.driver.machine import available_memory, usable_cores
from raydata_stats.driver.monitor import Monitor
from raydata_stats.integrations import trainers
from raydata_stats.stats.ledger import Ledger, Scope
from raydata_stats.stats.telemetry import RunStats, StageStats

_thread = threading.local()


class Watch:
    """Where the passes over one loader are reported. Each is a run."""

    def __init__(self, aggregator: Any, tag: str) -> None:
        self._aggregator = aggregator  # a private one lasts as long as its handles
        self._tag = tag
        self._latest: Callable[[], TimedIterator | None] = lambda: None

    def timed(self, loader: Any, start: Callable[[], Iterator[Any]] | None = None) -> Iterator[Any]:
        """`start` makes the loader's own iterator."""
        start = start or (lambda: iter(loader))
        if in_dataloader_worker() or any(each.watch is self for each in starting_passes()):
            return start()
        timed = TimedIterator(Pass(self, loader), start)
        self._latest = weakref.ref(timed)
        return timed

    def connect(self, collector: StatsCollector) -> None:
        collector.attach(Scope(self._aggregator._address, self._tag, ""), default_rank())

    def marking(self, collate_fn: Any) -> "Marked":
        return Marked(collate_fn, self)

    def paused(self) -> AbstractContextManager[None]:
        return timed.paused() if (timed := self._latest()) else nullcontext()

    def track(self, result: Any) -> Any:
        return timed.track(result) if (timed := self._latest()) else result

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._aggregator, self._tag)


class Marked:
    """A `collate_fn` by which a DataLoader is known to have been built from a watched one."""

    def __init__(self, function: Any, watch: Watch) -> None:
        vars(self).update(__wrapped__=function, _watch=watch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__

    def __call__(self, samples: Any) -> Any:
        return self.__wrapped__(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unmarked(other)[0])

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """A worker needs only the function."""
        return next, (iter([self.__wrapped__]),)


def unmarked(collate_fn: Any) -> tuple[Any, list[Watch]]:
    watches = []
    while isinstance(collate_fn, Marked):
        watches.append(collate_fn._watch)
        collate_fn = collate_fn.__wrapped__
    return collate_fn, watches


def in_dataloader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def starting_passes() -> list["Pass"]:
    """Those that this thread is getting the first element of."""
    passes: list[Pass] = vars(_thread).setdefault("passes", [])
    return passes


class Pass:
    """Apart from the iterator, so that the monitor's thread does not keep an abandoned iterator alive."""

    def __init__(self, watch: Watch, loader: Any) -> None:
        self.watch = watch
        self.taken = self._collected = 0
        self.stages: Callable[[], list[StageStats]] | None = None
        """A DataLoader's, once it is known."""
        self.receive: Callable[[], None] = lambda: None
        """Takes in its workers' messages, for which their socket has only so much room."""
        data, cores = sys.modules.get("torch.utils.data"), usable_cores()
        self.is_dataloader = data is not None and isinstance(loader, data.DataLoader)
        self.description = RunStats(
            os.urandom(8).hex(), cores=cores, machine_cores=cores, memory=available_memory()
        )
        with suppress(Exception):
            if self.is_dataloader and loader._dataset_kind == 0 and _has_stock_sampler(loader):
                self.description.length = len(loader)
        self._lock = threading.Lock()
        self.collector = StatsCollector(
            self.description, self._collect_count, lambda _: self.stages() if self.stages else []
        )
        watch.connect(self.collector)
        self.monitor = Monitor(self._tick, self._finish)
        self.monitor.start()

    @contextmanager
    def starting(self) -> Iterator[None]:
        starting_passes().append(self)
        try:
            yield
        finally:
            starting_passes().remove(self)

    def _collect_count(self) -> None:
        with self._lock:
            taken = self.taken
            self.collector.add(Ledger.blank(0), taken - self._collected)
            self._collected = taken

    def _tick(self) -> None:
        self.receive()
        self.collector.tick()

    def _finish(self) -> None:
        self.collector.clock.stop()
        self.collector.finish()
        self.stages, self.receive = None, lambda: None


def _has_stock_sampler(loader: Any) -> bool:
    """The `len()` of any other may take long, or draw random numbers."""
    parts = [
        part for name in ("batch_sampler", "sampler") if (part := getattr(loader, name, None)) is not None
    ]
    return all(
        type(part).__module__.startswith(("torch.", "accelerate.", "torchdata.")) and _has_stock_sampler(part)
        for part in parts
    )


class TimedIterator:
    """Stands in for the loader's iterator."""

    def __init__(self, measured: Pass, start: Callable[[], Iterator[Any]]) -> None:
        self._pass, self._clock = measured, measured.collector.clock
        self._stop = weakref.finalize(self, measured.monitor.stop)
        self._stop.atexit = False
        self._fetcher = trainers.callers().fetcher
        self.paused, self.track = self._clock.paused, self._clock.track
        with measured.starting():
            self._iterator = start()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        measured, clock = self._pass, self._clock
        clock.enter(time.perf_counter())
        try:
            if measured.taken:
                element = next(self._iterator)
            else:
                with measured.starting():  # a generator, such as Accelerate's, only now starts its DataLoader
                    element = next(self._iterator)
                clock.warmed()
        except StopIteration:
            if measured.description.length < 0 and self._stop.alive:
                measured.description.length = measured.taken
            if measured.stages:
                clock.ended_workers()
            self._stop()
            raise
        finally:
            clock.leave(time.perf_counter())
        measured.taken += 1
        if self._fetcher is not None and trainers.is_fetching_its_last(self._fetcher):
            self._stop()  # Lightning never asks for the end
        return element

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name == "_iterator":
            raise AttributeError(name)
        return getattr(self._iterator, name)
