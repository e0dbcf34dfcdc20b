"""`prefetch`. The buffer is the engine's, since filling it takes a thread and a clock."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Prefetch(Operator):
    traits = frozenset({Trait.PREFETCHES, Trait.RUNS_DOWNSTREAM})
    one_for_one = True

    capacity: int

    @property
    def detail(self) -> str:
        return str(self.capacity) if self.capacity >= 0 else "AUTOTUNE"

    @property
    def identity(self) -> str:
        return "Prefetch()"

    @property
    def does_nothing(self) -> bool:
        return self.capacity == 0

    @property
    def read_ahead(self) -> int:
        return self.capacity

    @property
    def items_per_output(self) -> int:
        return 1

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def unbatched_cardinality(self) -> int:
        return self.inputs[0].unbatched_cardinality()

    def run(self, context: Context, saved: Any) -> StageLoop:
        source = context.open_buffered(saved) if self.capacity else context.open(saved)
        context.saves(source.position)
        for block in context.blocks(source):
            context.one_each(source, block)
            if source.drained:  # the rest stays in the buffer, and counts as its fill
                context.cut()
            yield
