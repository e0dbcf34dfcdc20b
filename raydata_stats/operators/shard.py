"""`shard`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shard(Node):
    num_shards: int
    index: int

    @property
    def detail(self) -> str:
        return f"{self.num_shards}, {self.index}"

    @property
    def does_nothing(self) -> bool:
        return self.num_shards == 1

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        return elements if elements < 0 else len(range(self.index, elements, self.num_shards))

    def run(self, context: Context, saved: Any) -> Steps:
        position, ahead = saved or (None, self.index)  # elements before the next that is ours
        source = context.open(position)
        context.saves(lambda: (source.position(), ahead))
        for elements in context.elements(source):
            source.use(len(elements), -((ahead - np.arange(len(elements))) // self.num_shards))
            context.emit(elements[ahead :: self.num_shards])
            ahead = (ahead - len(elements)) % self.num_shards
            yield
