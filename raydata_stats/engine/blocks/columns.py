"""Tuples and dicts, held as a block for each of their parts."""

import functools
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np
import optree

from raydata_stats.engine.blocks.array import Array
from raydata_stats.engine.blocks.block import Block, Objects
from raydata_stats.engine.pickling import Deferred, dumps
from raydata_stats.stats.run_length import Numbers, added

_SMALL_COLUMN_BYTES = 256 << 10


class Columns(Block):
    """`kind` is `dict`, with `keys`, or `tuple` or a named tuple's class. There is at least one column."""

    __slots__ = ("columns", "keys", "kind")

    def __init__(self, kind: Any, keys: tuple[Any, ...], columns: Sequence[Block]) -> None:
        self.kind = kind
        self.keys = keys
        self.columns = columns

    @classmethod
    def named(cls, columns: dict[Any, Block]) -> Self:
        return cls(dict, tuple(columns), list(columns.values()))

    def __len__(self) -> int:
        return len(self.columns[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """Small columns that are alike travel as one array, since each array has a cost of its own."""
        kind = self.kind if self.kind in (dict, tuple) else Deferred(pickle.loads, dumps(self.kind))
        alike: dict[Hashable, list[int]] = {}
        for index, column in enumerate(self.columns):
            if type(column) is Array and column.values.nbytes < _SMALL_COLUMN_BYTES:
                alike.setdefault(column.layout, []).append(index)
        columns: list[Any] = list(self.columns)
        stacks = []
        for indices in alike.values():
            if len(indices) > 1:
                first = columns[indices[0]]
                values = np.array([columns[index].values for index in indices], first.values.dtype)
                stacks.append((indices, values, first.row_type))
                for index in indices:
                    columns[index] = None
        return _unstacked, (kind, self.keys, columns, stacks)

    def with_columns(self, columns: Sequence[Block]) -> Self:
        return type(self)(self.kind, self.keys, columns)

    def changed(self, change: Callable[[Block], Block]) -> Self:
        return self.with_columns(list(map(change, self.columns)))

    def slice(self, start: int, stop: int) -> Self:
        if stop - start == len(self):
            return self
        return self.with_columns([column.slice(start, stop) for column in self.columns])

    def take(self, indices: np.ndarray) -> Self:
        return self.with_columns([column.take(indices) for column in self.columns])

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        across = zip(*[block.columns for block in blocks], strict=True)
        return blocks[0].with_columns([parts[0].joined(parts) for parts in across])

    def rows(self) -> list[Any]:
        return self._assembled([column.rows() for column in self.columns])

    def picklable_rows(self) -> list[Any]:
        return self._assembled([column.picklable_rows() for column in self.columns])

    def _assembled(self, columns: list[list[Any]]) -> list[Any]:
        rows, keys = zip(*columns, strict=True), self.keys
        if self.kind is dict:
            return [dict(zip(keys, row)) for row in rows]  # noqa: B905  (the keyword makes zip slow)
        return list(rows if self.kind is tuple else map(self.kind._make, rows))

    def detached(self) -> Self:
        return self.with_columns([column.detached() for column in self.columns])

    def sizes(self) -> Numbers:
        return functools.reduce(added, [column.sizes() for column in self.columns])

    @property
    def nbytes(self) -> int:
        return sum([column.nbytes for column in self.columns])

    @property
    def layout(self) -> Hashable:
        return self.kind, self.keys, *[column.layout for column in self.columns]

    @property
    def boxed(self) -> bool:
        return any([column.boxed for column in self.columns])

    @property
    def immutable(self) -> bool:
        return self.kind is tuple and all(column.immutable for column in self.columns)


def _unstacked(kind: Any, keys: tuple[Any, ...], columns: list[Any], stacks: list[Any]) -> Columns:
    for indices, values, row_type in stacks:
        for index, column in zip(indices, values, strict=True):
            columns[index] = Array(column, row_type)
    return Columns(kind, keys, columns)


def is_plain_tuple(kind: type) -> bool:
    """Whether its parts are all there is to an instance, as for `tuple` and for named tuples."""
    return kind is tuple or (optree.is_namedtuple_class(kind) and not kind.__dictoffset__)


def zipped(structure: optree.PyTreeSpec, leaves: Sequence[Block]) -> Block:
    """Elements of this structure, each leaf taken from its own block."""
    block = _nested(structure.unflatten(leaves))
    if block is None:
        return Objects(list(map(structure.unflatten, zip(*[leaf.rows() for leaf in leaves], strict=True))))
    return block


def _nested(blocks: Any) -> Block | None:
    if isinstance(blocks, Block):
        return blocks
    kind = type(blocks)
    if not blocks or not (kind is dict or is_plain_tuple(kind)):
        return None
    columns: list[Any] = list(map(_nested, blocks.values() if kind is dict else blocks))
    return None if None in columns else Columns(kind, tuple(blocks) if kind is dict else (), columns)
