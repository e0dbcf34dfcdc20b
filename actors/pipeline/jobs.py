"""What an actor does during one lease: run ops, relay a prefetch's chunks, or be a map's worker."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

from raydata_stats.actors.cluster.machines import machine_name
from raydata_stats.actors.pipeline.actor_workers import ActorWorkerPool
from raydata_stats.actors.shipping.plan_serialization import SerializedValue
from raydata_stats.actors.transport.edge import ActorEdge, PullReply, Upstream
from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.actors.transport.references import Stored, references_in, set_aside
from raydata_stats.engine.calls.caller import Caller, Outcome, Task
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import Chunk, Part, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.serialization import SerializedChunk, deserialize, serialize
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.global_rng import CallSeeder, seed_process
from raydata_stats.engine.measuring.meter import Usage
from raydata_stats.engine.measuring.sizes import process_memory
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.running.executor import Executor, Settings
from raydata_stats.engine.sampling.sampler import Profile
from raydata_stats.engine.streams.stream import CancelToken
from raydata_stats.sources.generator import FromGenerator
from raydata_stats.stats.ledger import Ledger
from raydata_stats.stats.telemetry import StageStats

_JOIN_SECONDS = 60.0
_MEMORY_SECONDS = 0.25


class ActorTelemetry(NamedTuple):
    """A process's telemetry, and the time that the process spent on stages that are described elsewhere."""

    stages: list[StageStats]
    handoff: dict[str, float]
    cpu: dict[str, float]
    stack: Sequence[str] = ()
    """The call stack, if the process is a worker."""
    calls: range | None = None
    """The positions of the calls that a worker is making."""


class Replies(NamedTuple):
    next: Callable[[], PullReply]
    close: Callable[[], None]


def connect(executor: Executor, upstreams: Mapping[str, Upstream]) -> Callable[[], dict[str, float]]:
    """Gives an executor its edges. Returns a function that reads the time spent on each edge."""
    edges = {name: ActorEdge(upstream, executor.throttled) for name, upstream in upstreams.items()}
    executor.edges.update(edges)
    return lambda: {name: edge.handoff for name, edge in edges.items()}


class _CpuClock:
    """This process's CPU time since its first piece of work, which is mostly imports."""

    def __init__(self) -> None:
        self._mark: float | None = None

    def start(self) -> None:
        self._mark = self._mark or time.process_time()

    def read(self) -> float:
        return time.process_time() - self._mark if self._mark else 0.0


def _first_to_draw(last: PlannedOp) -> PlannedOp:
    """The op that a process is seeded for. A function before a shard must do the same on every rank."""
    calling = (op for op in last.walk() if op.node.calls_function)
    return next((op for op in calling if op.node.workers.kind != "actors"), last)


def _seeded_positions(last: PlannedOp, used: int) -> tuple[int, int]:
    """The positions for which the global and the held random generators are seeded.

    A `from_generator` resumes by running again from its start, so it needs its first random numbers again.
    """
    if not any(op.inputs for op in last.walk() if op.node.calls_function):
        return 0, 0
    return used, 0 if any(isinstance(op.node, FromGenerator) for op in last.walk()) else used


class StageJob:
    def __init__(
        self,
        serialized: SerializedValue,
        settings: Settings,
        upstreams: Mapping[str, Upstream],
        workers: Mapping[str, Sequence[LeasedHandle]],
        by_reference: Collection[str] = (),
    ) -> None:
        """`by_reference` names the ops whose elements nothing in this process looks at."""
        self._op: PlannedOp = serialized.open()
        self.label = self._op.label
        self.storages = [op.node.storage for op in self._op.walk()]
        self._executor = executor = Executor(settings, machine_name(), self._op.name)
        self.token = executor.token
        self._handoffs = connect(executor, upstreams)
        self._worker_pools = {
            op.name: ActorWorkerPool(op.name, op.label, op.name in by_reference)
            for op in self._op.walk()
            if op.name in workers
        }
        executor.worker_pools.update(self._worker_pools)
        for op in self._op.walk():
            executor.meter(op)
        self.tune({}, workers)
        self._stats = executor.meter(self._op).stats
        self._cpu = _CpuClock()

    def open(self, epoch_context: EpochContext, position: Position, token: CancelToken) -> Replies:
        if key := epoch_context.global_key(_first_to_draw(self._op)):
            seed_process(key, *_seeded_positions(self._op, position.used))
        stream = self._executor.open(self._op, epoch_context, position, token)
        made_at: float | None = None

        def reply() -> PullReply:
            nonlocal made_at
            if made_at is not None:  # packing and sending the last chunk were on this thread
                self._stats.handoff += time.thread_time() - made_at
            while not (chunk := stream.pull(True)):
                pass
            made_at = time.thread_time()
            self._cpu.start()
            return PullReply(serialize(chunk, self.label), chunk.ends, references_in(chunk.parts))

        return Replies(reply, stream.close)

    def tune(self, values: Mapping[str, int], workers: Mapping[str, Sequence[LeasedHandle]]) -> None:
        for name in workers.keys() & self._worker_pools.keys():
            self._worker_pools[name].assign(workers[name])
        self._executor.tune(values)

    def sample(self) -> None:
        self._executor.sample(True)

    def read(self) -> ActorTelemetry:
        return ActorTelemetry(self._executor.telemetry(), self._handoffs(), {self._op.name: self._cpu.read()})

    def close(self) -> bool:
        for worker_pool in self._worker_pools.values():
            worker_pool.close()
        return self._executor.close(_JOIN_SECONDS)


class RelayJob:
    """Reads ahead for a prefetch, and passes the chunks on unopened."""

    storages = ()

    def __init__(self, label: str, settings: Settings, upstream: Upstream) -> None:
        self.label = label
        executor = Executor(settings, "")
        self.token = executor.token
        self._edge = ActorEdge(upstream, executor.throttled)
        self._cpu = _CpuClock()

    def open(self, epoch_context: EpochContext, position: Position, token: CancelToken) -> Replies:
        pulls = self._edge.pulls(epoch_context, position, token)

        def reply() -> PullReply:
            reply = pulls.take(True)
            assert reply is not None
            self._cpu.start()
            return reply

        return Replies(reply, pulls.close)

    def read(self) -> ActorTelemetry:
        return ActorTelemetry([], {}, {self._edge.upstream.stage: self._cpu.read()})

    def close(self) -> bool:
        self._edge.close()
        return True


class WorkerJob:
    def __init__(self, serialized: SerializedValue) -> None:
        call: CallSpec = serialized.open()
        self.label = call.label
        self.storages = [call.storage]
        self.token = CancelToken()
        self._caller = Caller(call, self.token, CallSeeder())
        self._cpu = _CpuClock()
        self._reported = 0.0
        self._profile = Profile(call.users_code)
        self._since = self._memory_due = 0.0
        self._memory = 0

    def work(self, serialized: SerializedChunk, *rest_of_task: Any) -> tuple[SerializedChunk, Outcome]:
        return self._answer(self._outcome(deserialize(serialized).parts[0], rest_of_task))

    def work_by_reference(
        self, stored: SerializedChunk | None, keeps: bool, serialized: SerializedChunk, *rest_of_task: Any
    ) -> tuple[tuple[SerializedChunk, Outcome], SerializedChunk | None]:
        """`stored` is the object that holds the task's elements, if any. `keeps` sets results aside."""
        given = deserialize(serialized).parts[0]
        outcome = self._outcome(cast(Stored, given).opened(stored) if stored else given, rest_of_task)
        blocks = set_aside(outcome.results, self.label) if keeps else None
        return self._answer(outcome), blocks

    def _answer(self, outcome: Outcome) -> tuple[SerializedChunk, Outcome]:
        return serialize(outcome.results, self.label), outcome._replace(results=Chunk())

    def _outcome(self, given: Part, rest_of_task: tuple[Any, ...]) -> Outcome:
        if isinstance(given, Failure):  # an unpicklable element. The stage hands out the rest again
            return Outcome(Chunk([given], Ledger.blank(1)), Usage())
        task, self._since = Task(cast(Block, given), *rest_of_task), time.monotonic()
        if task.sampled and not self._profile.is_on:
            self._profile.start()
        outcome = self._caller.work(task, self._profile)
        if task.sampled:
            self._profile.count_work(outcome.usage.wall)
            lines = self._profile.take()
            if self._since >= self._memory_due:
                self._memory, self._memory_due = process_memory(), self._since + _MEMORY_SECONDS
            outcome = outcome._replace(lines=() if outcome.warming else lines, memory=self._memory)
        self._cpu.start()
        before, self._reported = self._reported, self._cpu.read()
        return outcome._replace(process_cpu=self._reported - before)

    def read(self) -> ActorTelemetry:
        stack = self._profile.stack() if time.monotonic() - self._since >= 1 else ()
        return ActorTelemetry([], {}, {}, stack, self._caller.calls_in_hand())

    def close(self) -> bool:
        self._profile.stop()
        self._caller.close()
        return True
