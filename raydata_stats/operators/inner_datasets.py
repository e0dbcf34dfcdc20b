"""Opening the datasets that the function of `interleave` or `flat_map` makes of its input's elements."""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from raydata_stats.engine.begun import WHOLE
from raydata_stats.engine.checksums.pipelines import inner_checksum, inner_files_checksum
from raydata_stats.engine.checksums.values import of_scalars
from raydata_stats.engine.context import Context
from raydata_stats.engine.data.chunk import END, End, Position, as_items
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.history import CONTENT, INNER_SHARD, GeneratorChangedError, shard_as_mark
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import MOST_AT_ONCE, Node
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.operators.map import Calling
from raydata_stats.operators.rest import ItemsLeft
from raydata_stats.stats.origins import Origin


class SavedInner(NamedTuple):
    outer_at: Position
    position: tuple[Any, ...]
    """A plain tuple, so that the failure log does not take it for the position of the stage's own input."""
    facts: Mapping[str, str]
    checksums: Any
    """The checksums of the dataset and of its files. Either is None if it is not known."""


@dataclass(eq=False, repr=False)
class Inner:
    outer_at: Position
    """The position of the input element that the dataset was made from."""
    source: Input
    checksum: int
    node: Node

    @cached_property
    def files_checksum(self) -> int | None:
        return inner_files_checksum(self.node)

    def saved(self) -> SavedInner:
        position, checksums = tuple(self.source.position()), (self.checksum, self.files_checksum)
        return SavedInner(self.outer_at, position, self.source.facts, checksums)


class _SmallInner(Inner):
    """A dataset that has been read whole, after which its file may have been used again.

    Most such datasets end before the next savepoint, so `outer_at` is found only when it is saved.
    """

    def __init__(self, outer_positions: Callable[[int], Position], number: int, source: Input) -> None:
        self.source = source
        self._outer_positions: Callable[[int], Position] | None = outer_positions
        self._number = number

    def saved(self) -> SavedInner:
        if self._outer_positions is not None:
            self.outer_at, self._outer_positions = self._outer_positions(self._number), None
        return SavedInner(self.outer_at, tuple(self.source.position()), self.source.facts, (0, None))


class InnerDatasets:
    """One for each item of `outer`, which it reads but does not use.

    In parallel, it opens a cycle ahead, and more while threads would be idle. Otherwise it calls ahead only
    past datasets that it has read whole, since a function may reuse for its next dataset what the last one
    reads, such as a temporary file.
    """

    def __init__(
        self, context: Context, call: CallSpec, outer: Input, cycle_length: int, checksum: int | None
    ) -> None:
        self.checksum = checksum
        """The checksum of the datasets used so far, which a replay must make again. None if not known."""
        self.outer = outer
        self.ended = outer.ended
        self._context = context
        self._ahead = cycle_length if context.is_parallel else 0
        self._small = small = context.small_datasets()
        if small:
            call = replace(call, after_call=_adapting(context, small.read))
        self._results = context.mapped(outer, call, most=MOST_AT_ONCE if small else 1)
        self._opened: deque[Inner | Failure | End] = deque()
        self._number = outer.count
        # For each item that has been called on and not used:
        self._checksums: deque[int] = deque()
        self._shards: deque[int | None] = deque()
        context.follow_outer(outer)
        context.mark_items(outer, CONTENT, lambda count: [self._checksum_after_next() for _ in range(count)])
        context.mark_items(outer, INNER_SHARD, lambda count: [self._shards.popleft() for _ in range(count)])

    def _checksum_after_next(self) -> int | None:
        if not (own := self._checksums.popleft()) or self.checksum is None:
            return None
        self.checksum = of_scalars(own, self.checksum)
        return self.checksum

    def _shard_of(self, node: Node) -> int | None:
        if not node.inputs and node.sharding is None:
            return None
        given = [each.sharding for each in node.walk() if each.sharding and each.sharding.given]
        rank = self._context.op.rank or (1, 0)
        return shard_as_mark(rank if each.auto else each.shard for each in given) if given else None

    def next(self, wait: bool) -> Inner | Failure | End | None:
        """None if the next is not ready."""
        if not self._opened:
            with nullcontext() if wait else self._context.without_waiting():
                if not self._open_next():
                    return None
        opened = self._opened.popleft()
        self.ended = opened is END
        self.open_ahead()
        return opened

    def open_ahead(self) -> None:
        if self._ahead and not self.ended:
            with self._context.without_waiting():
                while (len(self._opened) < self._ahead or self._context.wants_inner) and self._open_next():
                    pass

    def _open_next(self) -> bool:
        if self._opened and self._opened[-1] is END:
            return False
        if (result := next(self._results, None)) is None:
            self._opened.append(END)
        elif not result.made:
            return False
        else:
            small = self._small.take(self._context.epoch_context.path, self._number) if self._small else []
            outer_positions = self.outer.positions()
            self._opened += [
                _SmallInner(outer_positions, number, source)
                for number, source in enumerate(small, self._number)
            ]
            self._checksums += [0] * len(small)
            self._shards += [None] * len(small)
            self._number += len(small)
            for made in as_items([result.made])[0][len(small) :]:
                (members,) = self.outer.members(self._number, 1)
                opened = _opened(self._context, made, outer_positions(self._number), members, None, None)
                self._opened.append(opened)
                self._checksums.append(opened.checksum if isinstance(opened, Inner) else 0)
                self._shards.append(self._shard_of(made._node) if isinstance(opened, Inner) else None)
                self._number += 1
        return True

    def close(self) -> None:
        self._results.close()
        if self._small:
            self._small.close()


def _adapting(context: Context, read: Callable[[list[Any]], bool]) -> Callable[[list[Any]], bool]:
    def adapt_and_read(results: list[Any]) -> bool:
        _adapted(context, results[-1])
        return read(results)

    return adapt_and_read if getattr(context.op.node, "adapt_inner", None) else read


def _adapted(context: Context, made: Any) -> Any:
    adapt = getattr(context.op.node, "adapt_inner", None)
    if adapt and isinstance(node := getattr(made, "_node", None), Node):
        adapt(node)
    return made


def _opened(
    context: Context, made: Any, outer_at: Position, members: tuple[Origin, ...], position: Any, facts: Any
) -> Inner | Failure:
    if isinstance(made, Failure):
        return made
    node: Any = getattr(_adapted(context, made), "_node", None)
    # Before it is opened, since a thread may then run its functions.
    checksum = inner_checksum(node, cast(Calling, context.op.node).function) if isinstance(node, Node) else 0
    if isinstance(node, Node) and (items := context.rest_of(members).pieces) != WHOLE.pieces:
        made = SimpleNamespace(_node=ItemsLeft(inputs=(node,), items=items))
    numbered = not getattr(context.op.node, "is_reader", False)
    try:
        source = context.open_inner(made, outer_at.used, position, facts, members, numbered)
        return Inner(outer_at, source, checksum, node)
    except (TypeError, ValueError) as error:
        return context.failure(error)


def reopened(
    context: Context, call: CallSpec, position: Position | None, saved: list[Any]
) -> Generator[None, None, tuple[Input, list[Inner | None]]]:
    """The input at `position`, and the saved datasets, made again in one replay of the input."""
    slots: list[Inner | None] = [None] * len(saved)
    filled = {index: SavedInner(*slot) for index, slot in enumerate(saved) if slot}
    outer_positions = {index: Position(*inner.outer_at) for index, inner in filled.items()}
    order = sorted(filled, key=lambda index: outer_positions[index].used)
    if position is None or not order:
        return context.open(position), slots
    unwanted = Unwanted(Position(*position).used, np.array([outer_positions[index].used for index in order]))
    outer = context.open(outer_positions[order[0]], unwanted=unwanted)
    for index in order:
        outer_at, inner = outer_positions[index], filled[index]
        made: Any = None
        members: tuple[Origin, ...] = ()
        for _ in context.replay(outer, outer_at):
            yield
        for got in context.replay(outer, Position(outer_at.used + 1, None, 0, False)):
            if got:
                (members,) = outer.members(outer_at.used, 1)
                made = (
                    got if isinstance(got, Failure) else as_items(context.call_again(call, got).parts)[0][0]
                )
            yield
        if isinstance(
            opened := _opened(context, made, outer_at, members, inner.position, inner.facts), Failure
        ):
            raise opened.error
        checksums = zip(inner.checksums, (opened.checksum, opened.files_checksum), strict=True)
        if context.strict_replay and any(before not in (None, now) for before, now in checksums):
            raise GeneratorChangedError.of(context.op.label)
        slots[index] = opened
    if (until := Position(*position)).ended:
        outer.close()
        return context.open(until), slots
    for _ in context.replay(outer, until):
        yield
    return outer, slots
