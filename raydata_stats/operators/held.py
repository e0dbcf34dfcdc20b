"""Resuming an operator that holds elements which it has used. It saves their numbers, to read them again."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import Position
from raydata_stats.engine.input import Input
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.stats.origins import Origin


class Held(NamedTuple):
    element: Any
    members: tuple[Origin, ...]


def reread(
    context: Context, anchor: Position | None, position: Position | None, numbers: Iterable[int]
) -> Generator[None, None, tuple[Input, dict[int, Held]]]:
    """The input at `position`, and the elements with these numbers, none of which lies before `anchor`."""
    wanted, found = set(numbers), dict[int, Held]()
    if position is None or not wanted:
        return context.open(position), found
    source = context.open(anchor, unwanted=Unwanted(Position(*position).used, np.array(sorted(wanted))))
    for got in context.replay(source, Position(*position)):
        if isinstance(got, Block) and got:
            first = source.count - len(got)
            if here := wanted.intersection(range(first, source.count)):
                rows, members = got.rows(), source.members(first, len(got))
                found |= {number: Held(rows[number - first], members[number - first]) for number in here}
        yield
    if len(found) < len(wanted):
        raise context.changed_input()
    return source, found
