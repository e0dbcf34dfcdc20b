"""Getting users' functions into actors."""

import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import ray

from raydata_stats.actors.array_files import ArrayFile, find_mapped, shares_memory
from raydata_stats.actors.array_pickling import ArrayPickler
from raydata_stats.actors.cluster import node_id
from raydata_stats.actors.credentials import Credentials
from raydata_stats.actors.object_refs import reduce_in_plan
from raydata_stats.engine.calls import function_name
from raydata_stats.engine.node import Step
from raydata_stats.errors import InvalidArgumentError


class DriverEnvironment(NamedTuple):
    """What a warm actor must know of the consumer's process as it is now, to find its modules and files."""

    path: list[str]
    directory: str
    credentials: Credentials

    @classmethod
    def here(cls) -> "DriverEnvironment":
        return cls([os.path.abspath(entry) for entry in sys.path], os.getcwd(), Credentials.here())

    def adopt(self) -> None:
        added = [entry for entry in self.path if entry not in sys.path and os.path.exists(entry)]
        if added:
            sys.path += added
            importlib.invalidate_caches()
        with suppress(OSError):  # on another machine, the job's own working_dir stays
            os.chdir(self.directory)
        self.credentials.adopt()


class ArraysMissing(Exception):
    """An actor's node has no copy of some files of arrays yet."""

    def __init__(self, node: str, process: int, names: list[str]) -> None:
        super().__init__(node, process, names)
        self.node, self.process, self.names = node, process, names


class _Place(NamedTuple):
    file: str
    start: int
    stop: int


class SerializedValue(NamedTuple):
    """A pickle, and where the large arrays lie that were left out of it."""

    pickled: bytes
    places: list[_Place]
    files: dict[str, int]
    """The size of each, by name."""
    holders: Mapping[str, Sequence[int]] = {}
    """By node, the processes that may have the files open."""

    def open(self) -> Any:
        """The value. What is written to its arrays stays in this process, and in this copy of the value."""
        holders = self.holders.get(node_id(), ())
        found = {name: find_mapped(name, size, holders) for name, size in self.files.items()}
        views = {name: memoryview(mapping) for name, mapping in found.items() if mapping is not None}
        if missing := [name for name in found if name not in views]:
            raise ArraysMissing(node_id(), os.getpid(), missing)
        buffers = (views[place.file][place.start : place.stop] for place in self.places)
        return pickle.loads(self.pickled, buffers=buffers)


class PlanSerializer:
    """Serializes one run's steps, and holds a copy of their large arrays as they were then."""

    def __init__(self, make_room: Callable[[], None] = lambda: None) -> None:
        """`make_room` is called before arrays are copied."""
        self._make_room = make_room
        self.files: dict[str, ArrayFile] = {}
        # Each entry holds its array, so that no other array can come to have the same address.
        self._placed: dict[tuple[Any, ...], tuple[_Place, np.ndarray]] = {}

    def serialize(self, value: Any, steps: list[Step]) -> SerializedValue:
        """Pickles something made of `steps`, or says which of them is to blame."""
        arrays: list[np.ndarray] = []
        take = arrays.append if shares_memory() else None
        try:
            pickled = _dumps(value, take)
        except Exception as error:
            blamed = next((step for step in steps if not _can_pickle(step.node)), steps[-1])
            raise InvalidArgumentError(
                f"{blamed.label} cannot be pickled, so it cannot be sent to an actor: {error}. Create what "
                "it refers to inside the function, or in a class given to map, or set options.placement = "
                "'local'."
            ) from error
        try:
            places = self._place(arrays)
        except OSError:  # such as a limit on the size of files
            return SerializedValue(_dumps(value, None), [], {})
        return SerializedValue(pickled, places, {place.file: self.files[place.file].size for place in places})

    def _place(self, arrays: list[np.ndarray]) -> list[_Place]:
        """Those that no earlier value had go into a new file, so that a node gets only what it uses."""
        keys = [(array.ctypes.data, array.shape, array.strides, array.itemsize) for array in arrays]
        if new := {key: array for key, array in zip(keys, arrays, strict=True) if key not in self._placed}:
            self._make_room()
            file = ArrayFile()
            self._placed |= {
                key: (_Place(file.name, file.add(array), file.size), array) for key, array in new.items()
            }
            self.files[file.name] = file
        return [self._placed[key][0] for key in keys]

    def finish(self) -> None:
        """Lets go of the originals, some of which were made only to be pickled."""
        self._placed.clear()

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class _Pickler(ArrayPickler):
    """Elements come back through cloudpickle, so users' classes must go out through it, not Ray's copy."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef):
            return reduce_in_plan(value)
        return super().reducer_override(value)


def _dumps(value: Any, take: Callable[[np.ndarray], None] | None) -> bytes:
    if (main := sys.modules.get("__mp_main__")) and main.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(main)  # the script, in a process that multiprocessing spawned
    file = io.BytesIO()
    _Pickler(file, take).dump(value)
    return file.getvalue()


def _can_pickle(value: Any) -> bool:
    try:
        _dumps(value, lambda array: None)
    except Exception:
        return False
    return True


class _FunctionName:
    """All that a stage needs of a function that only its workers call."""

    def __init__(self, name: str) -> None:
        self.__name__ = name


def without_workers_functions(step: Step) -> Step:
    """The steps of one actor, less the functions that run on worker actors."""
    node: Any = step.node
    if node.workers.kind == "actors":
        node = replace(node, function=_FunctionName(function_name(node.function)))
    inputs = [without_workers_functions(each) if isinstance(each, Step) else each for each in step.inputs]
    return replace(step, node=node, inputs=tuple(inputs))


def compile_inner(*arguments: Any) -> Step:
    """Every stage is sent this, but only those that run inner datasets need the planner that it imports."""
    from raydata_stats.plan import steps

    return steps.compile_inner(*arguments)
