"""`repeat`."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Repeat(Node):
    count: int
    """Negative for ever."""

    @property
    def detail(self) -> str:
        return str(self.count) if self.count >= 0 else ""

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        if not self.count or not elements:
            return 0
        if self.count < 0 or elements == INFINITE_CARDINALITY:
            return INFINITE_CARDINALITY
        return UNKNOWN_CARDINALITY if elements < 0 else elements * self.count

    def run(self, context: Context, saved: Any) -> Steps:
        number, position, fruitful = saved or (0, None, False)
        source = None
        context.saves(lambda: (number, source and source.position(), fruitful))
        while number != self.count:
            opening = context.opening._replace(path=(*context.opening.path, number))
            source = context.open(position, opening=opening)
            for elements in context.elements(source):
                context.forward(source, elements)
                fruitful = fruitful or bool(elements)
                yield
            if (
                self.count < 0 and not fruitful
            ):  # an input that has never given an element would spin for ever
                return
            number, position, source = number + 1, None, None
            yield
