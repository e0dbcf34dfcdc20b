"""Turning Python objects into blocks that cross between processes cheaply, and come out type for type."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks.array import NUMPY, PYTHON, Array, tensor_values
from raydata_stats.engine.data.blocks.block import Block
from raydata_stats.engine.data.blocks.columns import Columns
from raydata_stats.engine.data.blocks.records import Records
from raydata_stats.engine.data.blocks.sealed import Sealed
from raydata_stats.engine.data.values import is_plain_tuple, is_tensor
from raydata_stats.limits import MAX_NESTING

_CODES = {bool: "?", int: "q", float: "d"}
_MOST_COLUMNS = 512  # a dict with more keys is a table to look things up in, not a row
_SENT_APART = 1 << 20  # bytes of an array, such as a batch of images, that stacking would copy for no gain


def packed(block: Block) -> Block:
    """The same elements, not `boxed`: columns as far as they are alike, and else sealed.

    Raises whatever pickling an element raises.
    """
    if not block.boxed:
        return block
    return block.changed(packed) if isinstance(block, Columns) else _packed(block.rows(), 0)


def _packed(elements: Sequence[Any], depth: int) -> Block:
    kinds = list(map(type, elements))  # counting in a list is quicker than making a set
    alike = kinds and kinds.count(kinds[0]) == len(kinds) and depth < MAX_NESTING
    block = _column(elements, depth) if alike else None
    return Sealed.of(list(elements)) if block is None else block


def _column(elements: Sequence[Any], depth: int) -> Block | None:
    """One block for elements of one type, or None if they have to be sealed."""
    first = elements[0]
    kind = type(first)
    if kind in _CODES:
        try:
            values = struct.Struct(f"{len(elements)}{_CODES[kind]}").pack(*elements)
        except struct.error:  # an integer beyond 64 bits
            return None
        return Array(np.frombuffer(values, kind), PYTHON)
    if kind is bytes or kind is str:
        return Records.of(elements, text=kind is str)
    if kind is np.ndarray:
        return _stacked(elements, NUMPY) if first.ndim else None
    if kind is dict or is_plain_tuple(kind):
        return _columns(elements, depth + 1)
    if isinstance(first, np.generic) and first.dtype.kind in "biufc" and kind is first.dtype.type:
        return Array(np.array(elements, first.dtype), NUMPY)
    if is_tensor(first):
        plain: list[Any] = list(map(tensor_values, elements))
        if all(plain) and len({row_type for _, row_type in plain}) == 1:
            return _stacked([array for array, _ in plain], plain[0][1])
    return None


def _stacked(arrays: Sequence[np.ndarray], row_type: str) -> Array | None:
    dtype = arrays[0].dtype
    if len(arrays) > 1 and arrays[0].nbytes >= _SENT_APART:
        return None
    if dtype.kind not in "biufc" or len({(array.shape, array.dtype) for array in arrays}) > 1:
        return None
    return Array(arrays[0][np.newaxis] if len(arrays) == 1 else np.array(arrays, dtype), row_type)


def _columns(elements: Sequence[Any], depth: int) -> Columns | None:
    kind, keys = type(elements[0]), tuple[Any, ...]()
    if not 0 < len(elements[0]) <= _MOST_COLUMNS:
        return None
    if kind is dict:
        keys = tuple(elements[0])
        if len(set(map(tuple, elements))) > 1 or not all(type(key) is str for key in keys):
            return None
        elements = list(map(dict.values, elements))
    elif len(set(map(len, elements))) > 1:
        return None
    return Columns(kind, keys, [_packed(column, depth) for column in zip(*elements, strict=True)])
