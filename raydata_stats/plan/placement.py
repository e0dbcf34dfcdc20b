"""Dividing a plan's steps among the consumer's process and actors."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from raydata_stats.engine.node import Remote, Step
from raydata_stats.operators.prefetch import Prefetch
from raydata_stats.sources.indexed import Indices


class Way(NamedTuple):
    """How a process takes from the actor whose last step is called `name`."""

    name: str
    relay: Step | None
    """The prefetch whose own actor stands in between."""


@dataclass(frozen=True)
class Unit:
    """What one process runs."""

    step: Step | Remote
    ways: tuple[Way, ...]

    @property
    def steps(self) -> list[Step]:
        return list(self.step.walk()) if isinstance(self.step, Step) else []

    @property
    def delegating(self) -> list[Step]:
        """The steps whose function runs on worker actors, if this unit is an actor's."""
        return [step for step in self.steps if step.node.workers.kind == "actors"]

    @property
    def resources(self) -> dict[str, float]:
        """What the functions that run in this process ask for."""
        total: Counter[str] = Counter()
        for step in self.steps:
            if step.node.workers.kind != "actors":
                total.update(step.node.workers.resources)
        return dict(total)


@dataclass(frozen=True)
class Layout:
    consumer: Unit
    actors: dict[str, Unit]
    """By the name of their last step."""


def place(step: Step, placement: str) -> Layout:
    placer = _Placer(placement)
    ways: list[Way] = []
    root = placer.in_consumer(step, ways, None)
    return Layout(Unit(root, tuple(ways)), placer.actors)


def _rides(step: Step) -> bool:
    """Whether it runs in the process that takes from it. A prefetch's buffer must be there."""
    return isinstance(step.node, Prefetch | Indices) or step.node.does_nothing


def _inputs(step: Step) -> list[Step]:
    return [source for source in step.inputs if isinstance(source, Step)]


class _Placer:
    def __init__(self, placement: str) -> None:
        self.actors: dict[str, Unit] = {}
        self._placement = placement

    def in_consumer(self, step: Step, ways: list[Way], relay: Step | None) -> Step | Remote:
        if self._placement == "local":
            return step
        if not (_rides(step) or any(earlier.node.workers.in_consumer for earlier in step.walk())):
            return self._on_actor(step, ways, relay)
        relay = self._relay(step, relay)
        return replace(step, inputs=tuple(self.in_consumer(source, ways, relay) for source in _inputs(step)))

    def _relay(self, step: Step, later: Step | None) -> Step | None:
        if step.node.does_nothing:
            return later
        return step if isinstance(step.node, Prefetch) and self._placement == "actors" else None

    def _on_actor(self, step: Step, takers_ways: list[Way], relay: Step | None) -> Remote:
        ways: list[Way] = []
        if self._placement == "actors":
            step = self._with_remote_inputs(step, ways, None)
        self.actors[step.name] = Unit(step, tuple(ways))
        takers_ways.append(Way(step.name, relay))
        return Remote(step.name)

    def _with_remote_inputs(self, step: Step, ways: list[Way], relay: Step | None) -> Step:
        relay = self._relay(step, relay)
        inputs = [
            self._with_remote_inputs(source, ways, relay)
            if _rides(source)
            else self._on_actor(source, ways, relay)
            for source in _inputs(step)
        ]
        return replace(step, inputs=tuple(inputs))
