"""`batch`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.calls import Task
from raydata_stats.engine.chunk import End, Failure
from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.operators.stacking import batched_spec, stack


def batches_in(elements: int, size: int, drop_remainder: bool) -> int:
    if elements < 0:
        return elements
    return elements // size if drop_remainder else -(-elements // size)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Batch(Node):
    batch_size: int
    drop_remainder: bool
    collate_fn: Callable[[list[Any]], Any] | None = None

    @property
    def detail(self) -> str:
        return str(self.batch_size)

    @property
    def identity(self) -> str:
        return f"{self.kind}({self.batch_size}, drop_remainder={self.drop_remainder})"

    def cardinality(self) -> int:
        return batches_in(self.inputs[0].cardinality(), self.batch_size, self.drop_remainder)

    def spec(self) -> Any:
        if self.collate_fn is not None:
            return None
        return batched_spec(self.inputs[0].spec(), self.batch_size if self.drop_remainder else None)

    def collate(self, elements: list[Any]) -> Any:
        return (self.collate_fn or stack)(elements)

    def run(self, context: Context, saved: Any) -> Steps:
        """Elements are used only when their batch is made, so only the input's position needs saving."""
        source, size = context.open(saved), self.batch_size
        context.saves(source.position)
        caller = context.caller(context.describe(self.collate))
        held: list[Any] = []
        while not source.ended:
            got = source.read(size * context.room - len(held)) if len(held) < size else []
            if isinstance(got, Failure):  # it takes the place of the batch begun
                source.use(len(held) + 1)
                context.emit(got)
                held = []
            elif isinstance(got, End):
                source.use(len(held))
                source.use_end()
                if held and not self.drop_remainder:
                    context.emit_results(context.call(caller, Task([held])))
            else:
                held += got
                if len(held) >= size:
                    groups = [held[start : start + size] for start in range(0, len(held) - size + 1, size)]
                    results = context.call(caller, Task(groups))
                    used = len(results.items) * size
                    source.use(used, np.arange(len(results.items)).repeat(size))
                    context.emit_results(results)
                    del held[:used]
            yield
