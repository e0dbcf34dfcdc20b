"""`from_source`: a list of indices, and a map that looks each one up."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.blocks import PYTHON, Array, integers
from raydata_stats.engine.context import Context
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.values import detached
from raydata_stats.operators.map import Map
from raydata_stats.operators.seekable_rng import SeekableRng
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Indices(Operator):
    traits = frozenset({Trait.RUNS_DOWNSTREAM})
    internal = True

    length: int
    shuffle: bool
    seed: int | None

    @property
    def identity(self) -> str:
        return f"Indices({self.length}, shuffle={self.shuffle}, seed={self.seed}, shard={self.shard})"

    @property
    def unseeded(self) -> bool:
        return self.shuffle and self.seed is None

    @property
    def reshuffles(self) -> bool:
        return self.shuffle

    def cardinality(self) -> int:
        return len(range(self.shard[1], self.length, self.shard[0]))

    def run(self, context: Context, saved: Any) -> StageLoop:
        done = saved or 0
        context.saves(lambda: done)
        order = (
            SeekableRng(context.entropy(self.seed)).permutation(0, self.length)
            if self.shuffle
            else range(self.length)
        )
        order = order[self.shard[1] :: self.shard[0]]
        while len(indices := order[done : done + context.room]):
            context.emit(Array(indices, PYTHON) if isinstance(indices, np.ndarray) else integers(indices))
            done += len(indices)
            yield


def look_up(source: Any, index: int) -> Any:
    return detached(source[index])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Lookup(Map):
    source_type: str

    @property
    def kind(self) -> str:
        return "Source"

    @property
    def detail(self) -> str:
        return self.source_type

    @property
    def identity(self) -> str:
        return f"Source({self.source_type})"
