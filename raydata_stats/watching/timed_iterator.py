"""Marking where a loop's waits for any other loader begin and end.

The script's calls and the measuring alternate here. Each stretch of measuring has a plain `try` of its own,
so that a failure in it, even of the call itself, never reaches the script.
"""

import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from raydata_stats.driver.loop import timeline
from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.identity import Identity, locations
from raydata_stats.driver.loop.lane import FAILED
from raydata_stats.driver.loop.loader import Loader
from raydata_stats.driver.machine import available_memory, usable_cores
from raydata_stats.driver.tags import Tag
from raydata_stats.dynamo import never_compiled
from raydata_stats.engine.sampling import users_code
from raydata_stats.engine.sampling.attribution import users_stack
from raydata_stats.ranks import default_rank
from raydata_stats.stats.telemetry import RunStats
from raydata_stats.watching import whole_script
from raydata_stats.watching.dataloader_probe import Probe, innermost_dataset, settings_of

_LONG_WAIT = 0.5  # seconds, after which an error may be a timeout


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inside: list[WatchedPass] = []
        """The passes in whose `iter()` or `next()` this thread is, the innermost last."""


thread = _Thread()


class Watch:
    """What `stats.watch` was told of one loader, or with no aggregator, what `raydata-stats run` measures."""

    def __init__(self, aggregator: Any = None, tag: str = "", may_wrap_dataloader: bool = False) -> None:
        """Without an aggregator, `tag` is the name of the loaders in place of their dataset's class."""
        self._may_wrap_dataloader = may_wrap_dataloader
        self._aggregator = aggregator  # a private one lasts as long as its handles
        self._tag = tag
        self._site, self._built_at = users_stack(), time.perf_counter()
        self._latest: Loader | None = None
        self.is_broken = False

    def timed(self, iterable: Any, start: Callable[[], Iterator[Any]] | None = None) -> Iterator[Any]:
        """`start` makes the loader's own iterator."""
        inside, measured = thread.inside, None
        try:
            measured = self._begin(iterable)
        except Exception as error:
            give_up(error, [self, self._latest])
        if measured is None:
            return start() if start else iter(iterable)
        try:
            inside.append(measured)
            iterator = start() if start else iter(iterable)
        except BaseException:
            measured.marks.close()
            measured.marks.loader.open_passes.discard(measured.marks)
            raise
        finally:
            inside.pop()
        try:
            measured.marks.begun()
            return TimedIterator(iterator, measured)
        except Exception as error:
            give_up(error, [self, measured.marks.loader])
            return iterator

    def _begin(self, iterable: Any) -> "WatchedPass | None":
        entered = time.perf_counter()
        if in_dataloader_worker() or (found := self.loader_of(iterable)) is None:
            return None
        if any(each.marks.loader is found[0] for each in thread.inside):
            return None
        measured = WatchedPass(self, *found, self._may_wrap_dataloader or is_dataloader(iterable), entered)
        measured.is_pipeline = is_pipeline(iterable)
        return measured

    def loader_of(self, iterable: Any) -> tuple[Loader, list[Tag]] | None:
        """What is known of `iterable`, and where that is reported. None once measuring has failed."""
        if self.is_broken or (self._latest and self._latest.is_broken):
            return None
        data = innermost_dataset(iterable) if is_dataloader(iterable) else iterable
        users_code.adopt(type(data).__module__)
        settings, tags = settings_of(iterable), []
        name = type(data).__name__ if is_dataloader(iterable) or not self._tag else self._tag
        if self._aggregator is None:
            identity = Identity.of(
                iterable, _part_read(iterable, data), whole_script.site_of(iterable), settings
            )
            loader = whole_script.find(name, identity)
        else:
            identity = Identity.of(self, data, self._site, settings)
            tags.append(Tag.at(self._aggregator._address, self._tag, default_rank()))
            loader = tags[0].find(identity)
        if loader is None:
            cores = usable_cores()
            loader = Loader(RunStats("", cores=cores, machine_cores=cores, memory=available_memory()))
            loader.identity, loader.description.settings = identity, settings
            if self._aggregator is not None:
                loader.known_at = loader.known_at if self._latest else self._built_at
                tags[0].loaders.append(loader)
        self._latest = loader
        reports_itself = self._aggregator is not None and is_pipeline(data)
        if whole_script.is_measured() and not reports_itself:  # a pipeline reports to `run` itself
            tags.append(whole_script.tag_of(name, loader))
        return loader, tags

    def paused(self) -> AbstractContextManager[None]:
        return timeline.paused(self._latest) if self._latest else nullcontext()

    def track(self, result: Any) -> Any:
        return self._latest.track(result) if self._latest else result

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._aggregator, self._tag)


def is_pipeline(data: Any) -> bool:
    return type(data).__module__.startswith("raydata_stats.")


def _part_read(iterable: Any, data: Any) -> Any:
    """The splits of one dataset, such as `random_split` gives, are different data."""
    dataset = getattr(iterable, "__dict__", {}).get("dataset")
    return dataset if type(dataset).__name__ == "Subset" else data


def in_dataloader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_dataloader(iterable: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and issubclass(type(iterable), data.DataLoader)


class WatchedPass:
    def __init__(
        self, watch: Watch, loader: Loader, tags: list[Tag], wants_dataloader: bool, entered: float
    ) -> None:
        self.watch, self._tags = watch, tags
        self.taken = 0
        self.is_pipeline = False
        """Whether the loader is one of this package's datasets, whose stages are yet to start."""
        self.wants_dataloader = wants_dataloader
        """Whether a DataLoader that starts inside this pass is the loader's own, as with Accelerate's."""
        for _, function, _ in (site := users_stack()[:1]):
            loader.description.iterated_at = [function, *locations(site)]
        self.marks = timeline.Pass(loader)
        self.marks.begin(entered)
        for probe in self._probes():
            probe.meter.start()
        for tag in tags:
            tag.counted.setdefault(loader, 0)
            tag.pass_began(loader)

    def _probes(self) -> list[Probe]:
        return [each for each in self.marks.loader.sources if isinstance(each, Probe)]

    def failed(self, entered: float) -> None:
        self.marks.lane().leave_without_batch(FAILED)
        if time.perf_counter() - entered > _LONG_WAIT:
            for probe in self._probes():
                probe.ask_workers()  # where they are stuck

    def close(self) -> None:
        loader = self.marks.loader
        self.marks.close()
        loader.open_passes.discard(self.marks)
        for probe in () if loader.open_passes else self._probes():
            probe.meter.stop()
        for tag in self._tags:
            if not tag.is_automatic and self.taken > 1:  # a loop that makes a pass in each step must not wait
                tag.pass_ended()


class TimedIterator:
    """Stands in for the loader's iterator: in `isinstance`, for its attributes, and when it is pickled."""

    __slots__ = ("__weakref__", "_rs_iterator", "_rs_pass", "_rs_watch")
    _rs_iterator: Any
    _rs_pass: WatchedPass | None
    _rs_watch: Watch

    def __init__(self, iterator: Iterator[Any], measured: WatchedPass) -> None:
        for name, value in ("_rs_iterator", iterator), ("_rs_watch", measured.watch), ("_rs_pass", measured):
            object.__setattr__(self, name, value)

    @never_compiled
    def __iter__(self) -> Iterator[Any]:
        again = iter(self._rs_iterator)  # which may rewind it
        return self if again is self._rs_iterator else again

    @never_compiled
    def __next__(self) -> Any:
        measured, inside, lane = self._rs_pass, thread.inside, None
        if measured is not None:
            marks = measured.marks
            try:
                # A subclass may keep one iterator over all epochs, and draw on that inside its own.
                if not inside or marks.loader not in [each.marks.loader for each in inside]:
                    (lane := marks.lane()).enter(entered := time.perf_counter())
            except Exception as error:
                lane = None
                give_up(error, [measured.watch, marks.loader])
        if measured is None or lane is None:
            return next(self._rs_iterator)
        try:
            inside.append(measured)
            element = next(self._rs_iterator)
        except BaseException as raised:
            try:
                if isinstance(raised, StopIteration):
                    object.__setattr__(self, "_rs_pass", None)
                    marks.loader.description.length = measured.taken
                    measured.close()
                else:
                    measured.failed(entered)
            except Exception as error:
                give_up(error, [measured.watch, marks.loader])
            raise
        finally:
            inside.pop()
        measured.taken, measured.wants_dataloader = measured.taken + 1, False
        try:
            lane.leave(time.perf_counter())
        except Exception as error:
            give_up(error, [measured.watch, marks.loader])
        return element

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then, this module's names may be gone
            self._rs_drop()

    @never_compiled
    def _rs_drop(self) -> None:
        """Dropping an iterator ends its workers, which the loop waits for."""
        if (measured := getattr(self, "_rs_pass", None)) is not None:
            try:
                if (lane := getattr(measured.marks.here, "lane", None)) and not thread.inside:
                    lane.ensure_entered()
                object.__setattr__(self, "_rs_iterator", None)
                measured.close()
            except Exception as error:
                give_up(error, [measured.watch, measured.marks.loader])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._rs_iterator.__class__

    def __len__(self) -> int:
        return len(self._rs_iterator)

    def __bool__(self) -> bool:
        return bool(self._rs_iterator)

    def __repr__(self) -> str:
        return repr(self._rs_iterator)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_rs_"):
            raise AttributeError(name)
        is_ours = name in ("paused", "track") and not hasattr(self._rs_iterator, name)
        return getattr(self._rs_watch if is_ours else self._rs_iterator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._rs_iterator, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._rs_iterator, name)

    def __copy__(self) -> Any:
        return copy.copy(self._rs_iterator)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return next, (iter([self._rs_iterator]),)
