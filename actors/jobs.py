"""What an actor does during one lease: run steps, relay a prefetch's chunks, or be a map's worker."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from raydata_stats.actors.cluster import machine_name
from raydata_stats.actors.crew import ActorCrew
from raydata_stats.actors.edge import ActorEdge, Reply, Source
from raydata_stats.actors.post import Post
from raydata_stats.actors.shipping import Shipment
from raydata_stats.engine.blocks import Block
from raydata_stats.engine.calls import Call, Caller, Outcome, Task
from raydata_stats.engine.chunk import Chunk, Failure, Halt, Opening, Position, Token
from raydata_stats.engine.host import Host, Settings
from raydata_stats.engine.node import Step
from raydata_stats.engine.wire import Parcel, pack, unpack
from raydata_stats.stats.telemetry import StageStats

_JOIN_SECONDS = 60.0


class Reading(NamedTuple):
    """A process's telemetry, and what it spent on stages that are described elsewhere."""

    stages: list[StageStats]
    handoff: dict[str, float]
    cpu: dict[str, float]


class Replies(NamedTuple):
    next: Callable[[], Reply]
    close: Callable[[], None]


def connect(host: Host, sources: Mapping[str, Source]) -> Callable[[], dict[str, float]]:
    """Gives a host its edges. Returns a function that reads the time spent on each."""
    edges = {name: ActorEdge(source, host.careful) for name, source in sources.items()}
    host.edges.update(edges)
    return lambda: {name: edge.handoff for name, edge in edges.items()}


class _CpuClock:
    """This process's CPU time since its first piece of work, which is mostly imports."""

    def __init__(self) -> None:
        self._mark: float | None = None

    def start(self) -> None:
        self._mark = self._mark or time.process_time()

    def read(self) -> float:
        return time.process_time() - self._mark if self._mark else 0.0


class StageJob:
    def __init__(
        self,
        shipment: Shipment,
        settings: Settings,
        sources: Mapping[str, Source],
        workers: Mapping[str, Sequence[Post]],
    ) -> None:
        self._step: Step = shipment.open()
        self.label = self._step.label
        self.keeps = [step.node.keep for step in self._step.walk()]
        self._host = host = Host(settings, machine_name(), self._step.name)
        self.token = host.token
        self._handoffs = connect(host, sources)
        self._crews = {step.name: ActorCrew(step.label) for step in self._step.walk() if step.name in workers}
        host.crews.update(self._crews)
        for step in self._step.walk():
            host.meter(step)
        self.tune({name: len(posts) for name, posts in workers.items()}, workers)
        self._stats = host.meter(self._step).stats
        self._cpu = _CpuClock()

    def open(self, opening: Opening, position: Position, token: Token) -> Replies:
        stream = self._host.open(self._step, opening, position, token)
        made_at: float | None = None

        def reply() -> Reply:
            nonlocal made_at
            if made_at is not None:  # packing the last chunk, and Ray's sending it, were on this thread
                self._stats.handoff += time.thread_time() - made_at
            while not (chunk := stream.pull(True)):
                pass
            made_at = time.thread_time()
            self._cpu.start()
            return Reply(pack(chunk, self.label), chunk.ends)

        return Replies(reply, stream.close)

    def tune(self, values: Mapping[str, int], hired: Mapping[str, Sequence[Post]]) -> None:
        for name, crew in self._crews.items():
            crew.hire(hired.get(name, ()), values.get(name, crew.size))
        self._host.tune(values)

    def read(self) -> Reading:
        return Reading(self._host.telemetry(), self._handoffs(), {self._step.name: self._cpu.read()})

    def close(self) -> bool:
        for crew in self._crews.values():
            crew.dismiss()
        return self._host.close(_JOIN_SECONDS)


class RelayJob:
    """Reads ahead for a prefetch, and passes the chunks on unopened."""

    keeps = ()

    def __init__(self, label: str, settings: Settings, source: Source) -> None:
        self.label = label
        host = Host(settings, "")
        self.token = host.token
        self._edge = ActorEdge(source, host.careful)
        self._cpu = _CpuClock()

    def open(self, opening: Opening, position: Position, token: Token) -> Replies:
        pulls = self._edge.pulls(opening, position, token)

        def reply() -> Reply:
            reply = pulls.take(True)
            assert reply is not None
            self._cpu.start()
            return reply

        return Replies(reply, pulls.close)

    def read(self) -> Reading:
        return Reading([], {}, {self._edge.source.stage: self._cpu.read()})

    def close(self) -> bool:
        self._edge.close()
        return True


class WorkerJob:
    def __init__(self, shipment: Shipment) -> None:
        call: Call = shipment.open()
        self.label = call.label
        self.keeps = [call.keep]
        self.token = Token()
        self._caller = Caller(call, self.token)
        self._cpu = _CpuClock()
        self._reported = 0.0

    def work(self, parcel: Parcel, first: int, entropy: tuple[int, ...] | None) -> tuple[Parcel, Outcome]:
        parts = unpack(parcel).parts
        for part in parts:
            if isinstance(part, Failure):  # an element that could not be pickled
                raise Halt(failure=part)
        outcome = self._caller.work(Task(cast(Block, parts[0]), first, entropy))
        self._cpu.start()
        before, self._reported = self._reported, self._cpu.read()
        results = pack(outcome.results, self.label)
        return results, outcome._replace(results=Chunk(), process_cpu=self._reported - before)

    def close(self) -> bool:
        self._caller.close()
        return True
