"""`enumerate`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Columns, integers
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.tensors import TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Enumerate(Operator):
    """A failure takes up a number, so an element's number does not depend on errors before it."""

    one_for_one = True

    start: int

    @property
    def detail(self) -> str:
        return str(self.start)

    @property
    def identity(self) -> str:
        return f"Enumerate({self.start})"

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def spec(self) -> Any:
        spec = self.inputs[0].spec()
        return None if spec is None else (TensorSpec((), np.int64), spec)

    def run(self, context: Context, saved: Any) -> StageLoop:
        source = context.open(saved)
        context.saves(source.position)
        for block in context.blocks(source):
            first = self.start + source.count
            context.one_each(source, Columns(tuple, (), [integers(range(first, first + len(block))), block]))
            yield
