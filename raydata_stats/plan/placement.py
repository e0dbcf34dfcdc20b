"""Dividing a plan's ops among the consumer's process and actors."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from raydata_stats.engine.node import PlannedOp, Remote
from raydata_stats.operators.concatenate import Concatenate
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.prefetch import Prefetch
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.take import Skip, Take
from raydata_stats.stats.traits import Trait

_PASS_BLOCKS_ON = (Concatenate, IgnoreErrors, Prefetch, Repeat, Skip, Take)
"""The operators that only count and slice the blocks that they read."""


class EdgeSpec(NamedTuple):
    """How a process takes from the actor whose last op is called `name`."""

    name: str
    relay: PlannedOp | None
    """The prefetch whose own actor stands in between."""


@dataclass(frozen=True)
class ProcessOps:
    """What one process runs."""

    op: PlannedOp | Remote
    edges: tuple[EdgeSpec, ...]

    @property
    def ops(self) -> list[PlannedOp]:
        return list(self.op.walk()) if isinstance(self.op, PlannedOp) else []

    @property
    def delegating(self) -> list[PlannedOp]:
        """The ops whose function runs on worker actors, if this process is an actor."""
        return [op for op in self.ops if op.node.workers.kind == "actors"]

    @property
    def resources(self) -> dict[str, float]:
        """What the functions that run in this process ask for."""
        total: Counter[str] = Counter()
        for op in self.ops:
            if op.node.workers.kind != "actors":
                total.update(op.node.workers.resources)
        return dict(total)

    @property
    def by_reference(self) -> set[str]:
        """The ops and edges whose elements nothing here looks at, if this process is an actor."""
        return set(_unopened(self.op, True))


def _unopened(op: PlannedOp | Remote, passed_on: bool) -> Iterator[str]:
    """`passed_on` says that the op which takes from `op` does not look at the elements."""
    if isinstance(op, PlannedOp):
        measured = any(probe.measure == "bytes" for probe in op.probes)
        passed_on = passed_on and not measured and Trait.BATCHES not in op.node.traits
        delegates = op.node.workers.kind == "actors"
        for source in op.inputs:
            yield from _unopened(source, delegates or (passed_on and type(op.node) in _PASS_BLOCKS_ON))
    if passed_on:
        yield op.name


@dataclass(frozen=True)
class ProcessLayout:
    consumer: ProcessOps
    actors: dict[str, ProcessOps]
    """The actors, by the name of each actor's last op."""


def place(op: PlannedOp, placement: str) -> ProcessLayout:
    placer = _Placer(placement)
    edges: list[EdgeSpec] = []
    root = placer.in_consumer(op, edges, None)
    return ProcessLayout(ProcessOps(root, tuple(edges)), placer.actors)


def _runs_downstream(op: PlannedOp) -> bool:
    """Whether the op runs in the process that reads its output. A prefetch's buffer must be there."""
    return Trait.RUNS_DOWNSTREAM in op.node.traits or op.node.does_nothing


def _inputs(op: PlannedOp) -> list[PlannedOp]:
    return [source for source in op.inputs if isinstance(source, PlannedOp)]


def _beside_reader(op: PlannedOp) -> bool:
    """Whether only stages without resources lie between an op and a reader that asks for some.

    A parallel map then hands out its tasks from the reader's actor. In an actor of its own, each of those
    stages would bring all the records to the consumer's node.
    """
    while len(inputs := _inputs(op)) == 1:
        op = inputs[0]
        if op.node.workers.resources or op.node.workers.kind == "actors":
            return Trait.PARALLEL_CALLS not in op.node.traits
    return False


def _shards_a_functions_elements(op: PlannedOp) -> bool:
    return op.node.shard[0] > 1 and any(
        each.node.calls_function and each.node.workers.kind != "actors" and each.shards != op.shards
        for each in op.walk()
    )


class _Placer:
    def __init__(self, placement: str) -> None:
        self.actors: dict[str, ProcessOps] = {}
        self._placement = placement

    def in_consumer(
        self, op: PlannedOp, edges: list[EdgeSpec], relay: PlannedOp | None
    ) -> PlannedOp | Remote:
        if self._placement == "local":
            return op
        if not (_runs_downstream(op) or any(earlier.node.workers.in_consumer for earlier in op.walk())):
            return self._on_actor(op, edges, relay)
        relay = self._relay(op, relay)
        return replace(op, inputs=tuple(self.in_consumer(source, edges, relay) for source in _inputs(op)))

    def _relay(self, op: PlannedOp, later: PlannedOp | None) -> PlannedOp | None:
        if op.node.does_nothing:
            return later
        return op if Trait.PREFETCHES in op.node.traits and self._placement == "actors" else None

    def _on_actor(self, op: PlannedOp, downstream_edges: list[EdgeSpec], relay: PlannedOp | None) -> Remote:
        edges: list[EdgeSpec] = []
        if self._placement == "actors" and not (op.node.workers.kind == "actors" and _beside_reader(op)):
            op = self._with_remote_inputs(op, edges, None)
        else:
            op = self._fused(op, edges, False)
        self.actors[op.name] = ProcessOps(op, tuple(edges))
        downstream_edges.append(EdgeSpec(op.name, relay))
        return Remote(op.name)

    def _fused(self, op: PlannedOp, edges: list[EdgeSpec], function_follows: bool) -> PlannedOp:
        """Functions on the two sides of a shard get an actor each, since an actor has one random seed.

        Those before the shard must draw alike on every rank, and those after it must not.
        """
        function_follows |= op.node.runs_users_code and op.node.workers.kind != "actors"
        inputs = [
            self._on_actor(source, edges, None)
            if function_follows and _shards_a_functions_elements(source)
            else self._fused(source, edges, function_follows)
            for source in _inputs(op)
        ]
        return replace(op, inputs=tuple(inputs))

    def _with_remote_inputs(self, op: PlannedOp, edges: list[EdgeSpec], relay: PlannedOp | None) -> PlannedOp:
        relay = self._relay(op, relay)
        inputs = [
            self._with_remote_inputs(source, edges, relay)
            if _runs_downstream(source)
            else self._on_actor(source, edges, relay)
            for source in _inputs(op)
        ]
        return replace(op, inputs=tuple(inputs))
