"""What a source reads in the pass that goes on from other ranks, or from another pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.operator import StageLoop
from raydata_stats.sources.parts import Part
from raydata_stats.stats.origins import RECORD_BITS


class Backlog(NamedTuple):
    layers: list[list[Part]]
    """What was left of each earlier pass. Every rank has as many layers."""
    repeated: int = 0
    """The records that had been delivered in part, and come again whole."""

    @property
    def parts(self) -> list[Part]:
        return [part for layer in self.layers for part in layer]

    def to_plain(self) -> list[Any]:
        return [[[part.to_plain() for part in layer] for layer in self.layers], self.repeated]

    @classmethod
    def from_plain(cls, plain: Any) -> "Backlog":
        layers, repeated = plain
        return cls([list(map(Part.from_plain, layer)) for layer in layers], repeated)


def backlog_of(context: Context, saved: Any) -> list[Part] | None:
    """None in any other pass."""
    if (plain := context.carried()) is None:
        return None
    backlog = Backlog.from_plain(plain)
    if backlog.repeated and saved is None:
        context.count("records_repeated", backlog.repeated)
    return backlog.parts


def read_backlog(
    context: Context,
    parts: list[Part],
    saved: Any,
    rows: Callable[[np.ndarray], Block],
    unit: str,
    label: str = "",
    ordered: Callable[[Part, np.ndarray], np.ndarray] = lambda _, places: places,
) -> StageLoop:
    """For a source in memory. `rows` gives the elements at indices, and `ordered` the indices at places."""
    at, done = saved or (0, 0)
    context.saves(lambda: (at, done))
    progress = context.progress()
    while at < len(parts):
        (numbers,) = parts[at].ranges or [parts[at].listed]
        if some := numbers[done : done + context.room]:
            places = (
                np.arange(some.start, some.stop, some.step) if isinstance(some, range) else np.array(some)
            )
            indices = ordered(parts[at], places)
            entries = context.emit(rows(indices), context.numbered(indices, unit, label, at))
            entries.read_up_to(progress, places + ((at << RECORD_BITS) + 1))
        at, done = (at, done + len(some)) if some else (at + 1, 0)
        yield
