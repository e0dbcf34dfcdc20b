"""Resuming an operator that holds elements which it has used. It saves their numbers, to read them again."""

from collections.abc import Generator, Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.input import Input
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.stats.origins import Origin

_MOST_GAPS = 8  # each adds a position to a checkpoint


class Held(NamedTuple):
    element: Any
    members: tuple[Origin, ...]


class Gap(NamedTuple):
    """A long stretch of the input that has no held element, and so need not be read again."""

    start: int
    marks: Mapping[str, Any]
    """Those of the input at `start`, by which the replay up to there is checked."""
    following: Position


class Anchors:
    """The input's positions just before and after each held element, for an op that may hold one long."""

    def __init__(self, least_gap: int, anchor: Position | None, gaps: Iterable[Any]) -> None:
        self._least_gap, self._positions = least_gap, [Position(*anchor or START)]
        for start, marks, following in gaps:
            self._positions += Position(start, None, 0, False, marks), Position(*following)

    def add(self, position: Position) -> None:
        if position.used > self._positions[-1].used:
            self._positions.append(position)

    def saved(self, numbers: Iterable[int], position: Position) -> tuple[Position, list[Gap]]:
        """Where to read the elements with these numbers again, if the input is at `position` now."""
        self.add(position)
        starts = np.array([each.used for each in self._positions])
        before = {*(starts.searchsorted(np.fromiter(numbers, np.int64), "right") - 1).tolist()}
        kept = sorted({*before, *(at + 1 for at in before), len(starts) - 1})
        gaps = [
            Gap(self._positions[at].used, self._positions[at].marks, self._positions[following])
            for at, following in pairwise(kept)
            if at not in before and starts[following] - starts[at] >= self._least_gap
        ]
        self._positions = [self._positions[at] for at in kept]
        longest = sorted(gaps, key=lambda gap: gap.start - gap.following.used)[:_MOST_GAPS]
        return self._positions[0], sorted(longest, key=lambda gap: gap.start)


def reread(
    context: Context,
    anchor: Position | None,
    position: Position | None,
    numbers: Iterable[int],
    gaps: Iterable[Any] = (),
) -> Generator[None, None, tuple[Input, dict[int, Held]]]:
    """The input at `position`, and the elements with these numbers, none of which lies before `anchor`."""
    wanted, found = set(numbers), dict[int, Held]()
    if position is None or not wanted:
        return context.open(position), found
    for start, marks, following in gaps:
        source = yield from _read(context, anchor, Position(start, None, 0, False, marks), wanted, found)
        source.close()
        anchor = following
    source = yield from _read(context, anchor, Position(*position), wanted, found)
    if len(found) < len(wanted):
        raise context.changed_input()
    return source, found


def _read(
    context: Context, anchor: Position | None, until: Position, wanted: set[int], found: dict[int, Held]
) -> Generator[None, None, Input]:
    numbers = np.array(sorted(number for number in wanted - found.keys() if number < until.used), np.int64)
    source = context.open(anchor, unwanted=Unwanted(until.used, numbers))
    for got in context.replay(source, until):
        if isinstance(got, Block) and got:
            first = source.count - len(got)
            if here := wanted.intersection(range(first, source.count)):
                rows, members = got.rows(), source.members(first, len(got))
                found |= {number: Held(rows[number - first], members[number - first]) for number in here}
        yield
    return source
