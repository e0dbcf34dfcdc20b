"""One column: elements that are the rows of an array."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from raydata_stats.engine.data.blocks.block import Block, Objects
from raydata_stats.engine.data.pickling import Deferred
from raydata_stats.engine.data.values import is_own, is_tensor, own_rows, read_only
from raydata_stats.stats.run_length import Numbers, constant

PYTHON, NUMPY, TENSOR, BFLOAT16 = "python", "numpy", "tensor", "bfloat16"
"""What a row is: a Python number, a NumPy value, a tensor, or a tensor whose bits are held as int16."""

_INT64 = range(-(2**63), 2**63)


class Array(Block):
    """Read-only `values` are borrowed, from a source or a cache, and are copied when rows are made."""

    __slots__ = ("row_type", "values")

    def __init__(self, values: np.ndarray, row_type: str) -> None:
        self.values = values
        self.row_type = row_type

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (np.ascontiguousarray(self.values), self.row_type)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def reshaped(self, shape: tuple[int, ...]) -> "Array":
        return Array(self.values.reshape(shape), self.row_type)

    def slice(self, start: int, stop: int) -> Any:
        return Array(self.values[start:stop], self.row_type)

    def take(self, indices: np.ndarray) -> Any:
        whole = self.values.flags.c_contiguous  # or `take` would first copy the whole array
        return Array(self.values.take(indices, 0) if whole else self.values[indices], self.row_type)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Any:
        first = blocks[0]
        return Array(np.concatenate([b.values for b in blocks], dtype=first.values.dtype), first.row_type)

    def rows(self) -> list[Any]:
        values = self.values
        if self.row_type == PYTHON:
            return values.tolist()
        if self.immutable:
            return list(values)
        if values.ndim == 1:
            values = values.copy()
            return list(values if self.row_type == NUMPY else as_tensor(values, self.row_type))
        rows = list(values) if len(values) and is_own(values[0]) else own_rows(values)
        return rows if self.row_type == NUMPY else [as_tensor(row, self.row_type) for row in rows]

    def picklable_rows(self) -> list[Any]:
        if self.row_type in (PYTHON, NUMPY):
            return self.rows()
        return [Deferred(as_tensor, self.values[row, ...], self.row_type) for row in range(len(self))]

    def detached(self) -> Any:
        return Array(read_only(self.values.copy()), self.row_type)

    def sizes(self) -> Numbers:
        return constant(
            self._row_bytes() if self.row_type != PYTHON or self.dtype.kind == "b" else 8, len(self)
        )

    def _row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return len(self) * (8 if self.row_type == PYTHON else self._row_bytes())

    @property
    def layout(self) -> Hashable:
        return self.row_type, self.dtype, self.shape[1:]

    @property
    def immutable(self) -> bool:
        return self.row_type in (PYTHON, NUMPY) and len(self.shape) == 1


def integers(numbers: range) -> Block:
    if not numbers or not all(end in _INT64 for end in (numbers[0], numbers[-1], numbers.step)):
        return Objects(list(numbers))
    values = np.arange(len(numbers), dtype=np.int64)
    if numbers.step != 1:
        values *= numbers.step  # what overflows here wraps back below
    values += numbers.start
    return Array(values, PYTHON)


def borrowed(values: Any) -> Array | None:
    """The rows of a plain array or tensor of numbers, uncopied. None for anything else."""
    plain = tensor_values(values) if is_tensor(values) else (values, NUMPY)
    if plain is None or type(plain[0]) is not np.ndarray or plain[0].dtype.kind not in "biufc":
        return None
    return Array(read_only(plain[0]), plain[1])


def as_tensor(array: np.ndarray, row_type: str) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if row_type == BFLOAT16 else tensor


def tensor_values(tensor: Any) -> tuple[np.ndarray, str] | None:
    """A tensor's memory as an array and its row type. None for a tensor that is more than CPU memory."""
    import torch

    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        return None
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy(), BFLOAT16
        return tensor.numpy(), TENSOR
    except (TypeError, RuntimeError):
        return None
