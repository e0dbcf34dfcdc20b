"""`map`, `random_map`, and the base of every node that calls a function on each element."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

from raydata_stats.engine.context import Context
from raydata_stats.engine.entropy import CallEntropy
from raydata_stats.engine.function import CallSpec, Mapped, function_name
from raydata_stats.engine.history import INNER_SHARD, shard_in_mark
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Calling(Operator):
    function: Callable[..., Any]

    @property
    def detail(self) -> str:
        return function_name(self.function)

    @property
    def calls_function(self) -> bool:
        return True

    def call(self, op: PlannedOp) -> CallSpec:
        return CallSpec(
            self.function, op.label, op.scope, storage=self.storage, users_code=self.runs_users_code
        )


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Map(Calling):
    traits = frozenset({Trait.PARALLEL_CALLS})

    one_for_one: ClassVar[bool] = True

    output_signature: Any = None

    @property
    def kind(self) -> str:
        return "ParallelMap" if self.workers.kind else "Map"

    @property
    def identity(self) -> str:
        return f"Map({self.detail})"

    @property
    def reports_parallel_calls(self) -> bool:
        return bool(self.workers.kind)

    @property
    def reports_execution_time(self) -> bool:
        return self.reports_parallel_calls

    @property
    def items_per_output(self) -> int:
        return 1

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def spec(self) -> Any:
        return self.output_signature

    def entropy(self, context: Context, source: Input) -> CallEntropy | None:
        return None

    def results(
        self, context: Context, source: Input, most: int | None = None
    ) -> Generator[Mapped, None, None]:
        timing = f"{self.detail}::execution_time" if self.reports_execution_time else ""
        call, entropy = self.call(context.op), self.entropy(context, source)
        return context.mapped(source, call, entropy, most, timing, spares=True)

    def run(self, context: Context, saved: Any) -> StageLoop:
        source = context.open(saved)
        context.saves(source.position)
        with closing(self.results(context, source)) as results:
            for _, made in results:
                context.one_each(source, made)
                yield
        context.finish(source)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RandomMap(Map):
    traits = frozenset({Trait.PARALLEL_CALLS, Trait.UNCACHEABLE})

    seed: int | None

    @property
    def kind(self) -> str:
        return "RandomMap"

    @property
    def identity(self) -> str:
        return f"RandomMap({self.detail}, seed={self.seed})"

    def entropy(self, context: Context, source: Input) -> CallEntropy:
        """Each rank counts its positions from 0, so its shards are needed to tell ranks apart."""
        entropy = CallEntropy((*context.entropy(self.seed), *context.op.shards))

        def note_shard(position: int, name: str, value: float) -> None:
            entropy.note_shard(position, name, shard_in_mark(value), source.count)

        source.watch_marks((INNER_SHARD,), note_shard)
        return entropy
