"""The end of an inner dataset of which other ranks have delivered some items."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, End
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.operators.take import Take


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ItemsLeft(Operator):
    internal = True

    items: tuple[range, ...]
    """The numbers of the input's items to pass on. Failures count as items."""

    def run(self, context: Context, saved: Any) -> StageLoop:
        # A `take` counts only the elements that did not fail, which a spared call does not tell.
        spares = not any(isinstance(each.node, Take) for each in context.op.walk())
        wanted_early = np.array([number for each in self.items[:-1] for number in each], np.int64)
        source = context.open(
            saved, unwanted=Unwanted(self.items[-1].start, wanted_early) if spares else None
        )
        context.saves(source.position)
        for wanted in self.items:
            while source.count < wanted.stop:
                is_wanted = source.count >= wanted.start
                got = source.read(
                    min((wanted.stop if is_wanted else wanted.start) - source.count, CHUNK_ELEMENTS)
                )
                if isinstance(got, End):
                    context.finish(source)
                    return
                if is_wanted:
                    context.one_each(source, got)
                else:
                    context.replaced(source, len(got))
                yield
