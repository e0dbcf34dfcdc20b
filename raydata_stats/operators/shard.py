"""`shard`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.errors import InvalidArgumentError

UNSEEDED_SHARD = (
    "has no seed, so each rank would shard a different order and elements would be repeated and lost. Give "
    "it a seed, the same on every rank"
)
EMPTY_SHARD_REMEDY = (
    "Give every shard a file, or pass the paths to a reader with shard=, which deals out the records of too "
    "few files"
)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shard(Operator):
    passes_unwanted = True

    refused_marks: tuple[str, ...] = ()
    """The marks by which an earlier stage says that its inner datasets differ from rank to rank."""

    @property
    def num_shards(self) -> int:
        return self.shard[0]

    @property
    def index(self) -> int:
        return self.shard[1]

    @property
    def detail(self) -> str:
        return f"{self.num_shards}, {self.index}"

    @property
    def identity(self) -> str:
        return f"Shard({self.num_shards}, {self.index})"

    @property
    def does_nothing(self) -> bool:
        return self.num_shards == 1

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        return elements if elements < 0 else len(range(self.index, elements, self.num_shards))

    def run(self, context: Context, saved: Any) -> StageLoop:
        count, index = (1, 0) if context.carried() else self.shard  # a backlog is this rank's already
        position, ahead = saved or (None, index)  # elements before the next that is ours
        first = ahead

        def needed(outputs: Unwanted, _: int | None) -> Unwanted:
            until = outputs.until and outputs.until * count + first
            return outputs._replace(until=until, wanted=outputs.wanted * count + first)

        guess = context.sparing.guess(position, needed, lambda elements: -((first - elements) // count))
        source = context.open(position, unwanted=guess)
        source.watch_marks(self.refused_marks, self._refuse)
        context.saves(lambda: (source.position(), ahead))
        for block in context.blocks(source):
            context.selected(source, block, every_nth(len(block), count, ahead))
            ahead = (ahead - len(block)) % count
            yield

    def _refuse(self, *_: Any) -> None:
        raise InvalidArgumentError(
            f"a shuffle or random_map inside an interleave or flat_map before the shard at {self.location} "
            + UNSEEDED_SHARD
        )


def every_nth(length: int, n: int, first: int) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    mask[first::n] = True
    return mask
