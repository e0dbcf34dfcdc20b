"""A column whose large parts are not copied together until someone needs them so."""

import math
import pickle
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from raydata_stats.engine.blocks.array import Array
from raydata_stats.engine.gathered import Gathered
from raydata_stats.engine.pickling import Deferred
from raydata_stats.engine.values import read_only

LARGE_BYTES = 32 << 10
_APART_BYTES = 1 << 20


class Pieces(Array):
    """An `Array` of this `shape`, whose values are those of `pieces` laid end to end.

    It is sent as its pieces, which then often arrive end to end, and so are joined at no cost. Pieces that
    lie in shared memory are not even copied on their way.
    """

    __slots__ = ("_pieces", "_shape")

    def __init__(self, pieces: list[np.ndarray], shape: tuple[int, ...], row_type: str) -> None:
        self._pieces = pieces
        self._shape = shape
        self.row_type = row_type

    def __getattr__(self, name: str) -> Any:
        if name != "values":
            raise AttributeError(name)
        self.values = self._gathered().joined().view(self.dtype).reshape(self._shape)
        self._pieces = [self.values]
        return self.values

    def __len__(self) -> int:
        return self._shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (list(map(np.ascontiguousarray, self._pieces)), self._shape, self.row_type)

    def reduced_for_sending(self) -> tuple[Any, ...]:
        """Small pieces go as one buffer. Large ones may lie in shared memory already, and so go apart."""
        if max([piece.nbytes for piece in self._pieces]) >= _APART_BYTES:
            return self.__reduce__()
        buffer = pickle.PickleBuffer(self._gathered())
        return Array, (Deferred(np.ndarray, self._shape, self.dtype, buffer), self.row_type)

    def _gathered(self) -> Gathered:
        return Gathered(self._pieces, math.prod(self._shape) * self.dtype.itemsize)

    @property
    def dtype(self) -> np.dtype:
        return self._pieces[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def reshaped(self, shape: tuple[int, ...]) -> Self:
        return type(self)(self._pieces, shape, self.row_type)

    def rows(self) -> list[Any]:
        """A row of several pieces is put together in memory of its own, which saves copying it out again."""
        if not 1 < len(self) < len(self._pieces):
            return super().rows()
        return [self.slice(index, index + 1).rows()[0] for index in range(len(self))]

    def slice(self, start: int, stop: int) -> Any:
        if stop - start == len(self):
            return self
        row = math.prod(self._shape[1:])
        first, last, kept = start * row, stop * row, []
        for piece in self._pieces:
            size = piece.size
            if first <= 0 < size <= last:
                kept.append(piece)
            elif first < size and last > 0 and first < last:
                kept.append(piece.reshape(-1)[max(first, 0) : last])
            first, last = first - size, last - size
        if len(kept) == 1 < len(self._pieces):  # it is not copied together, and may be a user's own array
            kept = [read_only(kept[0])]
        shape = (stop - start, *self._shape[1:])
        return end_to_end(kept or [np.empty(0, self.dtype)], shape, self.row_type)


def end_to_end(pieces: Sequence[np.ndarray], shape: tuple[int, ...], row_type: str) -> Array:
    """The pieces, which have one dtype, as one column. Small ones are copied together at once."""
    if len(pieces) == 1:
        return Array(pieces[0].reshape(shape), row_type)
    whole = Pieces(list(pieces), shape, row_type)
    return whole if whole.nbytes >= LARGE_BYTES * len(pieces) else Array(whole.values, row_type)


def joined_lazily(blocks: Sequence[Array]) -> Array:
    pieces = [piece for b in blocks for piece in (b._pieces if isinstance(b, Pieces) else [b.values])]
    return end_to_end(pieces, (sum(map(len, blocks)), *blocks[0].shape[1:]), blocks[0].row_type)


def _received(pieces: list[np.ndarray], shape: tuple[int, ...], row_type: str) -> Array:
    memory = _memory_of(pieces[0])
    first = end = pieces[0].ctypes.data
    for piece in pieces:
        if piece.ctypes.data != end or _memory_of(piece) is not memory:
            return end_to_end(pieces, shape, row_type)
        end += piece.nbytes
    return Array(np.ndarray(shape, pieces[0].dtype, memory, first - memory.ctypes.data), row_type)


def _memory_of(array: np.ndarray) -> np.ndarray:
    """The array that it is a view of."""
    while isinstance(base := array.base.obj if type(array.base) is memoryview else array.base, np.ndarray):
        array = base
    return array
