"""`take` and `skip`. Failures pass through both, and count towards neither."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.chunk import CHUNK_ELEMENTS
from raydata_stats.engine.context import Context
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Take(Operator):
    count: int
    """Negative for all."""

    @property
    def detail(self) -> str:
        return str(self.count)

    @property
    def identity(self) -> str:
        return f"Take({self.count})"

    @property
    def does_nothing(self) -> bool:
        return self.count < 0

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        if self.count == 0 or (self.count > 0 and elements == INFINITE_CARDINALITY):
            return self.count
        return elements if self.count < 0 else min(elements, self.count)

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, left = saved or (None, self.count)
        if not left:
            return
        source = context.open(position)
        context.saves(lambda: (source.position(), left))

        def wanted() -> int:
            return left if left > 0 else CHUNK_ELEMENTS

        for block in context.blocks(source, wanted):
            context.one_each(source, block)
            left -= len(block)
            if not left:
                return
            yield


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Skip(Operator):
    count: int
    """Negative for all."""

    @property
    def detail(self) -> str:
        return str(self.count)

    @property
    def identity(self) -> str:
        return f"Skip({self.count})"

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

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, left = saved or (None, self.count)
        source = context.open(position)
        context.saves(lambda: (source.position(), left))
        for block in context.blocks(source):
            skipped = len(block) if left < 0 else min(left, len(block))
            left -= skipped
            context.replaced(source, skipped)
            context.one_each(source, block.slice(skipped, len(block)))
            yield
