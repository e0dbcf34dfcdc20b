"""An element is a value: nothing outside the pipeline can change it, or is changed through it.

`taken` makes that true of what a user's function has just returned. Reference counts tell which of its parts
nothing else can reach. Those parts are used as they are, and the others are copied.
"""

import copy
import copyreg
import datetime
import enum
import functools
import gc
import io
import numbers
import pathlib
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from raydata_stats.engine.data.mappings import rebuilt
from raydata_stats.engine.data.values import are_ints, deeper, is_plain_tuple, is_sparse, is_tensor
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.limits import MAX_NESTING


class Immutable:
    """A base for this package's classes whose instances are never copied."""


SCALARS = frozenset(
    {bool, int, float, complex, str, bytes, type(None), *np.sctypeDict.values()} - {np.void, np.object_}
)
"""The commonest immutable types."""
_NEVER_COPIED = (
    *(Immutable, enum.Enum, range, pathlib.PurePath, uuid.UUID, np.dtype, type(np.ma.masked)),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, numbers.Rational),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.CodeType),
)
_PACKAGES_OF_IMMUTABLE_VALUES = frozenset({"jax", "jaxlib", "ray", "tensorflow"})
_PACKAGES_OF_HANDLES = frozenset(
    {"asyncio", "_asyncio", "concurrent", "multiprocessing", "queue", "threading"}
)
"""A copy of a future, a queue or an event would never hear of what happens to the original."""
_FEW = 16
_SOLE = 2
"""What `sys.getrefcount` gives for an object with one holder, since its argument counts too.

`getrefcount` is never asked about a local variable, whose count depends on Python's version.
"""


def _is_immutable_or_a_handle(kind: type) -> bool:
    """True of immutable values, and of handles whose copy would close what they stand for."""
    return (
        kind in SCALARS
        or kind is object
        or issubclass(kind, _NEVER_COPIED)
        or str(kind.__module__).partition(".")[0] in _PACKAGES_OF_IMMUTABLE_VALUES | _PACKAGES_OF_HANDLES
        or isinstance(getattr(kind, "__del__", None), types.FunctionType)
    )


_is_never_copied: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_immutable_or_a_handle)


def taken(holder: list[Any]) -> Any:
    """The one value in `holder`, as it is at this moment. The caller must hold no other reference to it."""
    if type(holder[0]) is types.CoroutineType:
        holder[0].close()
        raise TypeError(
            f"the function returned the coroutine {holder[0].__qualname__}(), which nothing would await. "
            "Give map an `async def` function that awaits it, or a functools.partial of one"
        )
    return _taken(holder[0], 0) if sys.getrefcount(holder[0]) == _SOLE else detached(holder[0])


def _taken(value: Any, depth: int) -> Any:
    """`taken` for a value with one holder. The value's parts may have other holders."""
    kind = type(value)
    if kind is np.ndarray:
        return value if _owns_memory(value) else detached(value, depth)
    if kind is dict:
        return _with_parts_taken(value, value, depth)
    if kind is not list and kind is not tuple:
        if _is_never_copied(kind):
            return value
        if not is_plain_tuple(kind):
            is_private = _owns_memory(value) if is_tensor(value) else _has_private_parts(value)
            return value if is_private else detached(value, depth)
    if _are_scalars(value) and depth < MAX_NESTING:
        return value
    if kind is list:
        return _with_parts_taken(value, range(len(value)), depth)
    parts = _with_parts_taken(list(value), range(len(value)), depth, _SOLE + 1)
    return tuple.__new__(kind, parts)


def _with_parts_taken(parts: Any, keys: Iterable[Any], depth: int, sole: int = _SOLE) -> Any:
    """Changes a dict or list in place. `sole` is the count of a part that nothing else holds."""
    depth = deeper(depth)
    for key in keys:
        if type(parts[key]) not in SCALARS:
            parts[key] = (_taken if sys.getrefcount(parts[key]) == sole else detached)(parts[key], depth)
    return parts


def _are_scalars(values: Any) -> bool:
    return (len(values) > _FEW and are_ints(values)) or SCALARS.issuperset(map(type, values))


def _owns_memory(array: Any) -> bool:
    """Whether an array or tensor is writable, and the only way to its memory."""
    if not isinstance(array, np.ndarray):
        return _owns_storage(array)
    if not array.flags.writeable or array.dtype.hasobject:
        return False
    while array.base is not None:
        if sys.getrefcount(array.base) != _SOLE or not isinstance(array := array.base, np.ndarray):
            return False
    return array.flags.owndata


def _owns_storage(tensor: Any) -> bool:
    """Only PyTorch's private names give these counts. Without them every tensor is copied."""
    try:
        storage = tensor.untyped_storage()
        users = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
        # The users are the tensor and `storage`. Memory that cannot be resized is borrowed, as from NumPy.
        return bool(users == 2 and tensor._use_count() == 1 and storage.resizable())
    except (AttributeError, RuntimeError):  # a sparse tensor has no storage
        return False


def _has_private_parts(value: Any) -> bool:
    """Whether every reference to a mutable object inside `value` comes from inside it too.

    A part is looked into once all its references are found, so the search never enters a shared object.
    """
    unresolved, references, private = dict[int, Any](), dict[int, int](), [value]
    while private:
        if _hides_shared_memory(private[-1]):
            return False
        for key in _count_references(private.pop(), unresolved, references):
            if sys.getrefcount(unresolved[key]) - _SOLE == references[key]:
                private.append(unresolved.pop(key))
    return not unresolved


def _count_references(value: Any, found: dict[int, Any], references: dict[int, int]) -> set[int]:
    """Adds the mutable objects that `value` refers to, by id. Returns those ids."""
    keys = set[int]()
    parts = [] if type(value) is np.ndarray or is_tensor(value) else gc.get_referents(value)
    for part in () if _are_scalars(parts) else parts:
        kind, key = type(part), id(part)
        if not (kind in SCALARS or (kind is tuple and _are_scalars(part)) or _is_never_copied(kind)):
            found[key], references[key] = part, references.get(key, 0) + 1
            keys.add(key)
    return keys


def _hides_shared_memory(value: Any) -> bool:
    """Whether `value` may view memory by a reference that the garbage collector does not see."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return not _owns_memory(value)
    return isinstance(value, np.void | memoryview) or _is_image_over_a_buffer(value) or _is_arrow(value)


def _is_arrow(value: Any) -> bool:
    """Arrow's values are immutable, but may view a NumPy array that is not."""
    return type(value).__module__ == "pyarrow.lib"


def _is_image_over_a_buffer(value: Any) -> bool:
    """Whether `value` is a PIL image that views an array, as `PIL.Image.fromarray` makes."""
    is_image = isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))
    return is_image and bool(value.readonly) and getattr(value, "fp", None) is None


def overlap(first: Any, last: Any) -> bool:
    """Whether two elements of one structure may have a mutable part in common."""
    if type(first) is not type(last) or _is_never_copied(type(first)):
        return False
    if isinstance(first, np.ndarray | np.void | memoryview) and np.may_share_memory(first, last):
        return True
    if is_tensor(first) and not is_sparse(first):
        return bool(first.data_ptr() == last.data_ptr())
    if (first is last and not isinstance(first, tuple)) or _is_image_over_a_buffer(first) or _is_arrow(first):
        return True
    if isinstance(first, np.ndarray):
        return first.dtype == object and any(map(overlap, first.flat, last.flat))
    if isinstance(first, tuple | list):
        return not SCALARS.issuperset(map(type, first)) and any(map(overlap, first, last))
    parts = [each if isinstance(each, Mapping) else getattr(each, "__dict__", {}) for each in (first, last)]
    return any(map(overlap, parts[0].values(), parts[1].values()))


def detached(value: Any, depth: int = 0) -> Any:
    """A deep copy whose arrays are writable. What cannot be copied, such as an open file, is shared."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if kind is dict:
        made, depth = value.copy(), deeper(depth)
        for key, part in value.items():
            if type(part) not in SCALARS:
                made[key] = detached(part, depth)
        return made
    if kind is tuple or kind is list:
        return kind(_detached_parts(value, depth))
    if _is_never_copied(kind):
        return value
    if is_plain_tuple(kind):
        return kind._make(_detached_parts(value, depth))
    if _has_own_copy(value):
        return _own_copy(value, depth)
    if _is_sentinel(value):
        return value
    try:
        return _Copier().copy(value)
    except Exception as error:  # the value's class cannot load its own pickle
        pass_on_interrupt(error)
        return _like_mapping(value, depth) if isinstance(value, dict) else value


def _detached_parts(parts: Collection[Any], depth: int) -> Collection[Any]:
    if _are_scalars(parts) and depth < MAX_NESTING:
        return parts
    depth = deeper(depth)
    return [detached(part, depth) for part in parts]


def _is_sentinel(value: Any) -> bool:
    """Whether `value` is known only by its identity, which a copy would lose, and has nothing to change."""
    kind: Any = type(value)
    if kind.__eq__ is not object.__eq__ or kind.__new__ is not object.__new__:
        return False
    try:
        return object.__getstate__(value) is None
    except TypeError:  # the object has a state that Python cannot see
        return False


def _is_flat(value: Any) -> bool:
    kind = type(value)
    return kind in (list, dict) and SCALARS.issuperset(map(type, value.values() if kind is dict else value))


def _has_own_copy(value: Any) -> bool:
    """Whether pickling would copy `value` wrongly, or not at all."""
    return (
        isinstance(value, np.ndarray | np.void | memoryview | types.MappingProxyType)
        or hasattr(type(value), "__deepcopy__")
        or _is_arrow(value)
        or (isinstance(value, dict) and getattr(value, "__dict__", None) is value)
    )


def _own_copy(value: Any, depth: int) -> Any:
    if is_tensor(value):  # a tensor's own deep copy holds the whole storage that the tensor views
        return value.clone().pin_memory() if not is_sparse(value) and value.is_pinned() else value.clone()
    if isinstance(value, np.ndarray | np.void):
        made = np.array(value) if isinstance(value, np.memmap) else value.copy()
        if made.dtype == object:
            items = np.asarray(made).reshape(-1)
            items[:] = np.fromiter(_detached_parts(items.tolist(), depth), object, len(items))
        return copy.deepcopy(made) if made.dtype.hasobject and made.dtype != object else made
    if isinstance(value, memoryview):
        return np.array(value).data
    if _is_arrow(value):  # the pickle of a slice would hold the whole array
        with suppress(AttributeError, TypeError, ValueError, NotImplementedError):  # as for a scalar
            return value.take(np.arange(len(value)))
        return value
    if not hasattr(type(value), "__deepcopy__"):
        return _like_mapping(value, depth)
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError) as error:  # the value holds a lock, or the like
        pass_on_interrupt(error)
        return value


def _like_mapping(mapping: Mapping[Any, Any], depth: int) -> Any:
    return rebuilt(mapping, detached(dict(mapping), depth), same_element=True)


class _Copier(pickle.Pickler):
    """Copies any object as sending it to an actor would. Parts that need no pickling bypass the pickle."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._beside: dict[int, tuple[Any, Any]] = {}  # by id: an object, kept alive, and its copy
        super().__init__(self._file, 5)

    def copy(self, value: Any) -> Any:
        self.dump(value)
        self._file.seek(0)
        loader = _Loader(self._file)
        loader.beside = self._beside
        return loader.load()

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind is int or kind is tuple:
            return None
        if id(value) not in self._beside:
            if kind is _Shared:
                made = value.value
            elif _is_never_copied(kind) or _is_sentinel(value):
                made = value
            elif _is_flat(value) or _has_own_copy(value):
                made = detached(value)
            else:
                return None
            self._beside[id(value)] = value, made
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            pass_on_interrupt(error)
            return _same, (_Shared(value),)
        if len(reduced) == 5 and type(reduced[2]) is dict and not hasattr(type(value), "__setstate__"):
            return *reduced, _set_attributes  # a wrapper's `__getattr__` would fail on the empty copy
        return reduced


class _Loader(pickle.Unpickler):
    beside: dict[int, tuple[Any, Any]]

    def persistent_load(self, key: int) -> Any:
        return self.beside[key][1]


class _Shared:
    """Marks an object that cannot be pickled, which the copy shares with the original."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _same(value: Any) -> Any:
    return value
