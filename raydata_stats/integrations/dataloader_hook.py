"""Seeing each DataLoader start a pass. One that nobody watches is left as it is.

A trainer may build a new DataLoader out of a watched one's parts, so wrapping the watched one is not enough.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from raydata_stats.integrations import whole_script
from raydata_stats.integrations.dataloader_probe import dataset_name, probed
from raydata_stats.integrations.timed_iterator import in_dataloader_worker, starting_passes, unmarked

_thread = threading.local()


@functools.cache
def install() -> None:
    from torch.utils.data.dataloader import DataLoader

    def init_subclass(kind: Any, **arguments: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**arguments)
        _hook(kind)

    DataLoader.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]
    _hook(DataLoader)


def _hook(kind: Any) -> None:
    """Some subclasses, such as torchdata's, never call the `__iter__` that they override."""
    if (own := vars(kind).get("__iter__")) and "_is_watched" not in vars(kind):
        kind.__iter__ = functools.wraps(own)(lambda loader: _iterate(loader, functools.partial(own, loader)))
    for subclass in kind.__subclasses__():
        _hook(subclass)


def _iterate(loader: Any, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    if (
        getattr(_thread, "loader", None) is vars(loader)
        or in_dataloader_worker()
        or "_dataset_kind" not in vars(loader)
    ):
        return start()

    def start_probed() -> Iterator[Any]:
        passes = [each for each in starting_passes() if each.is_dataloader and each.stages is None]
        outer, _thread.loader = getattr(_thread, "loader", None), vars(loader)
        try:
            return probed(loader, start, passes) if passes else start()
        finally:
            _thread.loader = outer

    watches, begin = unmarked(loader.collate_fn)[1], start_probed
    if whole_script.is_measured() and not type(loader.dataset).__module__.startswith("raydata_stats."):
        watches.append(whole_script.watch_of(loader, dataset_name(loader)))
    for watch in watches:
        begin = functools.partial(watch.timed, loader, begin)
    return begin()
