"""`enumerate`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.tensors import TensorSpec


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Enumerate(Node):
    """A failure takes up a number, so an element's number does not depend on errors before it."""

    start: int

    @property
    def detail(self) -> str:
        return str(self.start)

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def spec(self) -> Any:
        spec = self.inputs[0].spec()
        return None if spec is None else (TensorSpec((), np.int64), spec)

    def run(self, context: Context, saved: Any) -> Steps:
        source = context.open(saved)
        context.saves(source.position)
        for elements in context.elements(source):
            context.forward(source, list(enumerate(elements, self.start + source.count)))
            yield
