"""What every block can do, and the plainest kind: a list."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any, Self

import numpy as np

from raydata_stats.engine.data import values
from raydata_stats.engine.data.size_estimates import estimated_size
from raydata_stats.stats.run_length import Numbers


class Block:
    """Consecutive elements. A block is never changed, and its kind never shows in the rows that it gives."""

    __slots__ = ()

    def __len__(self) -> int:
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> Self:
        raise NotImplementedError

    def take(self, indices: np.ndarray) -> Self:
        raise NotImplementedError

    def select(self, mask: np.ndarray) -> Self:
        return self.take(mask.nonzero()[0])

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        """One block of several that have the same `layout`."""
        raise NotImplementedError

    def rows(self) -> list[Any]:
        """The elements. They may be written to, which never reaches a source's array or a cache.

        Writing may reach this block, so whoever hands rows to a user does not pass the block on as well,
        unless it is `immutable`.
        """
        raise NotImplementedError

    def picklable_rows(self) -> list[Any]:
        """Values that unpickle as the rows, made without importing what the rows would need."""
        return self.rows()

    def detached(self) -> Self:
        """A read-only copy that keeps no larger buffer alive. `Objects` stay as they are."""
        raise NotImplementedError

    def sizes(self) -> Numbers:
        """The bytes that `bytes_produced_stats` counts for each element."""
        return np.fromiter(map(values.size, self.rows()), np.float64, len(self))

    @property
    def nbytes(self) -> int:
        """A quick estimate of the block's size."""
        raise NotImplementedError

    @property
    def layout(self) -> Hashable:
        """Equal for blocks that can be `joined`."""
        return type(self).__name__

    @property
    def boxed(self) -> bool:
        """Whether any part of the block is a list of Python objects."""
        return False

    @property
    def immutable(self) -> bool:
        """Whether nothing can change one of the block's rows."""
        return False


class Listed(Block):
    """A block with one entry of a list for each element."""

    __slots__ = ("items",)

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def slice(self, start: int, stop: int) -> Self:
        return self if stop - start == len(self.items) else type(self)(self.items[start:stop])

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(list(map(self.items.__getitem__, indices.tolist())))

    def select(self, mask: np.ndarray) -> Self:
        return type(self)(list(compress(self.items, mask.tobytes())))

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        items: list[Any] = []
        for block in blocks:
            items += block.items
        return cls(items)

    @property
    def nbytes(self) -> int:
        items = self.items
        if items and type(items[0]) is bytes and set(map(type, items)) == {bytes}:
            return sum(map(len, items))  # records differ too much in size for a sample
        return estimated_size(items, -1)


class Objects(Listed):
    """Elements as users' functions and generators made them."""

    __slots__ = ()
    boxed = True

    def rows(self) -> list[Any]:
        return self.items

    def detached(self) -> Self:
        return self


EMPTY = Objects([])
