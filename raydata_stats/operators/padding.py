"""Padding values to one shape, and recording how much padding that took."""

import cmath
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raydata_stats.engine.data.values import is_tensor
from raydata_stats.engine.emitter import Entries
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.operators.dtypes import common_dtype, common_tensor_dtype
from raydata_stats.operators.stacking import columns, element_array, like, unmasked, with_mask
from raydata_stats.tensors import SparseTensor, TensorSpec


def record_padding(entries: Entries, values: int, padding: int) -> None:
    """For one output, which holds so many real values and so many of padding."""
    entries.count("values", np.array([values]))
    entries.count("padding", np.array([padding]))
    entries.histogram("padding_share", np.array([padding / max(values + padding, 1)]))


def part_of(argument: Any, key: Any, name: str) -> Any:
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


def padded_spec(spec: Any, shapes: Any) -> Any:
    if (parts := columns([spec])) is not None:
        return like(
            spec,
            {key: padded_spec(part, part_of(shapes, key, "padded_shapes")) for key, (part,) in parts.items()},
        )
    if spec.shape is None or shapes is None:
        return spec
    sizes = zip(_sizes(shapes, len(spec.shape)), spec.shape, strict=True)
    return TensorSpec([own if asked is None else asked for asked, own in sizes], spec.dtype)


class Padder:
    """Counts the values and the padding in the batches that it makes, leaving out their scalar parts."""

    def __init__(self) -> None:
        self.values = self.padding = 0

    def pad(self, elements: Sequence[Any], shape: Any, value: Any, open_size: int | None = None) -> Any:
        """A size that `shape` leaves open becomes the longest, or else `open_size`.

        With no shape at all, `open_size` is for the first dimension only.
        """
        first = elements[0]
        if (parts := columns(elements)) is not None:
            padded = {
                key: self.pad(
                    column,
                    part_of(shape, key, "padded_shapes"),
                    part_of(value, key, "padding_values"),
                    open_size,
                )
                for key, column in parts.items()
            }
            return like(first, padded)
        if isinstance(first, SparseTensor):
            raise InvalidArgumentError("a SparseTensor cannot be padded; use batch, or to_dense() first")
        arrays = list(elements) if is_tensor(first) else [element_array(element) for element in elements]
        sizes = _padded_sizes(arrays, shape.shape if isinstance(shape, TensorSpec) else shape, open_size)
        plain, masks = unmasked(arrays)
        batch = _padded(plain, sizes, value)
        if masks is not None:
            batch = with_mask(batch, _padded(masks, sizes, None), arrays)
        if sizes:
            values = sum([math.prod(array.shape) for array in arrays])
            self.values, self.padding = self.values + values, self.padding + math.prod(batch.shape) - values
        return batch


def _padded(arrays: list[Any], sizes: list[int], value: Any) -> Any:
    batch = filled(arrays, (len(arrays), *sizes), value)
    for row, array in enumerate(arrays):
        batch[(row, *map(slice, array.shape), ...)] = array
    return batch


def _padded_sizes(arrays: list[Any], shape: Any, open_size: int | None) -> list[int]:
    if len({array.ndim for array in arrays}) > 1:
        raise InvalidArgumentError("cannot pad values with different numbers of dimensions into one batch")
    longest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    sizes: list[int] = []
    for size, most in zip(_sizes(shape, len(longest)), longest, strict=True):
        if size is None:
            size = open_size if open_size is not None and (shape is not None or not sizes) else most
        sizes.append(size)
    if any(most > size for most, size in zip(longest, sizes, strict=True)):
        raise DataLossError(
            f"a value of shape {tuple(longest)} would be cut to the padded shape {tuple(sizes)}"
        )
    return sizes


def filled(arrays: list[Any], shape: tuple[int, ...], value: Any) -> Any:
    """An array or tensor that can hold the values of `arrays`, full of a padding value."""
    if is_tensor(arrays[0]):
        dtype, value = common_tensor_dtype(arrays), 0 if value is None else value
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        _check_fit(value, lambda number: arrays[0].new_tensor(number, dtype=dtype), dtype, is_exact)
        return arrays[0].new_full(shape, np.asarray(value).item(), dtype=dtype)
    batch = np.empty(shape, common_dtype(arrays))
    if value is None:
        sample = next((array.flat[0] for array in arrays if array.size), 0)
        value = type(sample)() if isinstance(sample, bytes | str) else 0
    elif batch.dtype.kind in "biuf":
        _check_fit(value, batch.dtype.type, batch.dtype, batch.dtype.kind != "f")
    batch.fill(value)
    return batch


def _check_fit(value: Any, cast: Callable[[Any], Any], dtype: Any, is_exact: bool) -> None:
    """A dtype that `is_exact` must hold the value itself. Any other may round it, but not to infinity."""
    try:
        number = np.asarray(value).item()
        with np.errstate(over="ignore"):
            stored = cast(number).item()
        fits = stored == number if is_exact else cmath.isfinite(stored) == cmath.isfinite(number)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        fits = False
    if not fits:
        raise InvalidArgumentError(f"the padding value {value!r} does not fit values of {dtype}")
