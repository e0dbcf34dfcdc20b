"""Reporting the loaders of this process to an aggregator, by tag and rank."""

import os
import time
import weakref
from collections.abc import Callable

from raydata_stats import exit_hooks
from raydata_stats.driver import reporting
from raydata_stats.driver.loop import timeline
from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.identity import Identity
from raydata_stats.driver.loop.loader import Loader, process
from raydata_stats.driver.monitor import Monitor
from raydata_stats.service.client import AggregatorClient, client_at
from raydata_stats.stats.totals import Totals

REPORT_SECONDS = 1.0
_YOUNG_SECONDS = 3.0  # after start-up, for which a loader's charts get a point at every tick
_SAVED_AT_ONCE_SECONDS = 60.0
_MOST_TAGS, _MOST_REPLACED = 256, 16

_tags: "weakref.WeakKeyDictionary[AggregatorClient, dict[tuple[str, int | None], Tag]]"
_tags = weakref.WeakKeyDictionary()


class Tag:
    """The loaders under one tag and rank of an aggregator. They are reported while any pass goes on."""

    def __init__(self, address: str, name: str, rank: int | None) -> None:
        self.address, self.name, self.rank = address, name, rank
        self.loaders: list[Loader] = []
        self.is_automatic = False
        """Whether `raydata-stats run` gave the tag. Such a script may be killed at any moment."""
        self.counted: weakref.WeakKeyDictionary[Loader, int] = weakref.WeakKeyDictionary()
        """For a watched loader, the batches reported so far. A pipeline counts batches with its totals."""
        self._sender: _Sender | None = None

    @classmethod
    def at(cls, address: str, name: str, rank: int | None) -> "Tag":
        with process.lock:
            tags = _tags.setdefault(client_at(address), {})
            tags[name, rank] = tag = tags.pop((name, rank), None) or cls(address, name, rank)
            if len(tags) > _MOST_TAGS and not (oldest := next(iter(tags.values()))).is_in_use:
                del tags[oldest.name, oldest.rank]
            return tag

    @property
    def is_in_use(self) -> bool:
        return any(loader.open_passes and not loader.is_broken for loader in self.loaders)

    def find(self, identity: Identity) -> Loader | None:
        """The loader of which a new pass is a later epoch."""
        for loader in self.loaders[::-1]:
            if (known := loader.identity) and (
                known.is_same(identity) or (known.is_built_alike(identity) and not loader.open_passes)
            ):
                loader.identity = identity
                return loader
        return None

    def current(self) -> list[Loader]:
        """The loaders, less any that a rerun has replaced: those gave no batch since the newest was built."""
        newest = max((loader.known_at for loader in self.loaders), default=0.0)
        return [
            loader
            for loader in self.loaders
            if max(loader.known_at, loader.last_batch_at) >= newest
            or (loader.open_passes and loader.pass_began >= newest)
        ]

    def pass_began(self, loader: Loader) -> None:
        with process.lock:
            if loader not in self.loaders:
                self.loaders.append(loader)
                current = self.current()
                for replaced in [each for each in self.loaders if each not in current][:-_MOST_REPLACED]:
                    self.loaders.remove(replaced)
            if self._sender is None:
                self._sender = _Sender(self)
                self._sender.start()

    def pass_ended(self) -> None:
        """If no other pass is going on, sends the last report and waits a little for its receipt."""
        if not self.is_in_use and not timeline.is_accounting_here():
            self.rest()

    def rest(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.stop()
            if self.is_in_use:  # another thread has begun a pass meanwhile
                self.pass_began(self.loaders[-1])

    def report_last(self) -> None:
        """Sends the last report as the script exits, when no thread can be started."""
        sender, self._sender = self._sender, None
        (sender.stop if sender else _Sender(self).finish)()


class _Sender:
    """Reports a tag from the start of a pass until no pass has been going on for a moment."""

    def __init__(self, tag: Tag) -> None:
        self._tag, self._client = tag, client_at(tag.address)
        self._reporter = reporting.Reporter(self._client, tag.name, tag.rank)
        self._monitor = Monitor(lambda: self._guarded(self._tick), self.finish)
        self._reported_at = time.monotonic()
        self._read_at = 0.0
        self._is_last = False

    def start(self) -> None:
        reporting.register(self)
        timeline.sample_loops(self, True)
        if self._tag.is_automatic and not any(loader.times.delivered for loader in self._tag.loaders):
            self._guarded(self._tick)  # a script that is killed at once must have saved its loader
        self._monitor.start()

    def stop(self) -> None:
        self._monitor.stop()

    def finish(self) -> None:
        self._is_last = True
        self._guarded(lambda: timeline.sample_loops(self, False))
        self.collect(True)
        self._guarded(self._reporter.finish)
        self._guarded(lambda: reporting.unregister(self))

    def collect(self, telemetry: bool) -> list[reporting.Reporter]:
        self._guarded(lambda: self._collect(telemetry))
        return [self._reporter]

    def _collect(self, telemetry: bool) -> None:
        tag, began = self._tag, time.perf_counter()
        with process.lock:
            timeline.account()
            for loader, counted in list(tag.counted.items()):
                tag.counted[loader] = loader.times.delivered
                self._reporter.add(Totals(), tag.counted[loader] - counted)
        runs = [loader.report() for loader in tag.current()] if telemetry else []
        for run in runs:
            run.automatic_tag, run.finished = tag.is_automatic, run.finished or self._is_last
        with process.lock:
            if telemetry and began > self._read_at:  # else another thread has overtaken this thread
                self._read_at = began
                self._reporter.set_telemetry(runs)

    def _tick(self) -> None:
        tag, now = self._tag, time.monotonic()
        latest = max((loader.pass_began for loader in tag.loaders), default=0.0)
        steady_since = (each.began + each.times.startup + each.times.warmup for each in tag.loaders)
        age = time.perf_counter() - max(steady_since, default=0.0)
        buffers = [
            (loader, [stage for each in loader.sources for stage in each.tick()]) for loader in tag.loaders
        ]
        if not tag.is_in_use and time.perf_counter() - latest > REPORT_SECONDS:
            tag.rest()
        elif now - self._reported_at >= REPORT_SECONDS or (tag.is_automatic and age < _YOUNG_SECONDS):
            self._reported_at = now
            self._collect(True)
            self._reporter.send()
            if tag.is_automatic and age < _SAVED_AT_ONCE_SECONDS:
                self._client.submit("flush", None)
        elif age < _YOUNG_SECONDS:
            timeline.account()
            for loader, stages in buffers:
                loader.add_point(stages)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            give_up(error, self._tag.loaders)


def forget(client: AggregatorClient, name: str | None) -> None:
    """After a reset, the next pass of each loader counts as its first."""
    with process.lock:
        for tag in _tags.get(client, {}).values():
            if name in (None, tag.name):
                tag.loaders = [loader for loader in tag.loaders if loader.open_passes]


@exit_hooks.register
def _report_whole_script() -> None:
    """The time after the last batch is part of the job, and persistent workers may have more to tell."""
    automatic = [tag for tags in list(_tags.values()) for tag in tags.values() if tag.is_automatic]
    loaders = [loader for tag in automatic for loader in tag.loaders]
    try:
        if loaders:
            timeline.end_script(loaders)
        for tag in automatic:
            tag.report_last()
        for loader in loaders:
            loader.stop_counting()
    except Exception as error:
        give_up(error, loaders)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tags.clear)  # the parent reports its loaders itself
