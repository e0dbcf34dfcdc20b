"""Making one batch of several elements."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks import (
    NUMPY,
    PYTHON,
    Array,
    Block,
    Columns,
    Objects,
    RecordBatches,
    Records,
)
from raydata_stats.engine.data.mappings import rebuilt
from raydata_stats.engine.data.ownership import SCALARS
from raydata_stats.engine.data.values import are_ints, is_tensor, map_leaves
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.dtypes import common_dtype, common_tensor_dtype, exact_array, may_be_rounded
from raydata_stats.tensors import SparseTensor, TensorSpec

_NUMBERS = (int, float, complex, np.number, np.bool_)
_PYTHON_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}
_STRUCTURES = (tuple, dict, Mapping)  # a dict is a Mapping, but is recognised sooner by its own class


def columns(elements: Sequence[Any]) -> dict[Any, Sequence[Any]] | None:
    """The elements' parts by key or index, or None if they are not tuples, mappings or lists of tensors."""
    first = elements[0]
    if isinstance(first, tuple):
        found = _tuple_columns(elements)
    elif isinstance(first, (dict, Mapping)):
        keys = first.keys()  # a Counter or defaultdict would not say that it lacks a key
        is_alike = all(isinstance(each, (dict, Mapping)) and each.keys() == keys for each in elements)
        found = {key: [element[key] for element in elements] for key in keys} if is_alike else None
    elif isinstance(first, list) and holds_tensors(next(filter(_is_filled_list, elements), first)):
        if not all(isinstance(each, list) and len(each) == len(first) for each in elements):
            advice = "; to pad them, first make one tensor of each list with torch.stack"
            raise _unlike("structures", map(_structure, elements), advice)
        found = dict(enumerate(zip(*elements, strict=True)))
    else:
        return None
    if found is None:
        raise _unlike("structures", map(_structure, elements))
    return found


def _tuple_columns(elements: Sequence[Any]) -> dict[Any, Sequence[Any]] | None:
    """Named tuples are matched by their fields' names, and any other by position."""
    if not all(isinstance(each, tuple) and len(each) == len(elements[0]) for each in elements):
        return None
    orders = {kind._fields for kind in set(map(type, elements)) if hasattr(kind, "_fields")}
    if len(orders) > 1:
        if len(set(map(frozenset, orders))) > 1 or not all(hasattr(each, "_fields") for each in elements):
            return None
        elements = [[getattr(each, name) for name in elements[0]._fields] for each in elements]
    return dict(enumerate(zip(*elements, strict=True)))


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def holds_tensors(value: Any) -> bool:
    if not isinstance(value, list | tuple | dict):
        return is_tensor(value)
    parts = value.values() if isinstance(value, dict) else value
    return not SCALARS.issuperset(map(type, parts)) and any(map(holds_tensors, parts))


def like(first: Any, parts: dict[Any, Any]) -> Any:
    """A tuple, mapping or list of the same kind as `first`."""
    if isinstance(first, list):
        return list(parts.values())
    if not isinstance(first, tuple):
        return rebuilt(first, parts)
    return type(first)(*parts.values()) if hasattr(first, "_fields") else tuple(parts.values())


def stack(elements: Sequence[Any]) -> Any:
    if (parts := columns(elements)) is not None:
        return like(elements[0], {key: stack(column) for key, column in parts.items()})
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
        return _stack_arrays(elements)
    return objects(elements)


def stack_block(block: Block, size: int) -> Block | None:
    """What `stack` makes of each `size` elements, without making rows. None if that cannot be done."""
    if not isinstance(block, Columns | Array | Records):
        return None
    try:
        return _stacked(block, size)
    except Exception:  # stacking the rows then finds the batch that is at fault
        return None


def _stacked(block: Block, size: int) -> Block:
    if isinstance(block, Columns):
        return block.changed(lambda column: _stacked(column, size))
    if isinstance(block, Records):
        return RecordBatches(block, size)
    if isinstance(block, Array) and block.dtype.isnative and not _beyond_int64(block):
        if block.row_type == PYTHON:
            block = Array(block.values.astype(_PYTHON_DTYPES[block.dtype.kind], copy=False), NUMPY)
        return block.reshaped((len(block) // size, size, *block.shape[1:]))
    rows = block.rows()
    return Objects([stack(rows[start : start + size]) for start in range(0, len(rows), size)])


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
            if isinstance(first, np.ndarray | np.generic) and _holds_masks(value):
                return _stack_arrays(value)  # type: ignore[arg-type]
            if isinstance(first, str | bytes):  # NumPy would give each the room of the longest
                return np.array(value, object)
            made = exact_array(value)
        except ValueError:  # its parts differ in length
            return objects(value)  # type: ignore[arg-type]
        return made if made.dtype.kind in "biufc" else np.array(value, object)
    return objects([value]).reshape(())


def _holds_masks(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_masks, value))
    return isinstance(value, np.ma.MaskedArray)


def unmasked(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
    """The arrays' values, and their masks if any of them is a masked array."""
    if not any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        return list(arrays), None
    # `np.ma.masked` stands for a missing value of any dtype, though it is a float itself.
    dtype = next((array.dtype for array in arrays if array is not np.ma.masked), float)
    values = [np.zeros((), dtype) if array is np.ma.masked else np.ma.getdata(array) for array in arrays]
    return values, list(map(np.ma.getmaskarray, arrays))


def with_mask(batch: np.ndarray, mask: np.ndarray, parts: Sequence[np.ndarray]) -> np.ndarray:
    """`batch` was made of `parts`. It gets their fill value, if they have its dtype."""
    masked = (each for each in parts if isinstance(each, np.ma.MaskedArray) and each is not np.ma.masked)
    fill_value = next((each.fill_value for each in masked if each.dtype == batch.dtype), None)
    return np.ma.MaskedArray(batch, mask, fill_value=fill_value)


def _stack_tensors(tensors: Sequence[Any]) -> Any:
    import torch

    _check_shapes(tensors)
    batch = torch.stack(list(tensors))
    if (batch.is_floating_point() or batch.is_complex()) and len({part.dtype for part in tensors}) > 1:
        dtype = common_tensor_dtype(tensors)
        return torch.stack([part.to(dtype) for part in tensors])
    return batch


def _stack_arrays(elements: Sequence[Any]) -> np.ndarray:
    arrays, masks = unmasked(parts := [element_array(element) for element in elements])
    _check_shapes(arrays)
    join: Any = np.concatenate if arrays[0].ndim else np.stack
    batch = join(arrays)
    if batch.size and may_be_rounded(batch) and (dtype := common_dtype(arrays)) != batch.dtype:
        batch = join(arrays, dtype=dtype, casting="unsafe")
    batch = batch.reshape(len(arrays), *arrays[0].shape)
    return batch if masks is None else with_mask(batch, np.stack(masks), parts)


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
    if hasattr(element, "_fields"):
        return f"a named tuple of {list(element._fields)}"
    if isinstance(element, list):
        return f"a list of {len(element)}"
    return f"a tuple of {len(element)}" if isinstance(element, tuple) else "a single value"


def _unlike(what: str, found: Any, advice: str = "") -> InvalidArgumentError:
    shown = " and ".join(list(dict.fromkeys(map(str, found)))[:2])
    return InvalidArgumentError(f"cannot batch elements of different {what}: {shown}{advice}")


def batched_spec(spec: Any, size: int | None) -> Any:
    def batched(leaf: TensorSpec) -> TensorSpec:
        return type(leaf)(None if leaf.shape is None else (size, *leaf.shape), leaf.dtype)

    return None if spec is None else map_leaves(batched, spec)
