"""Packing chunks to cross between processes. What comes out equals what went in, type for type."""

import io
import pickle
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.chunk import Chunk, Failure
from raydata_stats.engine.pickling import Pickler
from raydata_stats.engine.values import is_tensor, own_rows, writable
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.stats.ledger import Ledger, Series, runs

_SEPARATE_BYTES = 64 << 10  # larger arrays travel beside the pickle, uncopied
_COLUMN_BYTES = 16 << 10  # smaller arrays of one shape are stacked
_COLUMN_ITEMS = 4


class Parcel(NamedTuple):
    """A pickle, then its large buffers."""

    buffers: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (
            [part if type(part) is bytes else pickle.PickleBuffer(part) for part in self.buffers],
        )


def pack(chunk: Chunk, stage: str) -> Parcel:
    """An element that cannot be pickled becomes a failure in its place."""
    try:
        return _pack(chunk)
    except Exception:
        items = [_picklable(item, stage) for item in chunk.items]
        changed = {index for index, item in enumerate(items) if item is not chunk.items[index]}
        return _pack(replace(chunk, items=items, breaks=sorted(changed.union(chunk.breaks))))


def unpack(parcel: Parcel) -> Chunk:
    data, *buffers = parcel.buffers
    chunk, others = pickle.loads(data, buffers=buffers)
    for index, item in zip(chunk.breaks, others, strict=True):
        chunk.items.insert(index, item)
    return chunk


def _pack(chunk: Chunk) -> Parcel:
    elements = chunk.items
    if chunk.breaks:
        elements = elements.copy()
        for index in reversed(chunk.breaks):
            del elements[index]
    packed = replace(chunk, items=_columns(elements), ledger=_compact(chunk.ledger))
    return _dump((packed, [chunk.items[index] for index in chunk.breaks]))


def _compact(ledger: Ledger) -> Ledger:
    """One that unpickles as `ledger`, with runs of equal values stored once."""

    def compact(values: np.ndarray) -> Any:
        found = None if values.dtype == object else runs(values)
        return values if found is None else _Unpickled(np.repeat, *found)

    return Ledger(
        compact(ledger.cost),
        {key: Series(compact(values), marks) for key, (values, marks) in ledger.series.items()},
    )


def _picklable(item: Any, stage: str) -> Any:
    try:
        _dump(item)
    except Exception as error:
        reason = f"an element cannot be pickled, so it cannot pass to another process: {error}"
        return Failure(InvalidArgumentError(reason), stage)
    return item


def _dump(value: Any) -> Parcel:
    buffers: list[Any] = []

    def in_line(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SEPARATE_BYTES:
            return True
        buffers.append(buffer)
        return False

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=in_line).dump(value)
    data = file.getvalue()
    return Parcel([data if len(data) < _SEPARATE_BYTES else pickle.PickleBuffer(data), *buffers])


class _Pickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if not value.nbytes:
                return np.empty, (value.shape, value.dtype)
            buffer = pickle.PickleBuffer(value.ravel().view(np.uint8).data)
            return _array, (buffer, value.dtype, value.shape)
        if is_tensor(value) and type(value).__name__ == "Tensor":
            try:  # a tensor's own pickle is slow, and holds the whole storage of which it is a view
                return _tensor, (value.numpy(),)
            except (TypeError, RuntimeError):
                return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        return super().reducer_override(value)


def _array(buffer: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """What lies in Ray's object store is read-only. A copy of it is writable, and does not pin the store."""
    return writable(np.ndarray(shape, dtype, buffer))


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


class _Unpickled:
    """Becomes `function(*arguments)` when unpickled."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _columns(items: Any) -> Any:
    """Something that unpickles as `items`, and does so faster if they are alike and hold NumPy values."""
    if len(items) < _COLUMN_ITEMS:
        return items
    first: Any = items[0]
    kind = type(first)
    if (
        not issubclass(kind, tuple | dict | np.ndarray | np.number | np.bool_)
        or len(set(map(type, items))) > 1
    ):
        return items
    if kind is tuple and first and len(set(map(len, items))) == 1:
        return _Unpickled(_tuples, [_columns(column) for column in zip(*items, strict=True)])
    if kind is dict and first and len(set(map(tuple, items))) == 1 and all(type(key) is str for key in first):
        return _Unpickled(_dicts, list(first), _columns([tuple(item.values()) for item in items]))
    if kind is np.ndarray:
        small = first.ndim and first.nbytes < _COLUMN_BYTES and first.dtype.kind in "biufc"
        if small and len({(item.shape, item.dtype) for item in items}) == 1:
            return _Unpickled(own_rows, np.array(items, first.dtype))
    elif isinstance(first, np.generic) and first.dtype.kind in "biufc":
        return _Unpickled(list, np.array(items, first.dtype))
    return items


def _tuples(columns: list[Any]) -> list[tuple[Any, ...]]:
    return list(zip(*columns, strict=True))


def _dicts(keys: list[str], rows: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(keys, row, strict=True)) for row in rows]
