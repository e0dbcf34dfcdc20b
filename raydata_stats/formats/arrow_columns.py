"""Arrow's arrays as blocks."""

import json
import math
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks import NUMPY, PYTHON, Array, Block, Columns, Objects, Records
from raydata_stats.formats.tables import arrow

# Arrow's types, by name, whose values NumPy turns into the same Python values as Arrow does.
_NUMBERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float", "double"}
_DTYPES = {"halffloat": "float16", "float": "float32"}  # where NumPy has another name
# Arrow's types of text and bytes, and the dtype of their offsets.
_OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")


def column_block(column: Any) -> Block:
    """A block whose rows are `column.to_pylist()`. It shares the Arrow array's memory if possible."""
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
    """Like `column_block`, but numbers and times are NumPy values of their own dtype, and lists arrays."""
    pa, kind = arrow(), column.type
    if column.null_count:
        if column.null_count == len(column):
            return Objects([None] * len(column))
        values = iter(typed_block(column.drop_null()).rows())
        return Objects([next(values) if valid else None for valid in column.is_valid().to_pylist()])
    if number_type(kind):
        return Array(_numbers(column, str(kind)), NUMPY)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or kind == pa.time64("ns"):
        dtype = f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]"
        return Array(_numbers(column, dtype), NUMPY)
    if pa.types.is_date32(kind):
        return Array(_numbers(column, "int32").astype("M8[D]"), NUMPY)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(column)
    if pa.types.is_dictionary(kind):
        return typed_block(column.dictionary_decode())
    if pa.types.is_struct(kind) and kind.num_fields:
        return Columns.named({f.name: typed_block(c) for f, c in zip(kind, column.flatten(), strict=True)})
    if pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _lists(column)
    return column_block(column)


def with_shape(field: Any, column: Any) -> Any:
    """Makes Ray Data's tensors, which are flat lists with their shape in the metadata, into Arrow's own."""
    pa, kind, metadata = arrow(), column.type, field.metadata or {}
    if isinstance(kind, pa.ExtensionType):  # Ray Data has been imported in this process.
        name, stored, lists = kind.extension_name, kind.__arrow_ext_serialize__(), column.storage
    else:
        name = metadata.get(b"ARROW:extension:name", b"").decode()
        stored, lists = metadata.get(b"ARROW:extension:metadata", b""), column
    if name not in _RAY_TENSORS or not stored.startswith(b"["):  # Older versions stored a pickle.
        return column
    shape, values = json.loads(stored), lists.type.value_type
    flat = lists.cast(pa.list_(values, math.prod(shape)))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values, shape), flat)


def number_type(kind: Any) -> type | None:
    """bool, int or float, if an Arrow type is one of those."""
    types = arrow().types
    if types.is_integer(kind):
        return int
    return float if types.is_floating(kind) else bool if types.is_boolean(kind) else None


def _tensors(column: Any) -> Block:
    kind, flat = column.type, _lists(column.storage)
    if not isinstance(flat, Array):
        return flat
    axes = [0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape)))]
    return Array(flat.values.reshape(len(column), *kind.shape).transpose(axes), NUMPY)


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
