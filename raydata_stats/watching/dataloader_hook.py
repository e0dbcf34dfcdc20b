"""Seeing each DataLoader start a pass, start its workers and ask its sampler, if it is being measured.

A trainer may build a new DataLoader out of a watched one's parts, so wrapping the watched one is not enough.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.loader import Loader
from raydata_stats.dynamo import never_compiled
from raydata_stats.stats.telemetry import DATALOADER
from raydata_stats.watching import whole_script
from raydata_stats.watching.dataloader_probe import Probe, innermost_dataset, settings_of
from raydata_stats.watching.marked import unmarked
from raydata_stats.watching.subclasses import Wrapper, wrap_methods
from raydata_stats.watching.timed_iterator import Watch, in_dataloader_worker, is_pipeline, thread

_METER = "_raydata_stats_meter"


class _Starting(threading.local):
    meter: Any = None
    """The meter of the iterator that this thread is building, which asks for its first batches at once."""
    dataloader: Any = None


_starting = _Starting()
_script = Watch()


@functools.cache
def install() -> None:
    from torch.utils.data import dataloader

    def next_index(iterator: Any) -> Any:
        meter = vars(iterator).get(_METER) or _starting.meter
        is_timed = meter is not None and iterator._dataset_kind == 0
        return meter.sample(own_next_index, iterator) if is_timed else own_next_index(iterator)

    own_next_index = dataloader._BaseDataLoaderIter._next_index
    dataloader._BaseDataLoaderIter._next_index = next_index  # type: ignore[method-assign]
    wrappers: dict[str, Wrapper] = {"__iter__": _iterating, "_get_iterator": _probing}
    wrap_methods(
        dataloader.DataLoader, wrappers | ({"__init__": _noting_site} if whole_script.is_measured() else {})
    )


def _noting_site(own: Callable[..., None]) -> Callable[..., None]:
    def init(dataloader: Any, /, *arguments: Any, **named: Any) -> None:
        own(dataloader, *arguments, **named)
        try:
            whole_script.note_site(dataloader, innermost_dataset(dataloader))
        except Exception as error:
            give_up(error, [_script])

    return init


def _iterating(own: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    @never_compiled
    def iterate(dataloader: Any) -> Iterator[Any]:
        def start() -> Iterator[Any]:
            iterator = own(dataloader)
            if _METER in getattr(iterator, "__dict__", ()):
                for measured in thread.inside:
                    measured.wants_dataloader = False
            return iterator

        begin: Callable[[], Iterator[Any]] = start
        try:
            for watch in _watches(dataloader):
                begin = functools.partial(watch.timed, dataloader, begin)
        except Exception as error:
            give_up(error, [_script])
        return begin()

    return iterate


def _watches(dataloader: Any) -> list[Watch]:
    """The watches that are to time a pass over `dataloader`. Empty if it is inside a pass being timed."""
    if in_dataloader_worker() or "_dataset_kind" not in vars(dataloader):
        return []
    if any(each.wants_dataloader for each in thread.inside):
        return []
    if marked := unmarked(dataloader.collate_fn)[1]:
        return marked
    measures_itself = is_pipeline(dataloader.dataset)
    return [_script] if whole_script.is_measured() and not measures_itself else []


def _probing(own: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`StatefulDataLoader.state_dict()` builds its iterator before any pass has begun."""

    def get_iterator(dataloader: Any) -> Any:
        attributes, probe, workers, loaders = vars(dataloader), None, None, []
        own_init, outer = attributes.get("worker_init_fn"), (_starting.meter, _starting.dataloader)
        try:
            if _starting.dataloader is not dataloader and (loaders := _loaders(dataloader)):
                probe = _probe(loaders, dataloader)
                if workers := probe.new_workers():
                    attributes["worker_init_fn"] = workers.init_fn(own_init)
                _starting.meter, _starting.dataloader = probe.meter, dataloader
        except Exception as error:
            probe = None
            give_up(error, loaders or [_script])
        try:
            iterator = own(dataloader)
        finally:
            _starting.meter, _starting.dataloader = outer
            if workers:
                attributes["worker_init_fn"] = own_init
        try:
            if probe is not None and hasattr(iterator, "_next_index"):  # a subclass may have its own kind
                vars(iterator)[_METER] = probe.meter
                if workers:
                    workers.end_with(iterator)
                elif not attributes["num_workers"]:
                    probe.meter.measure(iterator._dataset_fetcher)
        except Exception as error:
            give_up(error, loaders)
        return iterator

    return get_iterator


def _loaders(dataloader: Any) -> list[Loader]:
    if in_dataloader_worker() or type(dataloader.dataset).__module__.startswith("keras."):
        return []  # Keras's own only passes on the batches of another loader
    starting = [each.marks.loader for each in thread.inside if each.wants_dataloader]
    found = (watch.loader_of(dataloader) for watch in _watches(dataloader))
    return starting or [each[0] for each in found if each]


def _probe(loaders: list[Loader], dataloader: Any) -> Probe:
    probe = next((each for each in loaders[0].sources if isinstance(each, Probe)), None)
    if probe is None:
        probe = Probe(loaders[0], dataloader, unmarked(dataloader.collate_fn)[0])
        if loaders[0].open_passes:
            probe.meter.start()
    for loader in loaders:
        loader.sources, loader.description.placement = [probe], DATALOADER
        loader.description.settings = settings_of(dataloader) | _start_method(dataloader)
    return probe


def _start_method(dataloader: Any) -> dict[str, str]:
    """Only if it is slow to start a worker by. Asking `multiprocessing` for its default would fix that."""
    import multiprocessing

    context = dataloader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return {} if method == "fork" else {"multiprocessing_context": method}
