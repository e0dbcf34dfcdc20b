"""`take` and `skip`. Failures pass through both, and count towards neither."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.chunk import CHUNK_ELEMENTS
from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Take(Node):
    count: int
    """Negative for all."""

    @property
    def detail(self) -> str:
        return str(self.count)

    @property
    def does_nothing(self) -> bool:
        return self.count < 0

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        if self.count == 0 or (self.count > 0 and elements == INFINITE_CARDINALITY):
            return self.count
        return elements if self.count < 0 else min(elements, self.count)

    def run(self, context: Context, saved: Any) -> Steps:
        position, left = saved or (None, self.count)
        if not left:
            return
        source = context.open(position)
        context.saves(lambda: (source.position(), left))

        def wanted() -> int:
            return left if left > 0 else CHUNK_ELEMENTS

        for elements in context.elements(source, wanted):
            context.forward(source, elements)
            left -= len(elements)
            if not left:
                return
            yield


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Skip(Node):
    count: int
    """Negative for all."""

    @property
    def detail(self) -> str:
        return str(self.count)

    @property
    def does_nothing(self) -> bool:
        return self.count == 0

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        if self.count < 0:
            return 0
        return (
            elements
            if elements in (INFINITE_CARDINALITY, UNKNOWN_CARDINALITY)
            else max(elements - self.count, 0)
        )

    def run(self, context: Context, saved: Any) -> Steps:
        position, left = saved or (None, self.count)
        source = context.open(position)
        context.saves(lambda: (source.position(), left))
        for elements in context.elements(source):
            skipped = len(elements) if left < 0 else min(left, len(elements))
            left -= skipped
            source.use(skipped)
            context.forward(source, elements[skipped:])
            yield
