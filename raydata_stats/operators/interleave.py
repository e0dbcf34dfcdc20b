"""`interleave`, and `flat_map`, which is an interleave of one dataset at a time."""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.ahead import Gate
from raydata_stats.engine.calls import Call, Task
from raydata_stats.engine.chunk import Chunk, End, Failure, Position
from raydata_stats.engine.context import Context
from raydata_stats.engine.input import Input
from raydata_stats.engine.mapper import Mapper
from raydata_stats.engine.node import Steps
from raydata_stats.operators.map import Calling, note_parallel_calls
from raydata_stats.operators.weaving import WORTH_WEAVING, weave
from raydata_stats.stats.ledger import Ledger


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Interleave(Calling):
    cycle_length: int = 1
    block_length: int = 1
    output_signature: Any = None

    @property
    def kind(self) -> str:
        return "ParallelInterleaveV2" if self.workers.kind else "Interleave"

    @property
    def identity(self) -> str:
        return (
            f"Interleave({self.detail}, cycle_length={self.cycle_length}, block_length={self.block_length})"
        )

    def spec(self) -> Any:
        return self.output_signature

    def run(self, context: Context, saved: Any) -> Steps:
        position, slots, turn, taken = saved or (None, [None] * self.cycle_length, 0, 0)
        opener = _Opener(context, self.call(context.step), self.cycle_length)
        cycle: list[_Slot | None] = []
        for slot in slots:
            cycle.append((yield from opener.reopened(*slot)) if slot else None)
        outer = context.open(position)
        context.saves(lambda: (outer.position(), [slot and slot.saved() for slot in cycle], turn, taken))
        with closing(opener.upcoming(outer)) as upcoming:
            while not outer.ended or any(cycle):
                slot, made = cycle[turn], len(context.output.items)
                if slot is None and not outer.ended:
                    cycle[turn] = next(upcoming, None)
                    if cycle[turn] is not None:
                        opener.look_ahead()
                elif slot is None or isinstance(slot.source.peek(), End):
                    if slot is not None:
                        slot.source.use_end()
                    cycle[turn], turn, taken = None, (turn + 1) % len(cycle), 0
                else:
                    turn, taken = self._take(context, cycle, outer.ended, turn, taken)
                    opener.look_ahead()
                if opener.gate is not None and (count := len(context.output.items) - made):
                    context.output.annotate(notes := Ledger.blank(count))
                    note_parallel_calls(context, notes, max(opener.gate.active, 1))
                yield

    def _take(
        self, context: Context, cycle: list["_Slot | None"], last: bool, turn: int, taken: int
    ) -> tuple[int, int]:
        """Outputs what is ready, from the slot whose turn it is on. Returns the new turn."""
        order = [index % len(cycle) for index in range(turn, turn + len(cycle))]
        order = [index for index in order if cycle[index] or not last]
        sources = [slot and slot.source for slot in map(cycle.__getitem__, order)]
        source, block = sources[0], self.block_length
        assert source is not None
        ready = min(sum(source.available for source in sources if source), context.room)
        if len(order) > 1 and source.available and ready >= WORTH_WEAVING:
            count = weave(context, sources, np.arange(taken, taken + ready) // block % len(order))
        elif source.drained:
            count = 0
        else:
            got: Any = source.read(context.room if len(order) == 1 else block - taken)
            context.forward(source, got)
            count = 0 if isinstance(got, Failure) else len(got)
        blocks, taken = divmod(taken + count, block)
        return order[blocks % len(order)], taken


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FlatMap(Interleave):
    @property
    def kind(self) -> str:
        return "FlatMap"

    @property
    def identity(self) -> str:
        return f"FlatMap({self.detail})"


class _Slot(NamedTuple):
    origin: Position
    """Of the input element that the dataset was made from."""
    source: Input

    def saved(self) -> tuple[Position, Position, Any]:
        return self.origin, self.source.position(), self.source.opening.facts


class _Opener:
    """Turns input elements into open datasets. In parallel, it opens a cycle's worth ahead."""

    def __init__(self, context: Context, call: Call, cycle_length: int) -> None:
        self._context = context
        self._call = call
        self.gate = Gate(context.meter.stats) if context.meter.stats.workers else None
        self._ahead = cycle_length if self.gate else 0
        self._opened: deque[tuple[Input | Failure, Ledger]] = deque()
        self._results: Generator[Chunk, None, None] | None = None
        self._number = 0

    def _open(
        self, made: Any, number: int, position: Position | None = None, facts: Any = None
    ) -> Input | Failure:
        if isinstance(made, Failure):
            return made
        try:
            return self._context.open_inner(made, number, self.gate, position, facts)
        except (TypeError, ValueError) as error:
            return self._context.failure(error)

    def _open_next(self) -> None:
        results = next(self._results, None) if self._results else None
        if results is None:
            self._results = None
        elif results.items:
            self._opened.append((self._open(results.items[0], self._number), results.ledger))
            self._number += 1

    def look_ahead(self) -> None:
        with self._context.without_waiting():
            while self._results and len(self._opened) < self._ahead:
                before = len(self._opened)
                self._open_next()
                if len(self._opened) == before:
                    return

    def upcoming(self, outer: Input) -> Generator[_Slot | None, None, None]:
        """Each input element's slot, using the element; None where it is not ready, or is a failure."""
        self._number = outer.count
        with closing(Mapper(self._context, outer, self._call, most=1).results()) as self._results:
            while self._results or self._opened:
                if not self._opened:
                    self._open_next()
                if self._opened:
                    (opened, notes), origin = self._opened.popleft(), outer.position()
                    outer.use(1, 0, notes)
                    if isinstance(opened, Input):
                        yield _Slot(origin, opened)
                        continue
                    self._context.emit(opened)
                yield None
        outer.use_end()

    def reopened(self, origin: Position, position: Position, facts: Any) -> Generator[None, None, _Slot]:
        """Makes a saved slot's dataset again, from its input element."""
        outer = self._context.open(origin)
        while not (got := outer.read(1)):
            yield
        outer.close()
        made = self._context.caller(self._call).call(Task(got)).items[0] if isinstance(got, list) else got
        opened = self._open(made, origin[0], position, facts)
        if isinstance(opened, Failure):
            raise opened.error
        return _Slot(origin, opened)
