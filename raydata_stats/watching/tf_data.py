"""Timing a `tf.data` iterator in place. A stand-in could not be passed to a `tf.function`.

TensorFlow is never imported here. Whatever a graph takes from the iterator is not seen.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from raydata_stats.watching.timed_calls import TimedCalls
from raydata_stats.watching.timed_iterator import Watch

DATASETS = "tensorflow.python.data.ops.dataset_ops"
_TIMED = "_raydata_stats_timed"


def is_tf_dataset(iterable: Any) -> bool:
    return DATASETS in sys.modules and isinstance(iterable, sys.modules[DATASETS].DatasetV2)


def timed_in_place(watch: Watch, loader: Any, start: Callable[[], Any]) -> Any:
    """Returns the very iterator that `start` makes."""
    if not _is_eager():
        return start()
    made: list[Any] = []
    timed = TimedCalls(watch, loader, lambda: made.append(start()))
    iterator = made.pop()
    _hook(iterator.__class__)
    vars(iterator).setdefault(_TIMED, []).append(timed)  # Keras may be given a dataset that is watched
    return iterator


def _is_eager() -> bool:
    return bool(sys.modules["tensorflow.python.eager.context"].executing_eagerly())


@functools.cache
def _hook(kind: type) -> None:
    for name, timing in ("__next__", _next), ("get_next", _get_next), ("get_next_as_optional", _optional):
        if own := getattr(kind, name, None):
            setattr(kind, name, _hooked(own, timing))


def _hooked(own: Callable[..., Any], timing: Callable[[TimedCalls, Callable[[], Any]], Any]) -> Any:
    @functools.wraps(own)
    def method(iterator: Any, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(own, iterator, *arguments, **named)
        for timed in vars(iterator).get(_TIMED, ()) if _is_eager() else ():
            call = functools.partial(timing, timed, call)
        return call()

    return method


def _next(timed: TimedCalls, call: Callable[[], Any]) -> Any:
    return timed(call)


def _get_next(timed: TimedCalls, call: Callable[[], Any]) -> Any:
    def ending() -> Any:
        try:
            return call()
        except sys.modules["tensorflow.python.framework.errors_impl"].OutOfRangeError as end:
            raise StopIteration(end) from None

    try:
        return timed(ending)
    except StopIteration as stop:
        end = stop.value
    raise end


def _optional(timed: TimedCalls, call: Callable[[], Any]) -> Any:
    """This is how Keras takes its batches."""

    def ending() -> Any:
        if not (optional := call()).has_value():
            raise StopIteration(optional)
        return optional

    try:
        return timed(ending)
    except StopIteration as stop:
        return stop.value
