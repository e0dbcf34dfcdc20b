"""`interleave`, and `flat_map`, which is an interleave of one dataset at a time."""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY
from raydata_stats.engine.data.chunk import End
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import Node
from raydata_stats.engine.operator import StageLoop
from raydata_stats.operators.inner_datasets import Inner, InnerDatasets, reopened
from raydata_stats.operators.map import Calling
from raydata_stats.stats.traits import Trait

_WORTH_ALONE = 64  # this many elements in a row from one dataset go out as the block they came in


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Interleave(Calling):
    traits = frozenset({Trait.PARALLEL_DATASETS})
    checks_replay = True

    cycle_length: int = 1
    block_length: int = 1
    output_signature: Any = None
    adapt_inner: Callable[[Node], None] | None = None
    """Is given each dataset that the function makes, before that dataset is read."""
    is_reader: bool = False
    """Whether this reads the parts that a `FilesToRead` gives, whose records keep their own numbers."""

    @property
    def kind(self) -> str:
        return "ParallelInterleaveV2" if self.workers.kind else "Interleave"

    @property
    def identity(self) -> str:
        return (
            f"Interleave({self.detail}, cycle_length={self.cycle_length}, block_length={self.block_length})"
        )

    @property
    def reports_parallel_calls(self) -> bool:
        return bool(self.workers.kind)

    def spec(self) -> Any:
        return self.output_signature

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, slots, turn, taken, checksum = saved or (None, [None] * self.cycle_length, 0, 0, 0)
        call = self.call(context.op)
        outer, inners = yield from reopened(context, call, position, slots)
        with closing(InnerDatasets(context, call, outer, self.cycle_length, checksum)) as upcoming:
            cycle = _Cycle(context, upcoming, inners, turn, taken, self.block_length)
            context.saves(lambda: (outer.position(), *cycle.saved(), upcoming.checksum))
            while cycle.turns:
                cycle.advance()
                yield


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FlatMap(Interleave):
    traits = frozenset()

    @property
    def kind(self) -> str:
        return "FlatMap"

    @property
    def identity(self) -> str:
        return f"FlatMap({self.detail})"


class _Cycle:
    """Works out whose turn it is for as long as elements are ready, and then outputs them all in one call."""

    def __init__(
        self,
        context: Context,
        upcoming: InnerDatasets,
        slots: list[Inner | None],
        turn: int,
        taken: int,
        block_length: int,
    ) -> None:
        self.turns = deque([*range(turn, len(slots)), *range(turn)])
        """The slots in the order of their next turns. One that will never be filled again is dropped."""
        self._context = context
        self._upcoming = upcoming
        self._slots = slots
        self._taken = taken  # in the present turn
        self._block_length = block_length
        self._planned: dict[Input, _Planned] = {}
        self._picks: list[int] = []
        self._turns_to_check = 0

    def saved(self) -> tuple[list[Any], int, int]:
        return (
            [slot and slot.saved() for slot in self._slots],
            self.turns[0] if self.turns else 0,
            self._taken,
        )

    def advance(self) -> None:
        room = self._context.room_for_inner()
        while self.turns and len(self._picks) < room and self._plan_further(room - len(self._picks)):
            pass
        self._output()

    def _plan_further(self, room: int) -> bool:
        """Plans a little further. Returns whether to go on."""
        slot = self._slots[self.turns[0]]
        if slot is None:
            return self._fill()
        source = slot.source
        plan = self._planned.get(source)
        if ready := source.available - (plan.count if plan else 0):
            return self._take(source, ready, room)
        if plan is not None:
            plan.read(source)
        coming = source.peek(wait=not self._picks)
        if isinstance(coming, End):
            self._picks.append(self._plan(source).index)
            self._slots[self.turns[0]], self._taken = None, 0
            self.turns.rotate(-1)
            return True
        if isinstance(coming, Failure):
            self._output()
            self._context.one_each(source, source.read(1))
            return False
        if not coming and self._context.wants_inner:
            self._upcoming.open_ahead()
        return bool(coming) and plan is None and not self._context.chunk_is_due

    def _take(self, source: Input, ready: int, room: int) -> bool:
        alone = len(self.turns) == 1
        count = min(ready, room, ready if alone else self._block_length - self._taken)
        if count >= _WORTH_ALONE:
            self._output()
            self._context.one_each(source, source.read(count))
        elif self._whole_rounds(room):
            return True
        else:
            plan = self._plan(source)
            plan.count += count
            self._picks += [plan.index] * count
        self._taken = (self._taken + count) % self._block_length
        if not self._taken:
            self.turns.rotate(-1)
        return count < _WORTH_ALONE

    def _whole_rounds(self, room: int) -> bool:
        """Plans as many rounds of all slots as are ready. It looks once a round, which takes as long."""
        self._turns_to_check -= 1
        if self._turns_to_check > 0 or self._taken:
            return False
        self._turns_to_check, length = len(self.turns), self._block_length
        sources, rounds = [], room // (length * len(self.turns))
        for slot in map(self._slots.__getitem__, self.turns):
            plan = slot and self._planned.get(slot.source)
            if not slot or not (
                rounds := min(rounds, (slot.source.available - (plan.count if plan else 0)) // length)
            ):
                return False
            sources.append(slot.source)
        plans = list(map(self._plan, sources))
        for plan in plans:
            plan.count += rounds * length
        self._picks += [plan.index for plan in plans for _ in range(length)] * rounds
        return True

    def _fill(self) -> bool:
        """Puts the next dataset in the empty slot whose turn it is."""
        upcoming = self._upcoming
        if upcoming.ended:
            self.turns.popleft()
            self._taken = 0
            return True
        made = upcoming.next(wait=not self._picks)
        if isinstance(made, Failure):
            self._output()
            self._context.no_inner(upcoming.outer.count)
            self._context.one_each(upcoming.outer, made)
        elif made is not None:
            self._picks.append(self._plan(upcoming.outer).index)
            self._slots[self.turns[0]] = None if isinstance(made, End) else made
        return isinstance(made, Inner | End) and not self._context.chunk_is_due

    def _plan(self, source: Input) -> "_Planned":
        if (plan := self._planned.get(source)) is None:
            plan = self._planned[source] = _Planned(len(self._planned))
        return plan

    def _output(self) -> None:
        planned, picks, self._planned, self._picks = self._planned, self._picks, {}, []
        if picks:
            blocks = [plan.read(source) for source, plan in planned.items()]
            self._context.gathered(list(planned), blocks, np.array(picks))


@dataclass(slots=True)
class _Planned:
    """The elements of one input that are to go out."""

    index: int
    count: int = 0
    """How many of them are still to be read."""
    block: Any = EMPTY

    def read(self, source: Input) -> Any:
        if self.count:
            self.block, self.count = source.read(self.count), 0
        return self.block
