"""Giving each thread a source of its own, as each worker of a DataLoader has."""

import copy
import io
import mmap
import threading
import types
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

_LOOKED_AT = 64  # items of a list or dict, which may be as long as the data
_DEEPEST = 6

_locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by the id of a resource
_choosing = threading.Lock()


def is_hugging_face(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("datasets.arrow_dataset")


def for_thread(source: Any) -> tuple[Any, AbstractContextManager[Any] | None]:
    """A shallow copy of `source`, in which a file that is opened on first use is one thread's alone.

    Copies would share a file that is open already, and its position. Then threads take turns with the source
    itself, by holding the lock that is returned beside it.
    """
    if (resource := next(_resources(source, 0, set()), None)) is None:
        return _shallow_copy(source, {}), None
    with _choosing:
        return source, _locks.setdefault(id(resource), threading.RLock())


def _is_plain_object(value: Any) -> bool:
    shared = type | types.ModuleType | types.FunctionType | zipfile.ZipFile  # the last has a lock of its own
    return hasattr(value, "__dict__") and not isinstance(value, shared) and not is_hugging_face(type(value))


def _resources(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The open files inside `value`, and the sources that would close theirs if a copy were discarded."""
    if isinstance(value, io.IOBase):
        if not value.closed and value.readable() and value.seekable():
            yield value
    elif isinstance(value, mmap.mmap) or (_is_source(value) and hasattr(type(value), "__del__")):
        yield value
    elif depth < _DEEPEST and id(value) not in seen and not hasattr(type(value), "dtype"):
        seen.add(id(value))
        for part in _parts(value):
            yield from _resources(part, depth + 1, seen)


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        return list(islice(value.values() if type(value) is dict else value, _LOOKED_AT))
    return list(vars(value).values()) if _is_plain_object(value) else []


def _is_source(value: Any) -> bool:
    kind = type(value)
    is_data = isinstance(value, Mapping | list | tuple) or hasattr(kind, "dtype") or hasattr(kind, "dtypes")
    return hasattr(kind, "__getitem__") and _is_plain_object(value) and not is_data


def _shallow_copy(source: Any, copies: dict[int, Any]) -> Any:
    """The sources inside it are copied too, such as those of a `Subset` or a `ConcatDataset`."""
    if id(source) in copies:
        return copies[id(source)]
    if copies and type(source) in (list, tuple) and source and _is_source(source[0]):
        return type(source)([_shallow_copy(each, copies) for each in source])
    if type(source) is dict and not source:  # it is there to be filled, often with open files
        return {}
    if not _is_source(source):
        return source
    try:
        made = copies[id(source)] = copy.copy(source)
    except TypeError:  # it refuses, as h5py's objects do, which have a lock of their own
        return source
    if made is not source:
        vars(made).update({name: _shallow_copy(part, copies) for name, part in vars(made).items()})
    return made
