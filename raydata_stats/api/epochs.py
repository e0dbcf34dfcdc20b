"""Which epoch a dataset's next iterator gives."""

import functools
import operator
import sys
import types
import weakref
from collections.abc import Hashable
from contextlib import suppress
from itertools import islice
from typing import Any

from raydata_stats.driver.run import Run
from raydata_stats.engine.history import INNER_SHARD
from raydata_stats.engine.node import Node, PlannedOp
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.map import RandomMap
from raydata_stats.operators.watchers import Watcher, WithOptions

_MOST_LOOKS = 4  # in a row. More are a loop that takes each batch from a new iterator.

_Call = tuple[types.CodeType, int]
"""A function on the stack, and the offset of the instruction that it is at."""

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

    __slots__ = ("_calls", "_latest", "_looks", "_next")

    def __init__(self, node: Node) -> None:
        self._next = self._looks = 0
        self._latest: Pass | None = None
        self._calls = _calls_under_way() if node.inputs else []
        if node.inputs and _iterated and any(each in _iterated for each in node.walk()):
            tables, shapes = (
                [_iterated.get(each, {}) for each in _random_nodes(node)],
                _shapes(node, self._calls),
            )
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
            shapes = dict.fromkeys(_shapes(node, self._calls), self)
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


def _calls_under_way() -> list[_Call]:
    calls, frame = list[_Call](), sys._getframe(1).f_back
    while frame:
        calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return calls


def _shapes(node: Node, calls: list[_Call]) -> tuple[Hashable, Hashable]:
    """Two datasets are alike if they have the same stages and functions, or if the same calls built them.

    So `column("x")` and `column("y")`, where a helper derives each from one shuffle, stay in the same order.
    """
    nodes = [each for each in node.walk() if each.inputs]
    placements = [each.options.placement for each in nodes if isinstance(each, WithOptions)]
    stages = [
        each.kind if isinstance(each, Watcher) else (each.identity, _told_by(getattr(each, "function", None)))
        for each in nodes
    ]
    lines = [(each.kind, each.location, each.shard) for each in nodes]
    return ("lines", *lines, *placements, *map(_place, calls)), (*stages, *placements)


@functools.lru_cache(maxsize=1024)
def _place(call: _Call) -> Hashable:
    """The call's file, lines and columns. Its offset may change once Python has optimized the code."""
    return call[0].co_filename, next(islice(call[0].co_positions(), call[1] // 2, None), None)


def _told_by(value: Any, depth: int = 3) -> Hashable:
    """What tells one function from another: its code, and the numbers, strings and functions it holds."""
    if type(value) in (str, int, float, bool, operator.itemgetter, operator.attrgetter):
        return repr(value)
    if not depth or not callable(value) or isinstance(value, type):
        return getattr(value, "__name__", None) if isinstance(value, type) else None
    code, held = None, list[Any]()
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        held = [value.__func__]
    elif isinstance(value, types.FunctionType):
        code, held = value.__code__, list(value.__defaults__ or ())
        with suppress(ValueError):  # a variable is not set
            held += [cell.cell_contents for cell in value.__closure__ or ()]
    else:
        held = list(getattr(value, "__dict__", {}).values())
    return code, *(_told_by(each, depth - 1) for each in held)
