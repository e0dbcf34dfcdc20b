"""Under `raydata-stats run`: a tag for each loader of the script, and the sum of all its passes."""

import functools
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from raydata_stats.actors import in_process
from raydata_stats.actors.ranks import default_rank, own_shard
from raydata_stats.diagnosis.runs import followed_by, plan_of
from raydata_stats.driver.collector import StatsCollector
from raydata_stats.engine.attribution import users_line
from raydata_stats.integrations.timed_iterator import Watch
from raydata_stats.stats.ledger import Scope
from raydata_stats.stats.telemetry import RunStats

FOLDER_VARIABLE = "RAYDATA_STATS_RUN"
"""Where each process of the script saves its statistics."""
_MOST_TAGS = 100

_watches: list["_ScriptWatch"] = []
_lock = threading.RLock()


def _after_fork() -> None:
    global _watches, _lock
    _watches, _lock = [], threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_measured() -> bool:
    return FOLDER_VARIABLE in os.environ


def watch_of(loader: Any, name: str) -> Watch:
    """A new DataLoader is known by its dataset and its use, since a trainer may build one for each epoch."""
    with _lock:
        watch = next((each for each in _watches if each.loader() is loader), None)
        watch = watch or _found(loader.dataset, name, (users_line(), type(loader.sampler).__name__))
        watch.loader = _reference(loader)
        return watch


def measure(dataset: Any, name: str, collector: StatsCollector) -> None:
    """For a pass over one of this package's datasets."""
    _found(dataset, name, dataset._node.location).connect(collector)


def _found(dataset: Any, name: str, use: Hashable) -> "_ScriptWatch":
    """A dataset that is new takes over the tag of one that was used alike and is gone."""
    with _lock:
        alike = [watch for watch in _watches if watch.name == name]
        same_use = [watch for watch in alike if watch.use == use]
        watch = next((each for each in same_use if each.dataset() is dataset), None)
        watch = watch or next((each for each in same_use if each.dataset() is None), None)
        if watch is None and len(alike) >= _MOST_TAGS:
            watch = alike[-1]
        elif watch is None:
            _watches.append(watch := _ScriptWatch(name, f"{name}_{len(alike) + 1}" if alike else name, use))
        watch.dataset = _reference(dataset)
        return watch


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:  # such as a list
        return lambda: None


@functools.cache
def _aggregator() -> in_process.Client:
    return in_process.find_or_create(None, os.environ[FOLDER_VARIABLE])


def _rank() -> int | None:
    """Processes that no launcher has numbered are told apart by the order in which they were started."""
    if (rank := default_rank()) is not None:
        return rank
    count, index = own_shard() or (1, 0)
    number = multiprocessing.current_process().name.rpartition("-")[2]
    return index if count > 1 else int(number) - 1 if number.isdecimal() else None


class _ScriptWatch(Watch):
    def __init__(self, name: str, tag: str, use: Hashable) -> None:
        super().__init__(None, tag)
        self.name, self.use = name, use
        self.dataset: Callable[[], Any] = lambda: None
        self.loader: Callable[[], Any] = lambda: None
        self._ended: RunStats | None = None
        self._running: dict[str, RunStats] = {}

    def connect(self, collector: StatsCollector) -> None:
        collector.observe(Scope(_aggregator().address, self._tag, ""), _rank(), self._with_earlier_passes)

    def _with_earlier_passes(self, run: RunStats) -> RunStats:
        with _lock:
            self._running[run.run] = run
            if self._ended and self._ended.stages and run.stages and plan_of(self._ended) != plan_of(run):
                self._ended = None
            passes = [
                each for each in (self._ended, *self._running.values()) if each and each.consumer.delivered
            ]
            if run.finished and self._running.pop(run.run).consumer.delivered:
                self._ended = followed_by(self._ended, run) if self._ended else run
            return replace(functools.reduce(followed_by, passes), finished=run.finished) if passes else run
