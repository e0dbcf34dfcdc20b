"""`Dataset.sample_from_datasets`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY
from raydata_stats.engine.data.chunk import End
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.concatenate import common_spec, total_cardinality
from raydata_stats.operators.seekable_rng import SeekableRng
from raydata_stats.operators.shard import EMPTY_SHARD_REMEDY
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY

_WORTH_GATHERING = 16  # fewer ready elements than this are quicker taken one by one


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SampleFromDatasets(Operator):
    weights: tuple[float, ...]
    seed: int | None
    stop_on_empty_dataset: bool
    corpus_shards: tuple[str, ...] = ()
    """For each input that is a shard of a corpus, and so must not be empty, which shard. Else ""."""

    @property
    def kind(self) -> str:
        return "Sample"

    @property
    def identity(self) -> str:
        stops = f"stop_on_empty_dataset={self.stop_on_empty_dataset}"
        return f"Sample({list(self.weights)}, seed={self.seed}, {stops})"

    @property
    def unseeded(self) -> bool:
        return self.seed is None

    @property
    def reshuffles(self) -> bool:
        return len(self.weights) > 1

    def cardinality(self) -> int:
        endless = all(node.cardinality() == INFINITE_CARDINALITY for node in self.inputs)
        return (
            UNKNOWN_CARDINALITY
            if self.stop_on_empty_dataset and not endless
            else total_cardinality(self.inputs)
        )

    def spec(self) -> Any:
        return common_spec(self.inputs)

    def run(self, context: Context, saved: Any) -> StageLoop:
        drawn, positions = saved or (0, [None] * len(self.weights))
        sources = [context.open(position, index) for index, position in enumerate(positions)]
        context.saves(lambda: (drawn, [source.position() for source in sources]))
        rng = SeekableRng(context.entropy(self.seed))
        while not all(source.ended for source in sources):
            bounds = np.cumsum([0.0 if s.ended else w for s, w in zip(sources, self.weights, strict=True)])
            ready = min(sum(source.available for source in sources), context.room)
            picks = np.searchsorted(bounds / bounds[-1], rng.fractions(drawn, ready + 1), side="right")
            count = _gather(context, sources, picks[:-1]) if ready >= _WORTH_GATHERING else 0
            drawn += count
            source = sources[picks[count]]
            got = source.read(1)
            if isinstance(got, End):
                if not source.count and (shard := self.corpus_shards[picks[count]]):
                    raise InvalidArgumentError(
                        f"{shard} is empty, so this rank's mixture would lack it. {EMPTY_SHARD_REMEDY}"
                    )
                context.finish(source)
                if self.stop_on_empty_dataset:
                    return
            else:
                context.one_each(source, got)
            drawn += bool(got)
            yield


def _gather(context: Context, sources: list[Input], picks: np.ndarray) -> int:
    """Outputs an element of `sources[pick]` for each pick, while they are ready. Returns how many."""
    for index, source in enumerate(sources):
        (places,) = (picks == index).nonzero()
        if len(places) > source.available:
            picks = picks[: places[source.available]]
    if len(picks):
        counts = np.bincount(picks, minlength=len(sources)).tolist()
        blocks: list[Any] = [
            s.read(count) if count else EMPTY for s, count in zip(sources, counts, strict=True)
        ]
        context.gathered(sources, blocks, picks)
    return len(picks)
