"""How an operator works out which items of its input are unwanted, from its own unwanted outputs."""

from collections.abc import Callable

import numpy as np

from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.guess import Guess, add_failures, known_failures
from raydata_stats.engine.history import PASS, mark_key
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.engine.unwanted import NO_NUMBERS, Unwanted
from raydata_stats.stats.ledger import Ledger


def used_at(position: Position | None) -> int:
    return Position(*position or START).used


class Sparing:
    def __init__(self, state: StageState, epoch_context: EpochContext) -> None:
        self._state, self._history, self._path = state, epoch_context.history, epoch_context.path
        # The history has the failures that a stage's input gave it, and those that it made itself.
        self._given, self._made = f"{state.op.id}/given", f"{state.op.id}/made"

    @property
    def number(self) -> int:
        """The number of the stage's next output."""
        return self._state.sent + self._state.output.count

    @property
    def unwanted(self) -> Unwanted | None:
        """The stage's unwanted outputs. None if the stage is to make them all, or must not guess."""
        return self._state.unwanted if self._state.learned.may_guess else None

    @property
    def ahead(self) -> int:
        """How many of the next outputs, in a row, a replay will drop."""
        if (unwanted := self.unwanted) is None or unwanted.by_skip:
            return 0
        return max(int(unwanted.wanted[0] if len(unwanted.wanted) else unwanted.until) - self.number, 0)

    def one_for_one(self, position: Position | None) -> Unwanted | None:
        """The unwanted items of an input whose items from `position` on each give the next output."""
        return self._state.unwanted and self._state.unwanted.moved(self.number, used_at(position))

    def for_input(self, index: int, length_matters: bool = True) -> Guess:
        guess, op = Guess(index, self._state.learned), self._state.op
        if length_matters and op.spares_calls and not op.parent:
            key = mark_key(op, f"end of input {index} in {PASS}")
            guess.end_marked_as = key, self._path
            *path, end = self._history.marks.get(key.name, (None,))
            if guess.length is None and tuple(path) == self._path:
                guess.length = end
        return guess

    def guess(
        self,
        position: Position | None,
        needed: Callable[[Unwanted, int | None], Unwanted | None],
        made: Callable[[np.ndarray], np.ndarray] | None,
        number: int | None = None,
        length: int | None = None,
        length_matters: bool = False,
    ) -> Guess:
        """For an operator that only counts the elements of its one input.

        Both functions leave failures out, and count from `position` and from the output `number`, which is by
        default the next. `needed` turns the unwanted outputs into unwanted input elements, and is given how
        many of those are left if the `length` of the input is known. `made` says how many outputs so many
        elements give before a failure is passed on. `made` is None if failures are dropped.
        """
        guess, first, op = self.for_input(0, length_matters), used_at(position), self._state.op
        if not op.spares_calls or op.parent:
            return guess
        given, calls, own = (
            known_failures(self._history, name, self._path, first)
            for name in (self._given, op.id, self._made)
        )
        guess.listed_as = self._given, self._path
        guess.failures, guess.failed_calls = frozenset(given.tolist()), frozenset(calls.tolist())
        is_blind = made is None and not self._history.marks  # to which failures it has dropped
        if (unwanted := self.unwanted) is None or len(own) or is_blind:
            return guess
        failures = (np.union1d(given, calls) if len(calls) else given) - first
        counts = np.arange(len(failures))
        passed_on = NO_NUMBERS if made is None else made(failures - counts) + counts
        outputs = unwanted.moved(self.number if number is None else number, 0).without(passed_on)
        guess.length = length if guess.length is None else guess.length
        elements = needed(outputs, None if guess.length is None else guess.length - first - len(failures))
        if elements is not None and elements.until:
            guess.unwanted = elements.with_wanted(failures).moved(0, first)
        return guess

    def failing(self, position: int) -> None:
        """Before the operator outputs a failure that it would not make of unwanted items."""
        op = self._state.op
        if op.spares_calls and not op.parent:
            add_failures(ledger := Ledger.blank(1), self._made, self._path, [0], position)
            self._state.output.add_together([], ledger)
