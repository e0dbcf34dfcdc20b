"""Getting users' functions into actors."""

import hashlib
import importlib
import io
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import ray

from raydata_stats.actors.cluster.machines import node_id
from raydata_stats.actors.cluster.variables import Variables
from raydata_stats.actors.shipping.array_files import ArrayFile, find_mapped, shares_memory
from raydata_stats.actors.shipping.array_pickling import ArrayPickler, is_plain_array
from raydata_stats.actors.shipping.held_generators import HeldGenerators
from raydata_stats.actors.shipping.mapped_files import memmap_behind, reduce_mapped
from raydata_stats.actors.shipping.module_settings import Modules, ModuleSettings, Pickled
from raydata_stats.actors.shipping.module_survey import Survey
from raydata_stats.actors.shipping.object_refs import reduce_in_plan
from raydata_stats.engine.data.values import read_only
from raydata_stats.engine.function import function_name
from raydata_stats.engine.global_rng import begin_job, is_generator
from raydata_stats.engine.node import PlannedOp
from raydata_stats.errors import InvalidArgumentError

_LARGE_PICKLE_BYTES = 1 << 16

_scripts_entries: list[str] = []
"""In an actor, the entries of `sys.path` that only the script had."""


class DriverEnvironment(NamedTuple):
    """What an actor must know of the consumer's process as it is now, to find its modules and files."""

    path: list[str]
    directory: str
    variables: Variables

    @classmethod
    def here(cls, words: Collection[str] = ()) -> "DriverEnvironment":
        """`words` are the names in the pipeline's code, some of which may name environment variables."""
        return cls([os.path.abspath(entry) for entry in sys.path], os.getcwd(), Variables.here(words))

    def adopt(self) -> None:
        """The script's own folders go before the actor's `sys.path`, and its installed packages after."""
        standard = sysconfig.get_path("stdlib")
        own = self.path.index(standard) if standard in self.path else 0
        added = [entry for entry in sys.path if entry not in _scripts_entries]  # by Ray, or by modules
        entries = dict.fromkeys([*self.path[:own], *added, *self.path[own:]])
        _scripts_entries[:] = [entry for entry in entries if entry not in added and os.path.exists(entry)]
        if (path := [entry for entry in entries if entry in added or entry in _scripts_entries]) != sys.path:
            sys.path[:] = path
            importlib.invalidate_caches()
        with suppress(OSError):  # on another machine, the job's own working_dir stays
            os.chdir(self.directory)
        self.variables.adopt()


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
    """A pickle, and where the large arrays lie that were left out of the pickle."""

    pickled: bytes
    places: list[_Place]
    files: dict[str, int]
    """The size of each file, by name."""
    holders: Mapping[str, Sequence[int]] = {}
    """By node, the processes that may have the files open."""
    modules: "SerializedValue | None" = None
    """The `ModuleSettings` that go with the value. The settings' files are among `files`."""

    def open(self) -> Any:
        """Unpickles the value. Writes to its arrays stay in this process, and in this copy of the value."""
        holders = self.holders.get(node_id(), ())
        found = {name: find_mapped(name, size, holders) for name, size in self.files.items()}
        views = {name: memoryview(mapping) for name, mapping in found.items() if mapping is not None}
        if missing := [name for name in found if name not in views]:
            raise ArraysMissing(node_id(), os.getpid(), missing)
        if self.modules is not None:
            _modules.adopt(self.modules._loaded(views))
        return self._loaded(views)

    def _loaded(self, views: Mapping[str, memoryview]) -> Any:
        buffers = (views[place.file][place.start : place.stop] for place in self.places)
        return pickle.loads(self.pickled, buffers=buffers)


class PlanSerializer:
    """Serializes one run's ops, and holds a copy of the ops' large arrays as they were then."""

    def __init__(
        self, make_room: Callable[[], None] = lambda: None, generators: HeldGenerators | None = None
    ) -> None:
        """`make_room` is called before arrays are copied."""
        self._make_room = make_room
        self.files: dict[str, ArrayFile] = {}
        self.words: Collection[str] = ()
        """The names and strings in the pipeline's code, once `finish` has been called."""
        self._survey, self._generators = Survey(), generators
        # Each entry holds its array, so that no other array can come to have the same address.
        self._placed: dict[tuple[Any, ...], tuple[_Place, np.ndarray]] = {}

    def serialize(self, value: Any, ops: list[PlannedOp]) -> SerializedValue:
        """Pickles something made of `ops`, or says which op is to blame."""
        arrays: list[np.ndarray] = []
        take = arrays.append if shares_memory() else None
        try:
            pickled = _Pickler(take, self._survey, self._generators).dumps(value)
        except Exception as error:
            blamed = next((op for op in ops if not _can_pickle(op.node)), ops[-1])
            raise InvalidArgumentError(
                f"{blamed.label} cannot be pickled, so it cannot be sent to an actor: {error}. Create what "
                "it refers to inside the function, or in a class given to map, or set options.placement = "
                "'local'."
            ) from error
        try:
            return self._with_places(pickled, arrays)
        except OSError:  # such as a limit on the size of files
            return SerializedValue(_Pickler(None, self._survey, self._generators).dumps(value), [], {})

    def _with_places(self, pickled: bytes, arrays: list[np.ndarray]) -> SerializedValue:
        places = self._place(arrays)
        return SerializedValue(pickled, places, {place.file: self.files[place.file].size for place in places})

    def _place(self, arrays: list[np.ndarray]) -> list[_Place]:
        """Arrays that no earlier value had go into a new file, so that a node gets only what it uses."""
        keys = [(array.ctypes.data, array.shape, array.strides, array.itemsize) for array in arrays]
        if new := {key: array for key, array in zip(keys, arrays, strict=True) if key not in self._placed}:
            self._make_room()
            file = ArrayFile()
            self._placed |= {
                key: (_Place(file.name, file.add(array), file.size), array) for key, array in new.items()
            }
            self.files[file.name] = file
        return [self._placed[key][0] for key in keys]

    def finish(self, values: Sequence[dict[str, SerializedValue]]) -> None:
        """Adds the state of the script's modules to all that was serialized.

        Every actor gets all of that state, since a stage may call a method of an element made elsewhere.
        """
        settings = self._survey.finish(self._dump_setting)
        self.words, self._survey = self._survey.words, Survey()
        modules = self._serialize_settings(settings)
        for by_name in values:
            for name, value in by_name.items():
                by_name[name] = value._replace(modules=modules, files=value.files | modules.files)
        self._placed.clear()  # some of these arrays were made only to be pickled
        self._generators = None

    def _dump_setting(self, value: Any) -> Pickled:
        return _dump_setting(value, self._survey, self._generators)

    def _serialize_settings(self, settings: ModuleSettings) -> SerializedValue:
        arrays: list[np.ndarray] = []
        if shares_memory():
            ArrayPickler(file := io.BytesIO(), arrays.append).dump(settings)
            with suppress(OSError):
                return self._with_places(file.getvalue(), arrays)
        return SerializedValue(pickle.dumps(settings), [], {})

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class _Pickler(ArrayPickler):
    """Elements come back through cloudpickle, so users' classes go out through it too, not Ray's fork."""

    def __init__(
        self,
        take: Callable[[np.ndarray], None] | None,
        survey: Survey | None = None,
        generators: HeldGenerators | None = None,
    ) -> None:
        if (main := sys.modules.get("__mp_main__")) and main.__name__ == "__mp_main__":
            cloudpickle.register_pickle_by_value(main)  # the script, in a spawned process
        self._file, self._survey, self._generators = io.BytesIO(), survey, generators
        self.is_comparable = True
        """Whether an equal pickle means that an actor's own value will do."""
        super().__init__(self._file, take)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if self._survey is not None:
            self._survey.note(value)
        if isinstance(value, ray.ObjectRef):
            return reduce_in_plan(value)
        if self._generators is not None and is_generator(type(value)):
            self.is_comparable = False
            return self._generators.reduce(value)
        if is_plain_array(value) and value.size and (whole := memmap_behind(value)) is not None:
            self.is_comparable = False
            # Without a file, a write must fail and not be lost.
            return reduce_mapped(value, whole) or (read_only, (np.array(value),))
        return super().reducer_override(value)


class _SettingPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.TextIOWrapper):
            raise TypeError("cloudpickle would read the whole of this open file")
        return super().reducer_override(value)


def _dump_setting(value: Any, survey: Survey | None = None, held: HeldGenerators | None = None) -> Pickled:
    arrays: list[np.ndarray] = []
    pickler = _SettingPickler(arrays.append, survey, held)
    data = pickler.dumps(value)
    digest = hashlib.sha256(data).digest() if pickler.is_comparable and not arrays else None
    buffers = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    return Pickled(
        np.frombuffer(data, np.uint8) if len(data) > _LARGE_PICKLE_BYTES else data, buffers, digest
    )


def _digest(value: Any) -> bytes | None:
    with suppress(Exception):
        return _dump_setting(value).digest
    return None


_modules = Modules(_digest)


def forget_script_values() -> None:
    """After a job, lets go of the generators and large arrays that came with the job."""
    _modules.end_job()
    begin_job()


def _can_pickle(value: Any) -> bool:
    try:
        _Pickler(lambda array: None).dumps(value)
    except Exception:
        return False
    return True


class _FunctionName:
    """All that a stage needs of a function that only its workers call."""

    def __init__(self, name: str) -> None:
        self.__name__ = name


def without_workers_functions(op: PlannedOp) -> PlannedOp:
    """The ops of one actor, less the functions that run on worker actors."""
    node: Any = op.node
    if node.workers.kind == "actors":
        node = replace(node, function=_FunctionName(function_name(node.function)))
    inputs = [without_workers_functions(each) if isinstance(each, PlannedOp) else each for each in op.inputs]
    return replace(op, node=node, inputs=tuple(inputs))


def compile_inner(*arguments: Any) -> PlannedOp:
    """Imports the planner late: every stage gets this function, but few stages run inner datasets."""
    from raydata_stats.plan import ops

    return ops.compile_inner(*arguments)


def as_it_ran(*arguments: Any) -> PlannedOp:
    """Imports late for the same reason: few stages go on from an earlier release's checkpoint."""
    from raydata_stats.operators import old_checkpoints

    return old_checkpoints.as_it_ran(*arguments)
