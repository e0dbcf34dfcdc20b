"""`filter`."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.operator import StageLoop
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.map import Calling
from raydata_stats.stats.run_length import running_total
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Filter(Calling):
    traits = frozenset({Trait.FILTERS})
    checks_replay = True

    @property
    def identity(self) -> str:
        return f"Filter({self.detail})"

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, kept, dropped = saved or (None, 0, 0)
        source = context.open(position)
        context.saves(lambda: (source.position(), kept, dropped))
        with closing(context.mapped(source, self.call(context.op), most=CHUNK_ELEMENTS)) as results:
            for given, answers in results:
                for block, mask in masks(context, given, answers):
                    if isinstance(mask, Failure):
                        context.one_each(source, mask)
                    elif block:
                        entries = context.selected(source, block, mask)
                        passed = running_total(mask)
                        kept = entries.tally("filtered_elements", passed, kept)
                        dropped = entries.tally("dropped_elements", np.arange(len(passed)) - passed, dropped)
                yield
        context.finish(source)


def masks(
    context: Context, given: Block, answers: Block | Failure
) -> list[tuple[Block, np.ndarray | Failure]]:
    """The elements with the truth of their answers. An answer that has none becomes a failure."""
    if isinstance(answers, Failure):
        return [(given, answers)]
    try:
        return [(given, _truths(answers.rows()))]
    except Exception as error:
        if len(given) == 1:
            reason = f"the predicate must return one true or false value: {error}"
            return [(given, context.failure(InvalidArgumentError(reason)))]
    ones = [(given.slice(i, i + 1), answers.slice(i, i + 1)) for i in range(len(given))]
    return [pair for one in ones for pair in masks(context, *one)]


def _truths(answers: list[Any]) -> np.ndarray:
    if answers and type(answers[0]) is bool:
        with suppress(Exception):  # if they are all bools, as is usual, they are their own bytes
            return np.frombuffer(bytearray(answers), np.uint8) > 0
    return np.frombuffer(bytearray(map(bool, answers)), np.bool_)
