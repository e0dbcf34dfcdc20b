"""`filter`."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from raydata_stats.engine.chunk import CHUNK_ELEMENTS, Chunk
from raydata_stats.engine.context import Context
from raydata_stats.engine.mapper import Mapper
from raydata_stats.engine.node import Steps
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.map import Calling
from raydata_stats.stats.ledger import TALLY, Series, running_total


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Filter(Calling):
    def run(self, context: Context, saved: Any) -> Steps:
        position, kept, dropped = saved or (None, 0, 0)
        source = context.open(position)
        context.saves(lambda: (source.position(), kept, dropped))
        name, call = context.step.name, self.call(context.step)
        for results in Mapper(context, source, call, most=CHUNK_ELEMENTS).results():
            if results.items:
                passes = _verdicts(context, results)  # failures pass too
                count, notes = len(passes), results.ledger
                owners = keeps = running_total(passes)
                drops = np.arange(count + 1) - owners
                items = source.last_read(count)
                if results.breaks:
                    passes[results.breaks] = False
                    keeps = running_total(passes)
                    passes[results.breaks] = True
                    items = items.copy()
                    for index in results.breaks:
                        items[index] = results.items[index]
                notes.add(context.key(TALLY, name, "filtered_elements"), _tally(kept, keeps))
                notes.add(context.key(TALLY, name, "dropped_elements"), _tally(dropped, drops))
                kept, dropped = kept + int(keeps[-1]), dropped + int(drops[-1])
                source.use(count, owners[:-1], notes)
                context.output.add(list(compress(items, passes.tobytes())), owners[results.breaks].tolist())
            yield
        source.use_end()


def _tally(before: int, marks: np.ndarray) -> Series:
    return Series(np.arange(before + 1, before + 1 + marks[-1]), marks)


def _verdicts(context: Context, results: Chunk) -> np.ndarray:
    """The truth of each result. One that has none becomes a failure."""
    if type(results.items[0]) is bool:
        with suppress(Exception):  # if they are all bools, as is usual, they are their own bytes
            return np.frombuffer(bytearray(results.items), np.uint8) > 0
    try:
        return np.frombuffer(bytearray(map(bool, results.items)), np.bool_)
    except Exception:
        for index, result in enumerate(results.items):
            try:
                bool(result)
            except Exception as error:
                reason = f"a filter's function must return one true or false value: {error}"
                results.items[index] = context.failure(InvalidArgumentError(reason))
                results.breaks = sorted([*results.breaks, index])
        return _verdicts(context, results)
