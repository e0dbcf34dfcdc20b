"""`map`, `random_map`, and the base of every node that calls a function on each element."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.calls import Call, function_name
from raydata_stats.engine.chunk import Chunk
from raydata_stats.engine.context import Context
from raydata_stats.engine.input import Input
from raydata_stats.engine.mapper import Mapper
from raydata_stats.engine.node import Node, Step, Steps
from raydata_stats.stats.ledger import HISTOGRAM, SCALAR, Ledger, Series


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Calling(Node):
    function: Callable[..., Any]

    @property
    def detail(self) -> str:
        return function_name(self.function)

    def call(self, step: Step) -> Call:
        return Call(self.function, step.label, step.scope, keep=self.keep)


def note_parallel_calls(context: Context, notes: Ledger, active: int) -> None:
    for name, value in (("num", context.meter.stats.parallelism), ("active", active)):
        key = context.key(SCALAR, f"{context.step.name}::{name}_parallel_calls")
        notes.add(key, Series(np.full(len(notes), value, np.int16)))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Map(Calling):
    output_signature: Any = None

    @property
    def kind(self) -> str:
        return "ParallelMap" if self.workers.kind else "Map"

    @property
    def reports_parallel_calls(self) -> bool:
        return bool(self.workers.kind)

    @property
    def reports_execution_time(self) -> bool:
        return self.reports_parallel_calls

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def spec(self) -> Any:
        return self.output_signature

    def entropy(self, context: Context) -> tuple[int, ...] | None:
        return None

    def results(self, context: Context, source: Input, most: int | None = None) -> Iterator[Chunk]:
        """The mapper's results, with this stage's entries."""
        mapper = Mapper(context, source, self.call(context.step), self.entropy(context), most)
        timing = context.key(HISTOGRAM, f"{context.step.name}::{self.detail}::execution_time")
        with closing(mapper.results()) as all_results:
            for results in all_results:
                if results.items and self.reports_parallel_calls:
                    note_parallel_calls(context, results.ledger, mapper.active)
                if results.items and self.reports_execution_time and mapper.called:
                    results.ledger.add(timing, Series(results.ledger.cost * 1e9))
                yield results

    def run(self, context: Context, saved: Any) -> Steps:
        source = context.open(saved)
        context.saves(source.position)
        for results in self.results(context, source):
            source.use(len(results.items), None)
            context.emit_results(results)
            yield
        source.use_end()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RandomMap(Map):
    seed: int | None

    @property
    def kind(self) -> str:
        return "RandomMap"

    @property
    def identity(self) -> str:
        return f"RandomMap({self.detail}, seed={self.seed})"

    def entropy(self, context: Context) -> tuple[int, ...]:
        return context.entropy(self.seed)
