"""`take` and `skip`. Failures pass through both, and count towards neither."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, Position
from raydata_stats.engine.guess import Guess
from raydata_stats.engine.history import RESHUFFLED, UNSEEDED
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY

SPLIT_REMEDY = (
    "Split before anything random, or after a shuffle(..., seed=..., reshuffle_each_iteration=False), and "
    "shuffle each side afterwards. list_files and from_source take shuffle=False"
)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Cut(Operator):
    count: int
    """Negative for all."""
    splits: bool = False
    """Whether another cut gives the rest of the same data."""

    @property
    def detail(self) -> str:
        return str(self.count)

    def _open(self, context: Context, position: Position | None, guess: Guess | None = None) -> Input:
        source = context.open(position, unwanted=guess)
        source.watch_marks((RESHUFFLED, UNSEEDED) if self.splits else (), self._refuse)
        return source

    def _refuse(self, *_: Any) -> None:
        raise InvalidArgumentError(
            f"take and skip split data at {self.location} to which a dataset inside an interleave or "
            "flat_map gives a new order in each epoch, so the same elements would turn up on both sides. "
            + SPLIT_REMEDY
        )


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Take(Cut):
    one_for_one = True

    @property
    def identity(self) -> str:
        return f"Take({self.count})"

    @property
    def does_nothing(self) -> bool:
        return self.count < 0

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        if self.count == 0 or (self.count > 0 and elements == INFINITE_CARDINALITY):
            return self.count
        return elements if self.count < 0 else min(elements, self.count)

    def run(self, context: Context, saved: Any) -> StageLoop:
        carried = context.carried()
        position, left = saved or (None, self.count if carried is None else carried)
        if not left:
            return
        source = self._open(context, position)
        context.saves(lambda: (source.position(), left))

        def wanted() -> int:
            return left if left > 0 else CHUNK_ELEMENTS

        for block in context.blocks(source, wanted):
            context.one_each(source, block)
            left -= len(block)
            if not left:
                return
            yield


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Skip(Cut):
    passes_unwanted = True

    spares_calls: bool = True
    """Whether the maps before it may leave out the elements that it skips."""
    input_repeats: bool = True
    """Whether its input is sure to give the same items if it is read again."""

    @property
    def identity(self) -> str:
        return f"Skip({self.count})"

    @property
    def does_nothing(self) -> bool:
        return self.count == 0

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        if self.count < 0:
            return 0
        return (
            elements
            if elements in (INFINITE_CARDINALITY, UNKNOWN_CARDINALITY)
            else max(elements - self.count, 0)
        )

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, left = saved or (None, self.count)
        source = self._open(context, position, self._guess(context, position, left))
        context.saves(lambda: (source.position(), left))
        for block in context.blocks(source):
            skipped = len(block) if left < 0 else min(left, len(block))
            left -= skipped
            context.replaced(source, skipped)
            context.one_each(source, block.slice(skipped, len(block)))
            yield

    def _guess(self, context: Context, position: Position | None, left: int) -> Guess | None:
        """Before `ignore_errors` the skipped calls are made, since those that fail do not count."""
        if left < 0:
            return None
        spares = self.spares_calls and not context.epoch_context.errors_ignored
        only_skipped = False

        def needed(outputs: Unwanted, _: int | None) -> Unwanted | None:
            nonlocal only_skipped
            if outputs.until or not left:
                elements = outputs.moved(0, left)
                return elements._replace(may_guess=self.input_repeats) if outputs.by_skip else elements
            only_skipped = True
            return Unwanted(left, by_skip=True, may_guess=self.input_repeats) if spares else None

        guess = context.sparing.guess(position, needed, lambda elements: np.maximum(elements - left, 0))
        if only_skipped:  # an unknown failure only makes it drop more items
            guess.is_safe = True
        return guess
