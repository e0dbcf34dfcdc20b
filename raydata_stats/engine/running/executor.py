"""One process's part of a run."""

import functools
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from raydata_stats.engine.calls.coroutine_workers import CoroutinePool
from raydata_stats.engine.calls.daemon_threads import Join, run_in_thread
from raydata_stats.engine.calls.process_workers import ProcessWorkerPool, Roster
from raydata_stats.engine.calls.thread_workers import ThreadWorkerPool
from raydata_stats.engine.calls.workers import WorkerPool
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, INNER_CHUNK_ELEMENTS, Position
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.function import CallSpec, is_async
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.measuring.meter import Meter
from raydata_stats.engine.node import PlannedOp, Remote
from raydata_stats.engine.running.stage import Stage
from raydata_stats.engine.streams.chunk_size import ChunkSize
from raydata_stats.engine.streams.stream import CancelToken, Stream
from raydata_stats.options import AUTOTUNE
from raydata_stats.stats.telemetry import StageStats

FIRST_CAPACITY = 2
"""Where a prefetch under AUTOTUNE starts."""
_FIRST_COROUTINES = 16
_THROTTLED_SECONDS = 30.0
_FEW_THREADS = 16


class Edge(Protocol):
    """The way to an op in another process."""

    def open(self, epoch_context: EpochContext, position: Position, token: CancelToken) -> Stream: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Settings:
    """What every process of a run is told."""

    compile_inner: Callable[[Any, PlannedOp], PlannedOp]
    """Turns a dataset made inside an op's function into ops."""
    cores: float = 1.0
    throttled: bool = False
    """Set after repeated deaths: little is read ahead, so that little is lost with the next death."""
    earlier_telemetry: Mapping[str, StageStats] = field(default_factory=dict)
    """The telemetry from before the stages were last rebuilt."""
    tuned: Mapping[str, int] = field(default_factory=dict)
    """What AUTOTUNE has arrived at so far, by stage."""
    chunk_elements: int = 0
    most_workers: Mapping[str, int] = field(default_factory=dict)
    """For the stages that ask for resources, how many such actors the cluster has room for."""
    strict_replay: bool = True
    """Unset to go on after an interrupt, once the loop has been warned that a generator does not repeat."""
    sampled: bool = False
    """Whether an aggregator wants to know where the time goes."""
    reorder_bytes: int = 1 << 28
    """What each parallel stage may hold of the results that wait for an earlier result."""
    as_it_ran: Callable[[PlannedOp, tuple[str, ...]], PlannedOp] = lambda op, _: op
    """Gives an op the quirks of its epoch."""

    def parallelism(self, op: PlannedOp) -> int:
        workers = op.node.workers
        first = 1 if workers.resources else min(max(int(self.cores), 2), 4)
        first = _FIRST_COROUTINES if workers.kind == "coroutines" else first
        return self.tuned.get(op.qualified_name, first) if workers.count == AUTOTUNE else workers.count

    def capacity(self, op: PlannedOp) -> int:
        capacity = op.node.read_ahead
        return self.tuned.get(op.qualified_name, FIRST_CAPACITY) if capacity == AUTOTUNE else capacity


class Executor:
    def __init__(self, settings: Settings, machine: str, sender: str = "") -> None:
        """`sender` is the op whose chunks go to another process. The consumer's process has none."""
        self.compile_inner = settings.compile_inner
        self.strict_replay = settings.strict_replay
        self.token = CancelToken()
        self.edges: dict[str, Edge] = {}
        self.worker_pools: dict[str, Roster] = {}
        """Worker actors, by their op's name. Other parallel ops get threads."""
        self._settings = settings
        self._sender = sender
        self._sampled = settings.sampled
        self._process = f"actor {sender}" if sender else "consumer"
        self._machine = machine
        self._meters: dict[str, Meter] = {}
        self._chunk_sizes: dict[str, ChunkSize] = {}
        self._joins: list[Join] = []
        self._prune_at = _FEW_THREADS
        self._lock = threading.Lock()
        self._throttled_until = time.monotonic() + _THROTTLED_SECONDS * settings.throttled

    def throttled(self) -> bool:
        return time.monotonic() < self._throttled_until

    def _chunk_ceiling(self, op: str, chunks: int, boxed: bool) -> int:
        """After repeated deaths chunks grow slowly, so that what precedes a fatal element is delivered."""
        most = self._settings.chunk_elements or (
            INNER_CHUNK_ELEMENTS if boxed and op != self._sender else CHUNK_ELEMENTS
        )
        return min(1 + chunks // 64, most) if self.throttled() else most

    def open(
        self, op: PlannedOp | Remote, epoch_context: EpochContext, position: Position, token: CancelToken
    ) -> Stream:
        if isinstance(op, Remote):
            return self.edges[op.name].open(epoch_context, position, token)
        if epoch_context.quirks:
            op = self._settings.as_it_ran(op, epoch_context.quirks)
        return Stage(self, op, epoch_context, position, token)

    def worker_pool(self, op: PlannedOp, call: CallSpec, token: CancelToken, wakeup: Wakeup) -> WorkerPool:
        if roster := self.worker_pools.get(op.qualified_name):
            return ProcessWorkerPool(roster, self.meter(op), wakeup)
        if is_async(call.function):
            return CoroutinePool(call, self.meter(op), wakeup, bool(self._sender))
        return ThreadWorkerPool(call, token, self.meter(op), wakeup, self.start)

    def meter(self, op: PlannedOp) -> Meter:
        with self._lock:
            if op.qualified_name not in self._meters:
                stats = self._settings.earlier_telemetry.get(op.qualified_name) or self.described(op)
                stats.process, stats.node = self._process, self._machine
                stats.parallelism = self._settings.parallelism(op)
                stats.capacity = self._settings.capacity(op)
                stats.reorder_bytes = self._settings.reorder_bytes if stats.workers else 0
                users_code = op.node.runs_users_code and stats.workers != "actors"
                self._meters[op.qualified_name] = Meter(stats, users_code)
                if self._sampled and not stats.prefetches:
                    self._meters[op.qualified_name].profile.start()
            return self._meters[op.qualified_name]

    def chunk_size(self, op: PlannedOp) -> ChunkSize:
        """Like a meter, a `ChunkSize` lasts for all of the op's passes."""
        if (name := op.qualified_name) not in self._chunk_sizes:
            ceiling = functools.partial(self._chunk_ceiling, name)
            self._chunk_sizes.setdefault(name, ChunkSize(ceiling, op.replays_calls))
        return self._chunk_sizes[name]

    def sample(self, wanted: bool) -> None:
        with self._lock:
            self._sampled = wanted
            for meter in self._meters.values():
                if not meter.stats.prefetches:
                    meter.profile.start() if wanted else meter.profile.stop()

    def described(self, op: PlannedOp) -> StageStats:
        node = op.node
        return StageStats(
            name=op.qualified_name,
            kind=node.kind,
            traits=sorted(trait.value for trait in node.traits),
            label=op.label,
            location=node.location,
            inputs=[
                source.qualified_name if isinstance(source, PlannedOp) else source.name
                for source in op.inputs
            ],
            parent=op.parent,
            workers=self._workers_of(op),
            autotuned=node.autotuned,
            cardinality=op.cardinality,
            most_workers=self._settings.most_workers.get(op.qualified_name, 0),
        )

    def _workers_of(self, op: PlannedOp) -> str:
        if op.qualified_name in self.worker_pools:
            return "actors"
        if is_async(getattr(op.node, "function", None)):
            return "coroutines"
        return op.node.workers.kind and "threads"

    def telemetry(self) -> list[StageStats]:
        return [meter.read() for meter in list(self._meters.values())]

    def buffers(self) -> list[StageStats]:
        """The prefetches' telemetry, uncopied. Their counts and fill are always up to date."""
        return [meter.stats for meter in list(self._meters.values()) if meter.stats.capacity]

    def tune(self, values: Mapping[str, int]) -> None:
        for name in values.keys() & self._meters.keys():
            stats = self._meters[name].stats
            if stats.capacity:
                stats.capacity = values[name]
            else:
                stats.parallelism = values[name]

    def start(self, function: Callable[[], None]) -> Join:
        """Runs a function on another thread, which `close` waits for.

        The loop's process is the user's, so no idle thread is left in it.
        """
        join = run_in_thread(function, lambda: bool(self._sender))
        with self._lock:
            self._joins.append(join)
            if len(self._joins) > self._prune_at:
                self._joins = [each for each in self._joins if not each(0)]
                self._prune_at = _FEW_THREADS + 2 * len(self._joins)
        return join

    def close(self, seconds: float) -> bool:
        """After cancelling, closes the edges and waits for the threads. Returns whether they all ended."""
        self.sample(False)
        for edge in self.edges.values():
            edge.close()
        deadline = time.monotonic() + seconds
        while running := [join for join in self._joins if not join(0)]:
            if time.monotonic() >= deadline:
                return False
            running[0](deadline - time.monotonic())
        return True
