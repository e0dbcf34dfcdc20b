"""`map_and_batch`."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.calls import Caller, Task
from raydata_stats.engine.chunk import CHUNK_ELEMENTS, Failure
from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Steps
from raydata_stats.operators.batch import batches_in
from raydata_stats.operators.map import Map
from raydata_stats.operators.stacking import batched_spec, stack
from raydata_stats.stats.ledger import Ledger


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MapAndBatch(Map):
    """A failure stands for its whole batch, so batches always begin at the same input positions."""

    batch_size: int
    drop_remainder: bool

    @property
    def kind(self) -> str:
        return "MapAndBatch"

    @property
    def identity(self) -> str:
        return f"MapAndBatch({self.detail}, {self.batch_size}, drop_remainder={self.drop_remainder})"

    @property
    def reports_parallel_calls(self) -> bool:
        return True

    def cardinality(self) -> int:
        return batches_in(self.inputs[0].cardinality(), self.batch_size, self.drop_remainder)

    def spec(self) -> Any:
        return batched_spec(self.output_signature, self.batch_size if self.drop_remainder else None)

    def run(self, context: Context, saved: Any) -> Steps:
        source, size = context.open(saved), self.batch_size
        context.saves(source.position)
        stacker = Caller(context.describe(stack), context.token)
        held: list[Any] = []
        notes: list[Ledger] = []

        def use(count: int) -> list[Any]:
            whole = Ledger.concatenated(notes)
            source.use(count, 0, whole.slice(0, count))
            group = held[:count]
            held[:count], notes[:] = [], [whole.slice(count, len(whole))]
            return group

        def emit(group: list[Any], wanted: bool) -> None:
            failure = next((item for item in group if isinstance(item, Failure)), None)
            if failure is not None:
                context.emit(failure)
            elif wanted:
                made = stacker.call(Task([group]))
                context.output.add(made.items, made.breaks)

        for results in self.results(context, source, CHUNK_ELEMENTS):
            if results.items:
                held += results.items
                notes.append(results.ledger)
            while len(held) >= size:
                emit(use(size), True)
                yield
            yield
        last = use(len(held))
        source.use_end()
        emit(last, bool(last) and not self.drop_remainder)
