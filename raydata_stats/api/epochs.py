"""Which epoch a dataset's next iterator gives."""

import weakref
from collections.abc import Hashable
from typing import Any

from raydata_stats.driver.run import Run
from raydata_stats.engine.history import INNER_SHARD
from raydata_stats.engine.node import Node, PlannedOp
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.map import RandomMap
from raydata_stats.operators.watchers import Watcher, WithOptions

_MOST_LOOKS = 4  # in a row. More are a loop that takes each batch from a new iterator.

_iterated: "weakref.WeakKeyDictionary[Node, dict[Hashable, Epochs]]" = weakref.WeakKeyDictionary()
"""For each random node, the counter of the latest dataset of each shape that was derived from it and run."""


class Pass:
    """Tells whether an iterator only looked at its first element, which one rank may do alone."""

    def __init__(self, run: Run, op: PlannedOp) -> None:
        self._run = weakref.ref(run)
        self._length = op.cardinality
        self._has_ranks = bool(op.shards) or op.rank != (1, 0)
        self._was_look: bool | None = None

    def end(self) -> None:
        if self._was_look is None:
            self._was_look = self._used() in (0, 1)

    def is_look(self) -> bool:
        return self._used() == 1 if self._was_look is None else self._was_look

    def _used(self) -> int | None:
        """None if the pass counts as an epoch however little was taken."""
        if (
            (run := self._run()) is None
            or (position := run.position()).ended
            or position.used == self._length
        ):
            return None
        has_ranks = self._has_ranks or any(name.endswith(INNER_SHARD) for name in position.marks)
        return position.used if has_ranks else None


class Epochs:
    """A dataset that is derived anew for each epoch goes on from where the last one like it got to."""

    __slots__ = ("_latest", "_looks", "_next")

    def __init__(self, node: Node) -> None:
        self._next = self._looks = 0
        self._latest: Pass | None = None
        if _iterated and node.inputs and any(each in _iterated for each in node.walk()):
            tables, shapes = [_iterated.get(each, {}) for each in _random_nodes(node)], _shapes(node)
            earlier = [table[shape] for table in tables for shape in shapes if shape in table]
            if last := max(earlier, key=lambda epochs: epochs.next, default=None):
                self._next, self._looks = last.next, last._looks_so_far()

    def _looks_so_far(self) -> int:
        if self._latest is None:
            return self._looks
        return self._looks + 1 if self._latest.is_look() else 0

    @property
    def next(self) -> int:
        """Were a look to use up an epoch, the rank that took it would shard another order than the rest."""
        return self._next - bool(self._latest and 0 < self._looks_so_far() <= _MOST_LOOKS)

    def begin(self, node: Node, epoch: int, started: Pass | None) -> None:
        """`started` is None if the pass counts whatever becomes of it."""
        self._looks, self._next, self._latest = self._looks_so_far(), epoch + 1, started
        if random_nodes := _random_nodes(node):
            shapes = dict.fromkeys(_shapes(node), self)
            for each in random_nodes:
                _iterated.setdefault(each, {}).update(shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.next,)


def _restored(epoch: int) -> Epochs:
    epochs = Epochs(Node())
    epochs._next = epoch
    return epochs


def _random_nodes(node: Node) -> list[Node]:
    """The nodes that draw anew in each epoch. Failing those, the nodes whose inner datasets may draw."""
    found = [each for each in node.walk() if each.reshuffles or isinstance(each, RandomMap)]
    return found or [each for each in node.walk() if isinstance(each, Interleave)]


def _shapes(node: Node) -> tuple[Hashable, Hashable]:
    """Two datasets are alike if they have the same stages and functions, or the same lines and shards."""
    nodes = [each for each in node.walk() if each.inputs]
    placements = [each.options.placement for each in nodes if isinstance(each, WithOptions)]
    stages = [
        each.kind if isinstance(each, Watcher) else (each.identity, each.calls_function and each.location)
        for each in nodes
    ]
    lines = [(each.kind, each.location, each.shard) for each in nodes]
    return ("lines", *lines, *placements), (*stages, *placements)
