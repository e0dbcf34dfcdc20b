"""Making one batch of several elements."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raydata_stats.engine import recording
from raydata_stats.engine.blocks import (
    NUMPY,
    PYTHON,
    Array,
    Block,
    Columns,
    Objects,
    RecordBatches,
    Records,
)
from raydata_stats.engine.mappings import rebuilt
from raydata_stats.engine.values import are_ints, is_tensor, map_leaves
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.dtypes import common_dtype, common_tensor_dtype, exact_array, may_be_rounded
from raydata_stats.tensors import SparseTensor, TensorSpec

_NUMBERS = (int, float, complex, np.number, np.bool_)
_PYTHON_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}
_STRUCTURES = (tuple, dict, Mapping)  # a dict is a Mapping, but is recognised sooner by its own class
_LISTS_OF_TENSORS = (
    "Lists of tensors were batched sample by sample, so the batch's first index is the sample. A DataLoader "
    "gives a list with a batch for each place in the lists. For that, use a tuple in place of the list, or "
    "batch(n, collate_fn=default_collate) with default_collate from torch.utils.data."
)

Warn = Callable[[str], None]


def columns(elements: Sequence[Any]) -> dict[Any, Sequence[Any]] | None:
    """The elements' parts by key or index, or None if they are not tuples or mappings."""
    first = elements[0]
    if not isinstance(first, _STRUCTURES):
        return None
    kind = tuple if isinstance(first, tuple) else (dict, Mapping)
    if all(isinstance(element, kind) and len(element) == len(first) for element in elements):
        if kind is tuple:
            return dict(enumerate(zip(*elements, strict=True)))
        try:
            return {key: [element[key] for element in elements] for key in first}
        except KeyError:
            pass
    raise _unlike("structures", map(_structure, elements))


def like(first: Any, parts: dict[Any, Any]) -> Any:
    """A tuple or mapping of the same kind as `first`."""
    if not isinstance(first, tuple):
        return rebuilt(first, parts)
    return type(first)(*parts.values()) if hasattr(first, "_fields") else tuple(parts.values())


def stack(elements: Sequence[Any], warn: Warn = recording.warn) -> Any:
    """The default `warn` works only inside a call that a stage makes through its `Context`."""
    if (parts := columns(elements)) is not None:
        return like(elements[0], {key: stack(column, warn) for key, column in parts.items()})
    if are_ints(elements):
        try:
            return np.frombuffer(bytearray(struct.pack(f"{len(elements)}q", *elements)), np.int64)
        except struct.error:
            return objects(elements)
    kinds = set(map(type, elements))
    if kinds in ({bytes}, {str}):
        return objects(elements)
    if any(issubclass(kind, _STRUCTURES) for kind in kinds):
        raise _unlike("structures", map(_structure, elements))
    if kinds == {SparseTensor}:
        return _stack_sparse(elements)
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return np.array(elements) if kinds == {float} else exact_array(elements)
    if is_tensor(elements[0]) and all(map(is_tensor, elements)):
        return _stack_tensors(elements)
    if all(issubclass(kind, (np.ndarray, list, *_NUMBERS)) for kind in kinds):
        warn_of_tensor_lists(elements[0], warn)
        return _stack_arrays(elements)
    return objects(elements)


def warn_of_tensor_lists(value: Any, warn: Warn) -> None:
    while isinstance(value, list) and value:
        if is_tensor(value[0]) or is_tensor(value[-1]):
            return warn(_LISTS_OF_TENSORS)
        value = value[0]


def stack_block(block: Block, size: int, warn: Warn) -> Block | None:
    """What `stack` makes of each `size` elements, without making rows. None if that cannot be done."""
    if not isinstance(block, Columns | Array | Records):
        return None
    try:
        return _stacked(block, size, warn)
    except Exception:  # stacking the rows then finds the batch that is at fault
        return None


def _stacked(block: Block, size: int, warn: Warn) -> Block:
    if isinstance(block, Columns):
        return block.changed(lambda column: _stacked(column, size, warn))
    if isinstance(block, Records):
        return RecordBatches(block, size)
    if isinstance(block, Array) and block.dtype.isnative and not _beyond_int64(block):
        if block.row_type == PYTHON:
            block = Array(block.values.astype(_PYTHON_DTYPES[block.dtype.kind], copy=False), NUMPY)
        return block.reshaped((len(block) // size, size, *block.shape[1:]))
    rows = block.rows()
    return Objects([stack(rows[start : start + size], warn) for start in range(0, len(rows), size)])


def _beyond_int64(block: Array) -> bool:
    return block.row_type == PYTHON and block.dtype == np.uint64 and block.values.max(initial=0) >= 2**63


def objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def element_array(value: Any) -> np.ndarray:
    """Numbers and numeric lists as NumPy makes them. Anything else as objects, which keep trailing NULs."""
    if isinstance(value, np.ndarray):
        return value.astype(object) if value.dtype.kind in "SU" else value
    if isinstance(value, list) and any(isinstance(part, _STRUCTURES) for part in value[:1]):
        return objects(value)
    if isinstance(value, (list, *_NUMBERS)):
        first = value
        while isinstance(first, list) and first:
            first = first[0]
        try:
            if isinstance(first, str | bytes):  # NumPy would give each the room of the longest
                return np.array(value, object)
            made = exact_array(value)
        except ValueError:  # its parts differ in length
            return objects(value)  # type: ignore[arg-type]
        return made if made.dtype.kind in "biufc" else np.array(value, object)
    return objects([value]).reshape(())


def _stack_tensors(tensors: Sequence[Any]) -> Any:
    import torch

    _check_shapes(tensors)
    batch = torch.stack(list(tensors))
    if (batch.is_floating_point() or batch.is_complex()) and len({part.dtype for part in tensors}) > 1:
        dtype = common_tensor_dtype(tensors)
        return torch.stack([part.to(dtype) for part in tensors])
    return batch


def _stack_arrays(elements: Sequence[Any]) -> np.ndarray:
    arrays = [element_array(element) for element in elements]
    _check_shapes(arrays)
    join: Any = np.concatenate if arrays[0].ndim else np.stack
    batch = join(arrays)
    if batch.size and may_be_rounded(batch) and (dtype := common_dtype(arrays)) != batch.dtype:
        batch = join(arrays, dtype=dtype, casting="unsafe")
    return batch.reshape(len(arrays), *arrays[0].shape)


def _stack_sparse(parts: Sequence[SparseTensor]) -> SparseTensor:
    if len({len(part.dense_shape) for part in parts}) > 1:
        raise _unlike("ranks", (len(part.dense_shape) for part in parts))
    rows = np.repeat(np.arange(len(parts)), [len(part.values) for part in parts])
    values = [part.values for part in parts]
    return SparseTensor(
        np.column_stack([rows, np.concatenate([part.indices for part in parts])]),
        np.concatenate(values, dtype=common_dtype(values), casting="unsafe"),
        [len(parts), *np.max([part.dense_shape for part in parts], axis=0)],
    )


def _check_shapes(arrays: Sequence[Any]) -> None:
    if len({part.shape for part in arrays}) > 1:
        raise _unlike("shapes", (tuple(part.shape) for part in arrays), "; use padded_batch or a collate_fn")


def _structure(element: Any) -> str:
    if isinstance(element, Mapping):
        return f"a dict of {sorted(map(str, element))}"
    return f"a tuple of {len(element)}" if isinstance(element, tuple) else "a single value"


def _unlike(what: str, found: Any, advice: str = "") -> InvalidArgumentError:
    shown = " and ".join(list(dict.fromkeys(map(str, found)))[:2])
    return InvalidArgumentError(f"cannot batch elements of different {what}: {shown}{advice}")


def batched_spec(spec: Any, size: int | None) -> Any:
    def batched(leaf: TensorSpec) -> TensorSpec:
        return type(leaf)(None if leaf.shape is None else (size, *leaf.shape), leaf.dtype)

    return None if spec is None else map_leaves(batched, spec)
