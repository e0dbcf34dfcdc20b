"""Arrow's arrays as blocks."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_stats.engine.blocks import NUMPY, PYTHON, Array, Block, Columns, Objects, Records
from raydata_stats.engine.values import read_only
from raydata_stats.formats.tables import arrow

# Arrow's types, by name, whose values NumPy turns into the same Python values as Arrow does.
_NUMBERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float", "double"}
_DTYPES = {"halffloat": "float16", "float": "float32"}  # where NumPy has another name
# Arrow's types of text and bytes, and the dtype of their offsets.
_OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}


def column_block(column: Any) -> Block:
    """A block whose rows are `column.to_pylist()`. If it can, it shares the Arrow array's memory."""
    name = None if column.null_count else str(column.type)
    if name in _NUMBERS:
        return Array(_numbers(column, name), PYTHON)
    if name in _OFFSETS:
        with suppress(arrow().ArrowInvalid):  # `to_pylist` says better what is wrong
            column.validate(full=True)
            _, offsets, data = column.buffers()
            bounds = np.frombuffer(offsets, _OFFSETS[name], column.offset + len(column) + 1)
            bounds = bounds[column.offset :].astype(np.int64)
            return Records(data or b"", bounds[:-1], bounds[1:], text=name.endswith("string"))
    return Objects(column.to_pylist())


def typed_block(column: Any) -> Block:
    """Like `column_block`, but numbers and times are NumPy values of their own dtype, and lists are arrays."""
    pa, kind = arrow(), column.type
    if column.null_count:
        if column.null_count == len(column):
            return Objects([None] * len(column))
        values = iter(typed_block(column.drop_null()).rows())
        return Objects([next(values) if valid else None for valid in column.is_valid().to_pylist()])
    if number_type(kind):
        return Array(_numbers(column, str(kind)), NUMPY)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        dtype = f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]"
        return Array(_numbers(column, dtype), NUMPY)
    if pa.types.is_date32(kind):
        return Array(_numbers(column, "int32").astype("M8[D]"), NUMPY)
    if isinstance(kind, pa.FixedShapeTensorType) and len(column):
        return Array(read_only(column.to_numpy_ndarray()), NUMPY)
    if pa.types.is_dictionary(kind):
        return typed_block(column.dictionary_decode())
    if pa.types.is_struct(kind) and kind.num_fields:
        return Columns.named({f.name: typed_block(c) for f, c in zip(kind, column.flatten(), strict=True)})
    if pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _lists(column)
    return column_block(column)


def number_type(kind: Any) -> type | None:
    """bool, int or float, if an Arrow type is one of those."""
    types = arrow().types
    if types.is_integer(kind):
        return int
    return float if types.is_floating(kind) else bool if types.is_boolean(kind) else None


def _lists(column: Any) -> Block:
    inner = typed_block(column.flatten())
    if arrow().types.is_fixed_size_list(column.type):
        size = column.type.list_size
        if isinstance(inner, Array):
            return Array(inner.values.reshape(len(column), size, *inner.values.shape[1:]), NUMPY)
        bounds = np.arange(len(column) + 1) * size
    else:
        offsets = _numbers(column.offsets, str(column.offsets.type))
        bounds = offsets - offsets[:1]
    values = inner.values if isinstance(inner, Array) else inner.rows()
    return Objects([values[start:stop].copy() for start, stop in pairwise(bounds.tolist())])


def _numbers(column: Any, name: str) -> np.ndarray:
    """What `to_numpy` gives, without its slow import of pandas."""
    if not len(column):
        return np.empty(0, _DTYPES.get(name, name))
    data, stop = memoryview(column.buffers()[1]).toreadonly(), column.offset + len(column)
    if name == "bool":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[column.offset :].view(bool)
    return np.frombuffer(data, _DTYPES.get(name, name), stop)[column.offset :]
