"""`shuffle`."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.chunk import CHUNK_ELEMENTS, End, Failure, Position
from raydata_stats.engine.context import Context
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import Node, Steps
from raydata_stats.operators.draws import Draws


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shuffle(Node):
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

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def known(self) -> str | None:
        return str(self.drawn_seed) if self.seed is None and not self.reshuffle else None

    def run(self, context: Context, saved: Any) -> Steps:
        fact = context.opening.facts.get(context.step.id)
        pool = _Pool(
            self.buffer_size, Draws(context.entropy(int(fact) if fact else self.seed, self.reshuffle))
        )
        anchor, pool.taken, position, drained = saved or (None, 0, None, 0)
        source = context.open(anchor)
        pool.mark(source)
        if position is not None:
            yield from pool.refill(source, position)
        context.saves(lambda: (*pool.anchor(source), source.position(), drained))
        for elements in context.elements(source, lambda: max(pool.missing, 0) + context.room):
            filling = max(pool.missing, 0)
            source.use(len(elements), np.maximum(np.arange(len(elements)) - filling, 0))
            context.emit(pool.exchange(elements))
            yield
        rest = pool.rest()
        while drained < len(rest):
            elements = rest[drained : drained + context.room]
            context.emit(elements)
            drained += len(elements)
            yield


class _Pool:
    """The buffer. Where element n of the input lands depends only on n, so replaying the input refills it.

    The element that completes the buffer releases the first output. Each later one fills the hole that the
    last output left, and releases the next.
    """

    def __init__(self, size: int, draws: Draws) -> None:
        self.taken = 0
        self._size = size
        self._draws = draws
        self._slots: list[Any] = []
        self._born = np.zeros(0, np.int64)  # for each slot, the number of its element
        self._marks: deque[tuple[Position, int]] = deque()

    @property
    def missing(self) -> int:
        """How many more elements release nothing."""
        return self._size - 1 - self.taken

    def exchange(self, elements: list[Any]) -> list[Any]:
        """Takes the next elements, and returns those they release."""
        size, first, slots = self._size, self.taken, self._slots
        self.taken += len(elements)
        slots.extend([None] * (min(self.taken, size) - len(slots)))
        filling = elements[: max(size - first, 0)]
        slots[first : first + len(filling)] = filling
        if self.taken < size or not elements:
            return []
        if len(self._born) < size:
            self._born = np.arange(size)
        first += len(filling)
        hole, *picks = self._draws.below(size, first - size, self.taken - first + 1)
        released = [slots[hole]] if filling else []
        self._born[[hole, *picks][:-1]] = np.arange(first, self.taken)
        for element, pick in zip(elements[len(filling) :], picks, strict=True):
            slots[hole] = element
            released.append(slots[pick])
            hole = pick
        return released

    def rest(self) -> list[Any]:
        """What is left at the input's end, shuffled."""
        slots, self._slots = self._slots, []
        released = max(self.taken - self._size + 1, 0)
        if released:
            del slots[self._draws.below(self._size, released - 1, 1)[0]]
        return [slots[index] for index in self._draws.permutation(released, len(slots)).tolist()]

    def mark(self, source: Input) -> None:
        if not self._marks or self._marks[-1][1] < self.taken:
            self._marks.append((source.position(), self.taken))

    def anchor(self, source: Input) -> tuple[Position, int]:
        """A position at or before the oldest element held, and the number of the element there."""
        self.mark(source)
        oldest = self._born.min() if len(self._born) else 0
        while len(self._marks) > 1 and self._marks[1][1] <= oldest:
            self._marks.popleft()
        return self._marks[0]

    def refill(self, source: Input, until: Position) -> Steps:
        count = until[0]
        while not source.ended and source.count < count:
            got = source.read(min(count - source.count, CHUNK_ELEMENTS))
            if isinstance(got, End):
                source.discard_end()
            elif isinstance(got, Failure):
                source.discard(1)
            elif got:
                source.discard(len(got))
                self.exchange(got)
                self.mark(source)
            yield
