"""Numbered places for elements, which unlike a block can be overwritten."""

import mmap
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks.array import Array
from raydata_stats.engine.data.blocks.block import EMPTY, Block, Listed, Objects
from raydata_stats.engine.data.blocks.columns import Columns
from raydata_stats.engine.data.blocks.combining import alike
from raydata_stats.engine.data.blocks.packing import packed
from raydata_stats.engine.data.values import read_only

_FIRST_BYTES = 64 << 20  # the most that is allocated ahead, going by the size of the first elements


class Slots:
    """Holds copies, so that one element does not keep alive the buffer that it came in.

    Consecutive rows of an array that was shipped to this actor are copied only once a place is overwritten.
    Without that, a full shuffle of arrays in memory holds them twice, and takes 1.15 times as long.
    """

    def __init__(self, most: int, expected: int) -> None:
        """There will be at most `most` elements, and probably `expected`, or 0 if that is unknown."""
        self._most = most
        self._expected = expected
        self._store: Block = EMPTY
        self._filled = 0
        self._is_borrowed = True

    def __len__(self) -> int:
        return self._filled

    def append(self, block: Block) -> None:
        if self._is_borrowed and (view := _one_view(self._store if self._filled else None, block)):
            self._store, self._filled = view, len(view)
            return
        block, stop = self._fitted(block), self._filled + len(block)
        if stop > len(self._store) or self._is_borrowed:
            self._is_borrowed = False
            at_once = min(self._expected, _FIRST_BYTES * len(block) // max(block.nbytes, 8 * len(block)))
            self._store = _with_room(self._store, min(max(at_once, 4 * self._filled, stop), self._most))
        _put(self._store, slice(self._filled, stop), block)
        self._filled = stop

    def pad(self, count: int, sample: Block) -> None:
        """Adds places up to `count`. New places hold the first element of `sample`, until overwritten."""
        while (missing := count - self._filled) > 0:
            self.append(sample.take(np.zeros(min(missing, 256), np.int64)))

    def put(self, places: np.ndarray, block: Block) -> None:
        if self._is_borrowed:
            self._store, self._is_borrowed = _with_room(self._store, self._filled), False
        block = self._fitted(block)
        _put(self._store, places, block)

    def take(self, places: np.ndarray) -> Block:
        return self._store.take(places)

    def repack(self, like: Block) -> None:
        """Goes back to arrays if `like` has them, after elements of another kind have come and gone."""
        if (
            isinstance(self._store, Listed)
            and isinstance(_storable(like), Array | Columns)
            and not like.boxed
        ):
            held = packed(Objects(self._store.slice(0, self._filled).rows()))
            self._store = _with_room(_storable(held), self._filled)

    def _fitted(self, block: Block) -> Block:
        """The block in the store's layout. The store changes its layout if it has to."""
        block = _storable(block)
        if not self._filled:
            self._store = block.slice(0, 0)
        elif block.layout != self._store.layout:
            sample, fitted = alike([self._store.slice(0, 1), block])
            if sample.layout != self._store.layout:
                held = _storable(alike([self._store.slice(0, self._filled), block])[0])
                self._store = _with_room(held, self._filled)
            return _storable(fitted)
        return block


def _one_view(first: Any, second: Any) -> Block | None:
    """Both blocks uncopied, if `second` goes on in the read-only arrays where `first`, if any, ends."""
    if first is not None and first.layout != second.layout:
        return None
    if type(second) is Columns:
        earlier = first.columns if first is not None else [None] * len(second.columns)
        columns: list[Any] = list(map(_one_view, earlier, second.columns))
        return None if None in columns else second.with_columns(columns)
    if type(second) is not Array or (later := second.values).flags.writeable or not later.flags.c_contiguous:
        return None
    if first is None:
        return second if _is_shipped(later) else None
    start, whole = first.values.ctypes.data, later.base
    if whole is not first.values.base or start + first.values.nbytes != later.ctypes.data:
        return None
    if not isinstance(whole, np.ndarray) or not whole.flags.c_contiguous:
        return None
    shape = len(first) + len(second), *later.shape[1:]
    return Array(read_only(np.ndarray(shape, later.dtype, whole, start - whole.ctypes.data)), second.row_type)


def _is_shipped(array: Any) -> bool:
    """Whether the array lies in an actor's private mapping. The loop may write to any other array."""
    while type(array) is np.ndarray:
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)


def _storable(block: Block) -> Block:
    """The block, made only of arrays and lists."""
    if isinstance(block, Columns):
        return block.changed(_storable)
    if isinstance(block, Listed):
        return block.detached()
    return block if isinstance(block, Array) else Objects(block.rows())


def _with_room(block: Any, places: int) -> Block:
    if isinstance(block, Columns):
        return block.changed(lambda column: _with_room(column, places))
    if isinstance(block, Listed):
        return type(block)(block.items + [None] * (places - len(block)))
    values = np.empty((places, *block.shape[1:]), block.dtype)
    values[: len(block)] = block.values
    return Array(values, block.row_type)


def _put(store: Any, places: np.ndarray | slice, block: Any) -> None:
    if isinstance(store, Columns):
        for own, column in zip(store.columns, block.columns, strict=True):
            _put(own, places, column)
    elif isinstance(store, Array):
        store.values[places] = block.values
    elif isinstance(places, slice):
        store.items[places] = block.items
    else:
        for place, item in zip(places.tolist(), block.items, strict=True):
            store.items[place] = item
