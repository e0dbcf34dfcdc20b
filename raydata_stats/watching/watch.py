"""`watch`: standing in for any loader, so that neither the loop nor a trainer can tell the difference."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

from raydata_stats.dynamo import never_compiled
from raydata_stats.watching import tf_data
from raydata_stats.watching.marked import Marked
from raydata_stats.watching.timed_iterator import Watch


def watched(iterable: Any, aggregator: Any, tag: str) -> Any:
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"watch takes something to iterate over, not a {type(iterable).__name__}")
    watch, data = Watch(aggregator, tag), sys.modules.get("torch.utils.data")
    is_dataloader = data is not None and isinstance(iterable, data.DataLoader)
    if data is not None and hasattr(iterable, "collate_fn"):
        from raydata_stats.watching.dataloader_hook import install

        install()
    # Trainers look at the class of these. A finaliser would run for the stand-in too, and so too early.
    is_known = (
        is_dataloader
        or tf_data.is_tf_dataset(iterable)
        or hasattr(type(iterable), "state_dict")
        or (data and isinstance(iterable, data.IterableDataset))
    )
    fits = (
        hasattr(iterable, "__dict__")
        and not isinstance(iterable, Iterator)
        and not hasattr(iterable, "__del__")
    )
    return _as_subclass(iterable, watch) if is_known and fits else Watched(iterable, watch)


def _as_subclass(loader: Any, watch: Watch) -> Any:
    """An instance of a subclass, with the very attributes of `loader`.

    Lightning rebuilds a loader by calling its class, so the subclass carries the watch. Accelerate builds
    its own of the attributes, so `collate_fn` carries it too.
    """
    base: Any = type(loader)
    is_tf_dataset = tf_data.is_tf_dataset(loader)

    @never_compiled
    def iterate(self: Any) -> Iterator[Any]:
        own = _sharing(self, base)
        return tf_data.timed_in_place(watch, own, own.__iter__) if is_tf_dataset else watch.timed(own)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return _as_subclass, (_sharing(self, base), watch)

    def get_collate_fn(self: Any) -> Any:
        return Marked(_sharing(self, base).collate_fn, watch)

    def set_collate_fn(self: Any, function: Any) -> None:
        vars(self)["collate_fn"] = function

    members = {
        "__module__": base.__module__,
        "__iter__": iterate,
        "__reduce_ex__": reduce,
        "paused": staticmethod(watch.paused),
        "track": staticmethod(watch.track),
        "_is_watched": True,
    }
    if hasattr(loader, "collate_fn"):
        members["collate_fn"] = property(get_collate_fn, set_collate_fn)
    return _sharing(loader, type(base)(base.__name__, (base,), members))


def _sharing(loader: Any, kind: type) -> Any:
    """Another instance of `kind` that shares all attributes with `loader`."""
    same: Any = object.__new__(kind)
    object.__setattr__(same, "__dict__", vars(loader))
    return same


class Watched:
    """Stands in for any other iterable, and passes on its length and attributes."""

    _OWN = ("_iterable", "_watch", "_for_next")

    def __init__(self, iterable: Iterable[Any], watch: Watch) -> None:
        self._iterable = iterable
        self._watch = watch
        self._for_next: Iterator[Any] | None = None

    @never_compiled
    def __iter__(self) -> Iterator[Any]:
        self._for_next = None
        return self._watch.timed(self._iterable)

    @never_compiled
    def __next__(self) -> Any:
        """For a loader that is itself an iterator. Its `__iter__` is not called, since that may rewind it."""
        if not isinstance(self._iterable, Iterator):
            raise TypeError(f"a {type(self._iterable).__name__} is not an iterator; call iter() first")
        if self._for_next is None:
            self._for_next = self._watch.timed(self._iterable, lambda: cast(Iterator[Any], self._iterable))
        try:
            return next(self._for_next)
        except StopIteration:  # some loaders then begin their next epoch
            self._for_next = None
            raise

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self._OWN:
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self._iterable, name, value)

    def paused(self) -> AbstractContextManager[None]:
        """Leaves the time inside a `with` block out of the timings."""
        return self._watch.paused()

    def track(self, result: Any) -> Any:
        """Notes when a step's result is ready, and returns it."""
        return self._watch.track(result)
