"""Descriptions of elements, and the sparse value that variable-length features parse to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The shape and dtype of one value. `None` is an unknown size, or as the shape an unknown rank.

    The dtype is NumPy's, or `bytes` or `str` for values that are batched into object arrays.
    """

    shape: tuple[int | None, ...] | None
    dtype: Any

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any) -> None:
        sizes = None if shape is None else tuple(None if size in (None, -1) else size for size in shape)
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype if dtype is bytes or dtype is str else np.dtype(dtype))


class SparseSpec(TensorSpec):
    """The spec of a `SparseTensor`."""


@dataclass(frozen=True, init=False, eq=False)
class SparseTensor:
    """The `values` at `indices` (one row each) of an array of shape `dense_shape`."""

    indices: np.ndarray
    values: np.ndarray
    dense_shape: np.ndarray

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        shape = np.asarray(dense_shape, np.int64)
        if not isinstance(values, np.ndarray):
            values = np.array(values, object if any(isinstance(v, bytes | str) for v in values) else None)
        object.__setattr__(self, "indices", np.asarray(indices, np.int64).reshape(len(values), len(shape)))
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "dense_shape", shape)

    def to_dense(self, default_value: Any = None) -> np.ndarray:
        """The full array, with zero or `b""` (or `default_value`) where there is no value."""
        if default_value is None:
            default_value = b"" if self.values.dtype == object else 0
        dense = np.empty(tuple(self.dense_shape), self.values.dtype)
        dense.fill(default_value)
        dense[tuple(self.indices.T)] = self.values
        return dense
