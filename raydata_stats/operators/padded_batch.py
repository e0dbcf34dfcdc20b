"""`padded_batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.recording import warn
from raydata_stats.engine.values import is_tensor
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.dtypes import common_dtype, common_tensor_dtype
from raydata_stats.operators.stacking import batched_spec, columns, element_array, like, warn_of_tensor_lists
from raydata_stats.tensors import SparseTensor, TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PaddedBatch(Batch):
    padded_shapes: Any
    padding_values: Any

    @property
    def identity(self) -> str:
        return f"PaddedBatch({self.batch_size}, drop_remainder={self.drop_remainder})"

    @property
    def stacks(self) -> bool:
        return False

    def spec(self) -> Any:
        spec = self.inputs[0].spec()
        padded = None if spec is None else _padded_spec(spec, self.padded_shapes)
        return batched_spec(padded, self.batch_size if self.drop_remainder else None)

    def collate(self, elements: list[Any]) -> Any:
        return _pad(elements, self.padded_shapes, self.padding_values)


def _part(argument: Any, key: Any, name: str) -> Any:
    """The argument for one part of an element. A single value, or None, serves every part."""
    if not isinstance(argument, tuple | Mapping | list) or (
        name == "padding_values" and isinstance(argument, list)
    ):
        return argument
    try:
        return argument[key]
    except (LookupError, TypeError):
        raise InvalidArgumentError(f"{name} has nothing for the part {key!r} of an element") from None


def _sizes(shape: Any, rank: int) -> list[int | None]:
    if shape is None:
        return [None] * rank
    sizes = [None if size in (None, -1) else int(size) for size in (shape if np.ndim(shape) else [shape])]
    if len(sizes) != rank:
        raise InvalidArgumentError(f"the padded shape {shape} does not fit a value with {rank} dimensions")
    return sizes


def _padded_spec(spec: Any, shapes: Any) -> Any:
    if (parts := columns([spec])) is not None:
        return like(
            spec,
            {key: _padded_spec(part, _part(shapes, key, "padded_shapes")) for key, (part,) in parts.items()},
        )
    if spec.shape is None or shapes is None:
        return spec
    sizes = zip(_sizes(shapes, len(spec.shape)), spec.shape, strict=True)
    return TensorSpec([own if asked is None else asked for asked, own in sizes], spec.dtype)


def _pad(elements: Sequence[Any], shape: Any, value: Any) -> Any:
    first = elements[0]
    if (parts := columns(elements)) is not None:
        padded = {
            key: _pad(column, _part(shape, key, "padded_shapes"), _part(value, key, "padding_values"))
            for key, column in parts.items()
        }
        return like(first, padded)
    if isinstance(first, SparseTensor):
        raise InvalidArgumentError("a SparseTensor cannot be padded; use batch, or to_dense() first")
    warn_of_tensor_lists(first, warn)
    arrays = list(elements) if is_tensor(first) else [element_array(element) for element in elements]
    if len({array.ndim for array in arrays}) > 1:
        raise InvalidArgumentError("cannot pad values with different numbers of dimensions into one batch")
    longest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    asked = zip(_sizes(shape, len(longest)), longest, strict=True)
    sizes = [most if size is None else size for size, most in asked]
    if any(most > size for most, size in zip(longest, sizes, strict=True)):
        raise DataLossError(
            f"a value of shape {tuple(longest)} would be cut to the padded shape {tuple(sizes)}"
        )
    batch = _filled(arrays, (len(arrays), *sizes), value)
    for row, array in enumerate(arrays):
        batch[(row, *map(slice, array.shape), ...)] = array
    return batch


def _filled(arrays: list[Any], shape: tuple[int, ...], value: Any) -> Any:
    if is_tensor(arrays[0]):
        return arrays[0].new_full(shape, value or 0, dtype=common_tensor_dtype(arrays))
    batch = np.empty(shape, common_dtype(arrays))
    if value is None:
        sample = next((array.flat[0] for array in arrays if array.size), 0)
        value = type(sample)() if isinstance(sample, bytes | str) else 0
    if batch.dtype.kind in "biu" and not _fits(value, batch.dtype):
        raise InvalidArgumentError(f"the padding value {value!r} does not fit values of {batch.dtype}")
    batch.fill(value)
    return batch


def _fits(value: Any, dtype: np.dtype) -> bool:
    try:
        return bool(dtype.type(value) == value)
    except OverflowError:
        return False
