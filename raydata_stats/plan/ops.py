"""From a dataset's nodes to the ops that run: named, scoped, and with watchers turned into probes."""

from dataclasses import dataclass, replace
from typing import Any

from raydata_stats.engine.history import BY_RANK
from raydata_stats.engine.node import Node, PlannedOp, Probe, Shard
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.map import Map
from raydata_stats.operators.watchers import BytesProducedStats, LatencyStats, SetStatsAggregator, Watcher
from raydata_stats.options import Options
from raydata_stats.plan.preparing import prepared
from raydata_stats.plan.randomness import inner_marks
from raydata_stats.plan.rewrites import options_of, rewritten
from raydata_stats.plan.shards import check_sharded_once, for_rank
from raydata_stats.stats.ledger import HISTOGRAM, Key, Scope


@dataclass(frozen=True)
class Plan:
    node: Node
    """What the user built, for this rank."""
    op: PlannedOp
    options: Options
    scopes: list[Scope]
    """The scopes of `set_stats_aggregator`, the outermost last."""


def compile_plan(node: Node, rank: Shard | None = (1, 0)) -> Plan:
    """`node` is already the one `for_rank`."""
    options = options_of(node)
    compiler = _Compiler(None, rank)
    op = compiler.op(rewritten(node, options), None)
    return Plan(node, replace(op, feeds_loop=True), options, compiler.scopes)


def compile_inner(dataset: Any, parent: PlannedOp) -> PlannedOp:
    """The ops of a dataset that the function of `flat_map` or `interleave` returned."""
    node = getattr(dataset, "_node", None)
    if not isinstance(node, Node):
        raise TypeError(f"the function must return a Dataset, not {type(dataset).__name__}")
    if by_rank := node.shards_itself:
        node = for_rank(node, parent.rank)
        check_sharded_once(parent.shards[::2], parent.rank or (1, 0), node)
    if node.inputs:
        node = rewritten(node, options_of(node))
    marks = inner_marks(node) + (BY_RANK,) * by_rank
    op = _Compiler(parent, parent.rank).op(node, parent.scope)
    return replace(op, marks=marks) if marks else op


class _Compiler:
    def __init__(self, parent: PlannedOp | None, rank: Shard | None) -> None:
        self.scopes: list[Scope] = []
        self._parent = parent
        self._rank = rank
        self._names = set(parent.taken_names if parent else ())
        self._ops = 0

    def op(self, node: Node, scope: Scope | None) -> PlannedOp:
        if isinstance(node, SetStatsAggregator):
            op = self.op(node.inputs[0], node.scope)
            self.scopes.append(node.scope)
            return op
        if isinstance(node, Watcher):
            op = self.op(node.inputs[0], scope)
            if not isinstance(node, LatencyStats | BytesProducedStats):
                return op
            measure = "latency" if isinstance(node, LatencyStats) else "bytes"
            return replace(op, probes=(*op.probes, Probe(measure, Key(HISTOGRAM, node.tag, "", scope))))
        inputs = tuple(self.op(source, scope) for source in node.inputs)
        number, self._ops = self._ops, self._ops + 1
        earlier = inputs or ([self._parent] if self._parent else [])
        shards = tuple(part for op in earlier for part in op.shards)
        own = prepared(node, shards, self._rank) if inputs else node
        passes = node.passes_unwanted or node.one_for_one
        may_map = isinstance(own, Map) or (isinstance(own, Interleave) and not own.is_reader)
        return PlannedOp(
            node=replace(own, inputs=(), sharding=None) if inputs or node.sharding else node,
            inputs=inputs,
            id=f"{self._parent.id}/{number}" if self._parent else str(number),
            name=self._unique(node.name or node.kind),
            scope=scope,
            probes=(),
            cardinality=node.cardinality(),
            parent=self._parent.qualified_name if self._parent else "",
            taken_names=self._names,
            shards=shards + node.shard if node.shard[0] > 1 else shards,
            rank=self._rank,
            spares_calls=may_map or (passes and any(op.spares_calls for op in inputs)),
            replays_calls=any(
                op.replays_calls or (node.measures_elements and op.spares_calls) for op in inputs
            ),
        )

    def _unique(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._names:
            number += 1
            name = f"{wanted}_{number}"
        self._names.add(name)
        return name
