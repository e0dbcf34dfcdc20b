"""`Dataset.zip`."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import zipped
from raydata_stats.engine.data.chunk import End
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Zip(Operator):
    """Takes an item from each input in turn, up to the first end. A failure stands for its whole row."""

    one_for_one = True

    structure: Any
    """An `optree.PyTreeSpec` with a leaf for each input."""

    @property
    def identity(self) -> str:
        return "Zip()"

    def cardinality(self) -> int:
        counts = [node.cardinality() for node in self.inputs]
        if UNKNOWN_CARDINALITY in counts:
            return UNKNOWN_CARDINALITY
        return min((count for count in counts if count >= 0), default=INFINITE_CARDINALITY)

    def spec(self) -> Any:
        specs = [node.spec() for node in self.inputs]
        return None if None in specs else self.structure.unflatten(specs)

    def run(self, context: Context, saved: Any) -> StageLoop:
        positions = saved or [None] * len(context.op.inputs)
        sources = [context.open(position, index) for index, position in enumerate(positions)]
        context.saves(lambda: [source.position() for source in sources])
        while True:
            count = context.room
            for index, source in enumerate(sources):
                coming = source.peek()
                if isinstance(coming, End):
                    for earlier in sources[:index]:
                        context.replaced(earlier, len(earlier.read(1)))
                    context.finish(source)
                    return
                count = min(count, 1 if isinstance(coming, Failure) else coming)
                if not count:
                    break
            if count:
                runs: list[Any] = [source.read(count) for source in sources]
                failure = next((run for run in runs if isinstance(run, Failure)), None)
                context.one_each(sources, failure or zipped(self.structure, runs))
            yield
