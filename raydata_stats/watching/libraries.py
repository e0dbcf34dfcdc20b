"""Under `raydata-stats run`: measuring the loaders of other libraries, once the script has imported them."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from raydata_stats.watching import dataloader_hook, tf_data
from raydata_stats.watching.subclasses import Wrapper, wrap_methods
from raydata_stats.watching.timed_iterator import Watch, thread

Timing = Callable[[Watch, Any, Callable[[], Any]], Any]


def install(module: ModuleType) -> None:
    """`module` is one of those that `cli/startup/sitecustomize.py` waits for, and has just been run."""
    match module.__name__:
        case "torch.utils.data":
            dataloader_hook.install()
        case tf_data.DATASETS:
            iterating = _iterating("tf.data", "tensorflow", tf_data.timed_in_place)
            as_numpy = _iterating("tf.data", "tensorflow")
            wrap_methods(module.DatasetV2, {"__iter__": iterating, "as_numpy_iterator": as_numpy})
        case "grain._src.python.dataset.dataset":
            for base in module.MapDataset, module.IterDataset:
                wrap_methods(base, {"__iter__": _iterating("Grain", "grain")})
        case "grain._src.python.data_loader":
            wrap_methods(module.DataLoader, {"__iter__": _iterating("Grain", "grain")})
        case "ray.data.iterator":
            wrap_methods(module._IterableFromIterator, {"__iter__": _iterating("RayData", "ray.data")})
        case "datasets.iterable_dataset":
            iterating = _iterating("HuggingFace", "datasets")
            wrap_methods(module.IterableDataset, {"__iter__": iterating, "iter": iterating})
        case "keras.src.trainers.epoch_iterator":
            wrap_methods(module.EpochIterator, {"_get_iterator": _for_keras})


def _iterating(name: str, library: str, timing: Timing = Watch.timed) -> Wrapper:
    """A pass that the library begins for itself, or that another loader begins, is part of another."""
    watch, inner_callers = Watch(None, name), (f"{library}.", "keras.", "raydata_stats.", "torch.utils.data.")

    def wrapper(own: Callable[..., Any]) -> Callable[..., Any]:
        def iterate(loader: Any, *arguments: Any, **named: Any) -> Any:
            if thread.inside or sys._getframe(1).f_globals.get("__name__", "").startswith(inner_callers):
                return own(loader, *arguments, **named)
            return timing(watch, loader, lambda: own(loader, *arguments, **named))

        return iterate

    return wrapper


_keras = Watch(None, "Keras", may_wrap_dataloader=True)


def _for_keras(own: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keras calls `iter()` on what this method gives, for each epoch of `fit`, `evaluate` and `predict`."""

    def get_iterator(epochs: Any) -> Any:
        def start() -> Iterator[Any]:
            return iter(own(epochs))

        if not type(epochs).__module__.startswith("keras.src.backend.tensorflow."):
            return _Started(_keras.timed(epochs, start))
        iterator = tf_data.timed_in_place(_keras, epochs, start)
        is_unseen = epochs.steps_per_execution > 1 and "RAYDATA_STATS_STEPS" in os.environ
        return _Started(_OneAtATime(iterator) if is_unseen else iterator)

    return get_iterator


class _Started:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


class _OneAtATime(_Started):
    """Keras hands TensorFlow's own iterator to a graph, but takes another iterator's batches in Python.

    That is slower, so it is only for `--steps`, which must count the batches to end the script.
    """

    def __iter__(self) -> Iterator[Any]:
        """Keras calls this for each execution, and needs `StopIteration` if no batch is left for it."""
        return itertools.chain([next(self)], self._iterator)

    def __next__(self) -> Any:
        return next(self._iterator)
