"""Dividing a plan's steps among the consumer's process and actors."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from raydata_stats.engine.node import Remote, Step
from raydata_stats.operators.concatenate import Concatenate
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.prefetch import Prefetch
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.take import Skip, Take
from raydata_stats.stats.traits import Trait

_PASS_BLOCKS_ON = (Concatenate, IgnoreErrors, Prefetch, Repeat, Skip, Take)
"""The operators that only count and slice the blocks that they read."""


class EdgeSpec(NamedTuple):
    """How a process takes from the actor whose last step is called `name`."""

    name: str
    relay: Step | None
    """The prefetch whose own actor stands in between."""


@dataclass(frozen=True)
class ProcessSteps:
    """What one process runs."""

    step: Step | Remote
    edges: tuple[EdgeSpec, ...]

    @property
    def steps(self) -> list[Step]:
        return list(self.step.walk()) if isinstance(self.step, Step) else []

    @property
    def delegating(self) -> list[Step]:
        """The steps whose function runs on worker actors, if this process is an actor."""
        return [step for step in self.steps if step.node.workers.kind == "actors"]

    @property
    def resources(self) -> dict[str, float]:
        """What the functions that run in this process ask for."""
        total: Counter[str] = Counter()
        for step in self.steps:
            if step.node.workers.kind != "actors":
                total.update(step.node.workers.resources)
        return dict(total)

    @property
    def by_reference(self) -> set[str]:
        """The steps and edges whose elements nothing here looks at, if this process is an actor."""
        return set(_unopened(self.step, True))


def _unopened(step: Step | Remote, passed_on: bool) -> Iterator[str]:
    """`passed_on` says that the step which takes from `step` does not look at the elements."""
    if isinstance(step, Step):
        measured = any(probe.measure == "bytes" for probe in step.probes)
        passed_on = passed_on and not measured and Trait.BATCHES not in step.node.traits
        delegates = step.node.workers.kind == "actors"
        for source in step.inputs:
            yield from _unopened(source, delegates or (passed_on and type(step.node) in _PASS_BLOCKS_ON))
    if passed_on:
        yield step.name


@dataclass(frozen=True)
class ProcessLayout:
    consumer: ProcessSteps
    actors: dict[str, ProcessSteps]
    """The actors, by the name of each actor's last step."""


def place(step: Step, placement: str) -> ProcessLayout:
    placer = _Placer(placement)
    edges: list[EdgeSpec] = []
    root = placer.in_consumer(step, edges, None)
    return ProcessLayout(ProcessSteps(root, tuple(edges)), placer.actors)


def _runs_downstream(step: Step) -> bool:
    """Whether the step runs in the process that reads its output. A prefetch's buffer must be there."""
    return Trait.RUNS_DOWNSTREAM in step.node.traits or step.node.does_nothing


def _inputs(step: Step) -> list[Step]:
    return [source for source in step.inputs if isinstance(source, Step)]


def _beside_reader(step: Step) -> bool:
    """Whether only stages without resources lie between a step and a reader that asks for some.

    A parallel map then hands out its tasks from the reader's actor. In an actor of its own, each of those
    stages would bring all the records to the consumer's node.
    """
    while len(inputs := _inputs(step)) == 1:
        step = inputs[0]
        if step.node.workers.resources or step.node.workers.kind == "actors":
            return Trait.PARALLEL_CALLS not in step.node.traits
    return False


def _shards_a_functions_elements(step: Step) -> bool:
    return step.node.shard[0] > 1 and any(
        each.node.calls_function and each.node.workers.kind != "actors" and each.shards != step.shards
        for each in step.walk()
    )


class _Placer:
    def __init__(self, placement: str) -> None:
        self.actors: dict[str, ProcessSteps] = {}
        self._placement = placement

    def in_consumer(self, step: Step, edges: list[EdgeSpec], relay: Step | None) -> Step | Remote:
        if self._placement == "local":
            return step
        if not (_runs_downstream(step) or any(earlier.node.workers.in_consumer for earlier in step.walk())):
            return self._on_actor(step, edges, relay)
        relay = self._relay(step, relay)
        return replace(step, inputs=tuple(self.in_consumer(source, edges, relay) for source in _inputs(step)))

    def _relay(self, step: Step, later: Step | None) -> Step | None:
        if step.node.does_nothing:
            return later
        return step if Trait.PREFETCHES in step.node.traits and self._placement == "actors" else None

    def _on_actor(self, step: Step, downstream_edges: list[EdgeSpec], relay: Step | None) -> Remote:
        edges: list[EdgeSpec] = []
        if self._placement == "actors" and not (step.node.workers.kind == "actors" and _beside_reader(step)):
            step = self._with_remote_inputs(step, edges, None)
        else:
            step = self._fused(step, edges, False)
        self.actors[step.name] = ProcessSteps(step, tuple(edges))
        downstream_edges.append(EdgeSpec(step.name, relay))
        return Remote(step.name)

    def _fused(self, step: Step, edges: list[EdgeSpec], function_follows: bool) -> Step:
        """Functions on the two sides of a shard get an actor each, since an actor has one random seed.

        Those before the shard must draw alike on every rank, and those after it must not.
        """
        function_follows |= step.node.runs_users_code and step.node.workers.kind != "actors"
        inputs = [
            self._on_actor(source, edges, None)
            if function_follows and _shards_a_functions_elements(source)
            else self._fused(source, edges, function_follows)
            for source in _inputs(step)
        ]
        return replace(step, inputs=tuple(inputs))

    def _with_remote_inputs(self, step: Step, edges: list[EdgeSpec], relay: Step | None) -> Step:
        relay = self._relay(step, relay)
        inputs = [
            self._with_remote_inputs(source, edges, relay)
            if _runs_downstream(source)
            else self._on_actor(source, edges, relay)
            for source in _inputs(step)
        ]
        return replace(step, inputs=tuple(inputs))
