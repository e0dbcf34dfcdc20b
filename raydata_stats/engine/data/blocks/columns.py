"""Tuples and dicts, held as a block for each of their parts."""

import functools
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import optree

from raydata_stats.engine.data.blocks.array import NUMPY, Array
from raydata_stats.engine.data.blocks.block import Block, Objects
from raydata_stats.engine.data.pickling import Deferred, dumps
from raydata_stats.engine.data.values import is_plain_tuple, own_rows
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
                stacks.append(_Stack(indices, values, first.row_type))
                for index in indices:
                    columns[index] = None
        return _reduced(self.kind, self.keys, {i: c for i, c in enumerate(columns) if c is not None}, stacks)

    def with_columns(self, columns: Sequence[Block]) -> Any:
        return Columns(self.kind, self.keys, columns)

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


class _Stack(NamedTuple):
    """Columns that are alike, with `values[i]` for the column `indices[i]`."""

    indices: list[int]
    values: np.ndarray
    row_type: str


class Stacked(Columns):
    """`Columns` as they arrive from another process. Passing them on takes no work for each column.

    Without stacking, batches of a Parquet file of 200 columns take about 1.2 times the CPU time on actors.
    """

    __slots__ = ("_others", "_stacks")

    def __init__(
        self, kind: Any, keys: tuple[Any, ...], others: dict[int, Block], stacks: list[_Stack]
    ) -> None:
        self.kind, self.keys, self._others, self._stacks = kind, keys, others, stacks

    def __getattr__(self, name: str) -> Any:
        if name != "columns":
            raise AttributeError(name)
        found = self._others.copy()
        for indices, values, row_type in self._stacks:
            found.update(zip(indices, [Array(column, row_type) for column in values], strict=True))
        self.columns = [found[index] for index in range(len(found))]
        return self.columns

    def __len__(self) -> int:
        return self._stacks[0].values.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        stacks = [stack._replace(values=np.ascontiguousarray(stack.values)) for stack in self._stacks]
        return _reduced(self.kind, self.keys, self._others, stacks)

    def slice(self, start: int, stop: int) -> Self:
        if stop - start == len(self):
            return self
        others = {index: column.slice(start, stop) for index, column in self._others.items()}
        stacks = [_Stack(indices, values[:, start:stop], kind) for indices, values, kind in self._stacks]
        return type(self)(self.kind, self.keys, others, stacks)

    def rows(self) -> list[Any]:
        found = {index: column.rows() for index, column in self._others.items()}
        for indices, values, row_type in self._stacks:
            if row_type == NUMPY and values.ndim > 2:
                found.update(zip(indices, map(own_rows, values), strict=True))
            else:
                found.update(zip(indices, [Array(column, row_type).rows() for column in values], strict=True))
        return self._assembled([found[index] for index in range(len(found))])

    @property
    def nbytes(self) -> int:
        stacked = [len(values) * Array(values[0], row_type).nbytes for _, values, row_type in self._stacks]
        return sum(stacked) + sum([column.nbytes for column in self._others.values()])

    @property
    def boxed(self) -> bool:
        return any([column.boxed for column in self._others.values()])


def _reduced(
    kind: Any, keys: tuple[Any, ...], others: dict[int, Block], stacks: list[_Stack]
) -> tuple[Any, ...]:
    kind = kind if kind in (dict, tuple) else Deferred(pickle.loads, dumps(kind))
    return (
        (Stacked, (kind, keys, others, stacks)) if stacks else (Columns, (kind, keys, list(others.values())))
    )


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
