"""Choosing one dtype for several values, such that no integer is rounded.

NumPy makes floats of signed and unsigned 64-bit integers together, and of integers beside a float. Here
integers alone get int64 or else uint64, and whatever no dtype holds exactly becomes an array of objects.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_stats.errors import InvalidArgumentError

_EXACT_IN_A_FLOAT = 2**53
_LOSSY = (np.dtype(np.float64), np.dtype(np.complex128))  # what NumPy turns 64-bit integers into


def may_be_rounded(array: np.ndarray) -> bool:
    return array.dtype in _LOSSY


def exact_array(values: Any) -> np.ndarray:
    """`np.array` of a number or of nested sequences of them."""
    made = np.array(values)
    if not may_be_rounded(made) or not made.size:
        return made
    first = values
    while isinstance(first, list | tuple):
        first = first[0]
    if np.asarray(first).dtype.kind in "fc" and not (np.abs(made) >= _EXACT_IN_A_FLOAT).any():
        return made
    boxed = np.array(values, object)
    numbers = [each.item() if isinstance(each, np.generic | np.ndarray) else each for each in boxed.flat]
    integers = [number for number in numbers if isinstance(number, int)]
    dtype = _dtype_for(integers, made.dtype if len(integers) < len(numbers) else None)
    return np.array(numbers, dtype).reshape(made.shape)


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """An empty list has no type of its own, though NumPy calls it float."""
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    dtype = np.result_type(*dtypes)
    kinds = {each.kind for each in dtypes}
    if dtype not in _LOSSY or kinds.isdisjoint("iu"):
        return dtype
    integers = [number for array in arrays if array.dtype.kind in "iu" for number in array.ravel().tolist()]
    return _dtype_for(integers, None if kinds.isdisjoint("fc") else dtype)


def _dtype_for(integers: list[int], floats: np.dtype | None) -> np.dtype:
    """`floats` is the dtype of the values beside the integers, if there are any."""
    if floats is not None:
        return floats if all(float(number) == number for number in integers) else np.dtype(object)
    if max(integers) < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64 if min(integers) >= 0 else object)


def common_tensor_dtype(tensors: Sequence[Any]) -> Any:
    """PyTorch's choice, widened if it would round an integer. There are no tensors of objects."""
    import torch

    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    promoted = functools.reduce(torch.promote_types, dtypes)
    if len(dtypes) == 1 or not (promoted.is_floating_point or promoted.is_complex):
        return promoted
    integers = [tensor for tensor in tensors if not (tensor.is_floating_point() or tensor.is_complex())]
    for dtype in promoted, torch.promote_types(promoted, torch.float64):
        if all(tensor.to(dtype).tolist() == tensor.tolist() for tensor in integers):
            return dtype
    raise InvalidArgumentError(
        f"cannot batch tensors of {' and '.join(sorted(map(str, dtypes)))} without rounding integers; "
        "give them one dtype first"
    )
