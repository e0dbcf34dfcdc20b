"""`shuffle`."""

import sys
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY, Block, Slots, concatenate, integers
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.guess import Guess
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.operators.origin_slots import OriginSlots
from raydata_stats.operators.seekable_rng import SeekableRng
from raydata_stats.options import UNKNOWN_CARDINALITY
from raydata_stats.stats.origins import Origins, concatenated
from raydata_stats.stats.traits import Trait

_PLAYED_AT_ONCE = 1 << 20
_MOST_GUESSED = 1 << 24  # a larger buffer is probably meant to take all of an input of unknown length


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shuffle(Operator):
    traits = frozenset({Trait.SHUFFLES, Trait.UNCACHEABLE})
    holds_elements = True

    passes_unwanted = True

    buffer_size: int
    seed: int | None
    reshuffle: bool
    drawn_seed: int
    """Stands in for a missing seed where every epoch must have the same order."""

    @property
    def detail(self) -> str:
        return str(self.buffer_size)

    @property
    def identity(self) -> str:
        return f"Shuffle({self.buffer_size}, seed={self.seed}, reshuffle_each_iteration={self.reshuffle})"

    @property
    def unseeded(self) -> bool:
        return self.seed is None

    @property
    def reshuffles(self) -> bool:
        return self.reshuffle and self.buffer_size > 1

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def unbatched_cardinality(self) -> int:
        return self.inputs[0].unbatched_cardinality()

    def initial_fact(self) -> str | None:
        return str(self.drawn_seed) if self.seed is None and not self.reshuffle else None

    def run(self, context: Context, saved: Any) -> StageLoop:
        fact = context.epoch_context.facts.get(context.op.id)
        rng = SeekableRng(context.entropy(int(fact) if fact else self.seed, self.reshuffle))
        buffer = _Buffer(self.buffer_size, max(context.op.cardinality, 0), rng)
        anchor, buffer.taken, position, drained = saved or (None, 0, None, 0)
        source = context.open(anchor, unwanted=buffer.guess(context, anchor, position))
        buffer.add_anchor(source)
        if position is not None:
            for got in context.replay(source, Position(*position)):
                if isinstance(got, Block) and got:
                    buffer.exchange(got, source.origins(source.count - len(got), len(got)))
                    buffer.add_anchor(source)
                yield
        context.saves(lambda: (*buffer.anchor(source), source.position(), drained))
        spared = source.epoch_context.unwanted
        for block in context.blocks(source, lambda: max(buffer.missing, 0) + context.room):
            if block:
                if spared and source.count > spared.until + 1:
                    spared = None
                    buffer.slots.repack(block)
                released, origins = buffer.exchange(block, source.origins(source.count, len(block)))
                if len(released) < len(block):
                    context.replaced(source, len(block) - len(released))
                context.exchanged(source, released, origins)
            yield
        rest = buffer.rest(buffer.taken)
        while len(places := rest[drained : drained + context.room]):
            context.emit(buffer.slots.take(places), buffer.origins.take(places))
            drained += len(places)
            yield


def shuffled_numbers(count: int, buffer_size: int, entropy: tuple[int, ...]) -> np.ndarray:
    """The order in which a shuffle gives so many elements."""
    buffer = _Buffer(buffer_size, count, SeekableRng(entropy))
    released, _ = buffer.exchange(integers(range(count)), None)
    return np.array([*released.rows(), *buffer.slots.take(buffer.rest(count)).rows()], np.int64)


class _Anchor(NamedTuple):
    """A position of the input from which a replay could start, and the number of the element there."""

    position: Position
    number: int


class _Buffer:
    """The buffer. Where element n of the input lands depends only on n, so replaying the input refills it.

    The element that completes the buffer releases the first output. Each later one fills the hole that the
    last output left, and releases the next.
    """

    def __init__(self, size: int, expected: int, rng: SeekableRng) -> None:
        self.taken = 0
        self.slots = Slots(size, expected)
        self.origins = OriginSlots(size)
        self._size = size
        self._rng = rng
        self._born = np.zeros(0, np.int64)  # each slot's element's number, once any slot is overwritten
        self._anchors: deque[_Anchor] = deque()

    @property
    def missing(self) -> int:
        """How many more elements release nothing."""
        return self._size - 1 - self.taken

    def exchange(self, block: Block, origins: Origins | None) -> tuple[Block, Origins | None]:
        """Takes the next elements, and returns those they release."""
        size, slots, first = self._size, self.slots, self.taken
        self.taken += len(block)
        if filling := min(max(size - first, 0), len(block)):
            slots.pad(first, block)
            slots.append(block.slice(0, filling))
            self.origins.append(first, origins and origins.slice(0, filling), filling)
            origins = origins and origins.slice(filling, len(block))
            block, first = block.slice(filling, len(block)), first + filling
        if self.taken < size:
            return EMPTY, None
        # Element i of the block lands in slot `holes[i]`, and releases what slot `holes[i + 1]` then holds.
        holes = self._rng.below(size, first - size, len(block) + 1)
        skipped = 0 if filling else 1  # what the first hole held was released before
        slots.pad(size, block)
        released, their_origins = slots.take(holes[skipped:]), self.origins.take(holes[skipped:])
        earlier, later = _repeats(holes)
        if len(later):  # those release elements of this very block
            places = np.arange(len(released))
            places[later - skipped] = len(released) + earlier
            both = concatenated([(their_origins, len(released)), (origins, len(block))])
            their_origins = both and both.take(places)
            released = concatenate([released, block]).take(places)
        if block:
            self._born = self._born if len(self._born) else np.arange(size)
            self._born[holes[:-1]] = np.arange(first, self.taken)
            slots.put(holes[:-1], block)
            self.origins.put(holes[:-1], origins)
        return released, their_origins

    def rest(self, taken: int) -> np.ndarray:
        """The slots that are filled at the input's end, shuffled."""
        released = self._released(taken)
        order = self._rng.permutation(released, min(taken, self._size - 1))
        if released:
            order += order >= self._rng.below(self._size, released - 1, 1)
        return order

    def _released(self, taken: int) -> int:
        return max(taken - self._size + 1, 0)

    def guess(self, context: Context, anchor: Position | None, position: Position | None) -> Guess:
        """For the input from `anchor` on, which the savepoint had read up to `position`."""
        first, last = Position(*anchor or START).used, Position(*position or START)
        before = self._released(self.taken)
        cardinality = UNKNOWN_CARDINALITY if context.is_carried_over else context.op.cardinality
        return context.sparing.guess(
            anchor,
            self._needed,
            lambda elements: np.maximum(elements + (self.taken - self._size + 1), 0) - before,
            before + first - self.taken,  # every failure before the anchor has been passed on
            last.used - 1 if last.ended else cardinality if cardinality >= 0 else None,
            length_matters=True,
        )

    def _needed(self, outputs: Unwanted, left: int | None) -> Unwanted | None:
        """Runs the buffer on the elements' numbers alone, for the outputs below `outputs.until`."""
        size, outputs = self._size, outputs.moved(0, self._released(self.taken))
        taken = min(outputs.until + size - 1, sys.maxsize if left is None else self.taken + left)
        if not outputs.until or taken < self.taken or (left is None and size > _MOST_GUESSED):
            return None
        born, wanted, released = np.arange(min(size, taken)), [], self._released(taken)
        for first in range(max(self.taken - size, 0), released, _PLAYED_AT_ONCE):
            holes = self._rng.below(size, first, min(released - first, _PLAYED_AT_ONCE))
            if (mask := outputs.are_wanted(first, first + len(holes))).any():
                numbers, (earlier, later) = born[holes], _repeats(holes)
                numbers[later] = size + first + earlier
                wanted.append(numbers[mask])
            born[holes] = np.arange(size + first, size + first + len(holes))
        if outputs.until > released:
            born = born[self.rest(taken)]
            born = born[outputs.are_wanted(released, released + len(born))]
        numbers = np.sort(np.concatenate([*wanted, born[born < taken]]))
        return outputs._replace(until=taken, wanted=numbers).moved(self.taken, 0)

    def add_anchor(self, source: Input) -> None:
        if not self._anchors or self._anchors[-1].number < self.taken:
            self._anchors.append(_Anchor(source.position(), self.taken))

    def anchor(self, source: Input) -> _Anchor:
        """The last that is at or before the oldest element held."""
        self.add_anchor(source)
        oldest = self._born.min() if len(self._born) else 0
        while len(self._anchors) > 1 and self._anchors[1].number <= oldest:
            self._anchors.popleft()
        return self._anchors[0]


def _repeats(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each number that has come before: the index at which it last came, and its own."""
    bits = len(numbers).bit_length()
    keys = np.sort(numbers << bits | np.arange(len(numbers)))
    (again,) = (keys[1:] >> bits == keys[:-1] >> bits).nonzero()
    indices = keys & (1 << bits) - 1
    return indices[again], indices[again + 1]
