"""`Dataset.sample_from_datasets`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.chunk import End
from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.operators.concatenate import common_spec, total_cardinality
from raydata_stats.operators.draws import Draws
from raydata_stats.operators.weaving import WORTH_WEAVING, weave
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Sample(Node):
    weights: tuple[float, ...]
    seed: int | None
    stop_on_empty_dataset: bool

    @property
    def identity(self) -> str:
        stops = f"stop_on_empty_dataset={self.stop_on_empty_dataset}"
        return f"Sample({list(self.weights)}, seed={self.seed}, {stops})"

    @property
    def unseeded(self) -> bool:
        return self.seed is None

    def cardinality(self) -> int:
        endless = all(node.cardinality() == INFINITE_CARDINALITY for node in self.inputs)
        return (
            UNKNOWN_CARDINALITY
            if self.stop_on_empty_dataset and not endless
            else total_cardinality(self.inputs)
        )

    def spec(self) -> Any:
        return common_spec(self.inputs)

    def run(self, context: Context, saved: Any) -> Steps:
        drawn, positions = saved or (0, [None] * len(self.weights))
        sources = [context.open(position, index) for index, position in enumerate(positions)]
        context.saves(lambda: (drawn, [source.position() for source in sources]))
        draws = Draws(context.entropy(self.seed))
        while not all(source.ended for source in sources):
            bounds = np.cumsum([0.0 if s.ended else w for s, w in zip(sources, self.weights, strict=True)])
            ready = min(sum(source.available for source in sources), context.room)
            picks = np.searchsorted(bounds / bounds[-1], draws.fractions(drawn, ready + 1), side="right")
            woven = weave(context, sources, picks[:-1]) if ready >= WORTH_WEAVING else 0
            drawn += woven
            source = sources[picks[woven]]
            got = source.read(1)
            if isinstance(got, End):
                source.use_end()
                if self.stop_on_empty_dataset:
                    return
            else:
                context.forward(source, got)
            drawn += bool(got)
            yield
