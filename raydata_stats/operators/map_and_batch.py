"""`map_and_batch`."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY, Block, Objects, concatenate
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, Part, sliced
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import StageLoop
from raydata_stats.operators.batch import batches_in, elements_batched, open_for_batches, wanted_runs
from raydata_stats.operators.map import Map
from raydata_stats.operators.stacking import batched_spec, stack, stack_block
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MapAndBatch(Map):
    traits = frozenset({Trait.PARALLEL_CALLS, Trait.BATCHES})
    one_for_one = False

    batch_size: int
    drop_remainder: bool
    error_costs_batch: bool = False
    """Whether an error takes the elements of its batch with it."""

    @property
    def kind(self) -> str:
        return "MapAndBatch"

    @property
    def identity(self) -> str:
        return f"MapAndBatch({self.detail}, {self.batch_size}, drop_remainder={self.drop_remainder})"

    @property
    def reports_parallel_calls(self) -> bool:
        return True

    @property
    def items_per_output(self) -> int:
        return self.batch_size

    def cardinality(self) -> int:
        return batches_in(self.inputs[0].cardinality(), self.batch_size, self.drop_remainder)

    def unbatched_cardinality(self) -> int:
        return elements_batched(self.inputs[0].cardinality(), self.batch_size, self.drop_remainder)

    def spec(self) -> Any:
        return batched_spec(self.output_signature, self.batch_size if self.drop_remainder else None)

    def run(self, context: Context, saved: Any) -> StageLoop:
        """Errors and savepoints are as in `Batch.run`."""
        source, size = open_for_batches(context, saved, self.batch_size), self.batch_size
        held, count, used = list[Part](), 0, 0
        context.saves(source.position, when=lambda: not used)
        with closing(self.results(context, source, CHUNK_ELEMENTS)) as results:
            for _, made in results:
                if isinstance(made, Failure) and not self.error_costs_batch:
                    if source.guess is not None:
                        source.guess.check_failure(source.count + count - used)
                    context.overtaking(source, count - used, made)
                    made, used = EMPTY, count
                start = 0
                while len(made) - start >= size - count:
                    stop = start + size - count
                    batch = _batch(context, source, held + sliced([made], start, stop), True)
                    context.grouped(source, size - used, batch)
                    held, count, used, start = [], 0, 0, stop
                    yield
                held, count = held + sliced([made], start, len(made)), count + len(made) - start
                yield
        context.finish(source, _batch(context, source, held, bool(held) and not self.drop_remainder))


def _batch(context: Context, source: Input, parts: list[Part], wanted: bool) -> Part:
    blocks = [part for part in parts if isinstance(part, Block)]
    if len(blocks) < len(parts):
        return next(part for part in parts if isinstance(part, Failure))
    if not wanted:
        return EMPTY
    if wanted_runs(context, source, 1) == [(False, 1)]:
        return Objects([None])
    block = concatenate(blocks)
    try:
        return stack_block(block, len(block)) or Objects([stack(block.rows())])
    except Exception as error:
        context.sparing.failing(source.count)
        return context.failure(error)
