"""`repeat`."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.shard import EMPTY_SHARD_REMEDY
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from raydata_stats.stats.traits import Trait

_MOST_EMPTY_PASSES = 1000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Repeat(Operator):
    traits = frozenset({Trait.UNCACHEABLE})
    one_for_one = True

    count: int
    """Negative for ever."""

    @property
    def detail(self) -> str:
        return str(self.count) if self.count >= 0 else ""

    @property
    def identity(self) -> str:
        return f"Repeat({self.count})" if self.count >= 0 else "Repeat()"

    def cardinality(self) -> int:
        return self._repeated(self.inputs[0].cardinality())

    def unbatched_cardinality(self) -> int:
        rows = self.inputs[0].unbatched_cardinality()
        return rows if rows == UNKNOWN_CARDINALITY and self.count else self._repeated(rows)

    def _repeated(self, elements: int) -> int:
        if not self.count or not elements:
            return 0
        if self.count < 0 or elements == INFINITE_CARDINALITY:
            return INFINITE_CARDINALITY
        return UNKNOWN_CARDINALITY if elements < 0 else elements * self.count

    def run(self, context: Context, saved: Any) -> StageLoop:
        """For ever, it ends if its first pass is empty, or a great many in a row, rather than spin."""
        first = context.carried()  # a rank's share of what other ranks have left may be empty
        number, position, patience = saved or (first or 0, None, 1 if first is None else _MOST_EMPTY_PASSES)
        source, dropped = None, set[int]()
        must_give = self.count < 0 and context.op.shards and not context.op.parent and first is None
        context.saves(lambda: (number, source and source.position(), patience))
        while number != self.count and (patience > 0 or self.count > 0):
            epoch_context = context.epoch_context._replace(path=(*context.epoch_context.path, number))
            source = context.open(position, epoch_context=epoch_context)
            if must_give and not number:
                context.watch_errors(source, lambda _, count: dropped.add(count))
            for block in context.blocks(source):
                context.one_each(source, block)
                patience = 1 + _MOST_EMPTY_PASSES if block else patience
                yield
            if must_give and not number and source.count == 1 and not dropped:  # only the end came
                count, index = context.op.shards[-2:]
                raise InvalidArgumentError(
                    f"shard {index} of {count} at {self.location} is empty, so this rank has nothing to "
                    f"repeat. {EMPTY_SHARD_REMEDY}"
                )
            number, position, patience, source = number + 1, None, patience - 1, None
            yield
