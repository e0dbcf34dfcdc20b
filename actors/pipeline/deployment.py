"""The actors of one attempt at a run: starting, resizing, reading and stopping them."""

import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from typing import Any

from raydata_stats.actors.cluster.machines import Cluster, shortage
from raydata_stats.actors.cluster.start import ray_session
from raydata_stats.actors.pipeline.jobs import ActorTelemetry, RelayJob, StageJob, WorkerJob
from raydata_stats.actors.pipeline.pool import POOL, ActorRequest, PooledActor
from raydata_stats.actors.pipeline.worker_group import Assignment, WorkerGroup
from raydata_stats.actors.shipping.array_delivery import ArrayDelivery
from raydata_stats.actors.shipping.held_generators import HeldGenerators
from raydata_stats.actors.shipping.plan_serialization import (
    DriverEnvironment,
    PlanSerializer,
    without_workers_functions,
)
from raydata_stats.actors.transport.edge import Upstream
from raydata_stats.actors.transport.leased_handle import SHUT_DOWN, LeasedHandle
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.running.executor import Settings
from raydata_stats.engine.streams.stream import POLL_SECONDS, CancelToken, StreamAborted
from raydata_stats.errors import FailedPreconditionError
from raydata_stats.limits import ACTOR_BYTES
from raydata_stats.plan.placement import ProcessLayout, ProcessOps
from raydata_stats.stats.telemetry import StageStats

_READ_SECONDS = 1.0
_EARLY_WORKERS = 4
_MEMORY_SHARE = 0.75  # of what is available, for workers that hold no data yet
_RESERVED = "Another Dataset in this process keeps actors with resources, until it is deleted. "


class SerializedPlan:
    """A layout's functions, pickled once so that every attempt runs the same functions."""

    def __init__(self, layout: ProcessLayout, generators: HeldGenerators | None) -> None:
        self.layout = layout
        processes = layout.actors.values()
        self.serializer = serializer = PlanSerializer(POOL.wait_until_idle, generators)
        self.processes = {
            name: serializer.serialize(without_workers_functions(process.ops[-1]), process.ops)
            for name, process in layout.actors.items()
        }
        self.delegating = {op.name: op for process in processes for op in process.delegating}
        self.calls = {
            name: serializer.serialize(op.node.call(op), [op])  # type: ignore[attr-defined]
            for name, op in self.delegating.items()
        }
        serializer.finish([self.processes, self.calls])


class Deployment:
    def __init__(
        self,
        plan: SerializedPlan,
        settings: Settings,
        cluster: Cluster,
        startup_timeout: float,
        wake: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        """`wake` is called, on any thread, when `reconcile` has something to do."""
        self._serialized, self._settings, self._cluster, self._wake = plan, settings, cluster, wake
        self._startup_timeout = startup_timeout
        self._environment = DriverEnvironment.here(plan.serializer.words)
        self._delivery = ArrayDelivery(plan.serializer)
        self._session = ray_session()
        self._stages: dict[str, Assignment] = {}
        self._relays: dict[str, Assignment] = {}
        self._workers = {
            name: WorkerGroup(op, settings.parallelism(op), startup_timeout, warn)
            for name, op in plan.delegating.items()
        }
        self._untold: dict[str, int] = {}
        self._count_room()
        self._lock = threading.RLock()
        self._started = self._stopped = False
        self.startup: dict[str, float] = {}
        self.died_loading: set[str] = set()
        """The stages of which a new actor died before it was ready."""

    def check_memory(self, available_here: float) -> None:
        """Refuses workers whose processes would swamp their machines before any function had run."""
        counts = {
            group.op.label: min(group.size, group.room) if group.op.node.workers.resources else group.size
            for group in self._workers.values()
            if not group.op.node.autotuned
        }
        asked = [group.op.node.workers.resources for group in self._workers.values()]
        memory = self._cluster.memory_for(asked, available_here + POOL.idle * ACTOR_BYTES)
        most = max(int(_MEMORY_SHARE * memory / ACTOR_BYTES), _EARLY_WORKERS)
        if (total := sum(counts.values())) > most:
            raise FailedPreconditionError(
                f"{' and '.join(counts)} would start {total:,} worker actors. At about "
                f"{ACTOR_BYTES / 1e6:.0f} MB each, {most:,} fit in the {memory / 1e9:.1f} GB that is "
                'available. For calls that mostly wait, pass workers="threads". Otherwise lower '
                "num_parallel_calls."
            )

    def start(self, token: CancelToken) -> dict[str, Upstream]:
        """Returns the consumer's upstreams once the stages are ready, each with at least one of its workers.

        `StreamAborted` means an actor died. Even then the other actors are waited for, so that the next try
        need not start them afresh.
        """
        began, death = time.monotonic(), None
        with self._lock:
            token.check()
            self._load_all()
        waiting = {assignment.loading: assignment for assignment in self._assignments()}
        progressed = time.monotonic()
        while self._needed(waiting):
            for loading in futures.wait(waiting, POLL_SECONDS, futures.FIRST_COMPLETED).done:
                assignment, progressed = waiting.pop(loading), time.monotonic()
                self.startup[assignment.op.name] = progressed - began
                if loading.exception() is None:
                    _check_loaded(assignment)
                    continue
                death = loading.exception()
                if assignment.actor.handle.lease == 1:  # a warm actor may have died while idle
                    self.died_loading.add(assignment.op.name)
            token.check()
            if time.monotonic() - began > POLL_SECONDS:
                with self._lock:
                    for assignment in self._assignments():
                        assignment.actor.watch()
            if ray_session() != self._session:
                raise FailedPreconditionError(SHUT_DOWN)
            if time.monotonic() - progressed > self._startup_timeout and (needed := self._needed(waiting)):
                assignment = max(needed, key=lambda assignment: assignment.actor.spec.resources)
                raise FailedPreconditionError(
                    f"{assignment.op.label} did not start in time: {shortage(assignment.actor.spec)}. "
                    f"{_RESERVED * POOL.reserves_resources()}To wait longer, as for an autoscaler, raise "
                    "options.startup_timeout."
                )
        if death or any(each.actor.dead for each in (*self._stages.values(), *self._relays.values())):
            raise StreamAborted from death  # before any element, which is thus not to blame
        with self._lock:
            self._started = True
            told = self._tell({}, self._update_groups())
        while futures.wait(told, POLL_SECONDS).not_done:  # or a stage would begin without its workers
            token.check()
        self._wake()
        return self._upstreams(self._serialized.layout.consumer)

    def _needed(self, loading: Mapping[futures.Future[Any], Assignment]) -> list[Assignment]:
        """The actors that are still loading, and without which the pipeline cannot start."""
        spare = {
            worker
            for group in self._workers.values()
            if any(worker.loading not in loading for worker in group.assignments)
            for worker in group.starting
        }
        return [assignment for assignment in loading.values() if assignment not in spare]

    def _first_workers(self) -> list[PlannedOp]:
        """An op for each worker that is asked for at once, the maps taking turns.

        Where stages ask for the same resource, each gets one actor before any gets a second.
        """
        asking = [process.resources for process in self._serialized.layout.actors.values()]
        asking += [dict(group.op.node.workers.resources) for group in self._workers.values()]
        stages = Counter(name for resources in asking for name in resources)
        sizes = {
            group: 1 if any(stages[name] > 1 for name in group.op.node.workers.resources) else group.size
            for group in self._workers.values()
        }
        turns = range(max(sizes.values(), default=0))
        return [group.op for turn in turns for group, size in sizes.items() if turn < size]

    def _load_all(self) -> None:
        """Workers come first, then each stage's actor after the actors that it pulls from.

        Warm workers serve from the start. A stage is told of each new worker once the worker is ready.
        """
        layout = self._serialized.layout
        workers = self._first_workers()
        edges = [edge for process in (*layout.actors.values(), layout.consumer) for edge in process.edges]
        relays = {edge.name: edge.relay for edge in edges if edge.relay}
        requests = self._worker_requests(workers)
        for name, process in layout.actors.items():
            storages = [
                op.node.storage for op in process.ops if op.node.storage and op.name not in self._workers
            ]
            requests.append(
                ActorRequest(self._cluster.near(process.resources), process.ops[-1].label, storages)
            )
            requests += [ActorRequest(self._cluster.near({}), "relay")] * (name in relays)
        # Ray starts processes in the order of asking, so most workers of a wide map come after the stages.
        early = min(len(workers), _EARLY_WORKERS * len(self._workers))
        leased = POOL.lease([*requests[:early], *requests[len(workers) :], *requests[early : len(workers)]])
        after_stages = len(requests) - len(workers) + early
        for op, actor in zip(workers, leased[:early] + leased[after_stages:], strict=True):
            self._load_worker(self._workers[op.name], actor, actor.handle.lease > 1)
        actors = iter(leased[early:after_stages])
        for name, process in layout.actors.items():
            worker_pools = {op.name: self._workers[op.name].handles for op in process.delegating}
            job = (
                StageJob,
                self._serialized.processes[name],
                self._settings,
                self._upstreams(process, by_reference := process.by_reference),
                worker_pools,
                by_reference,
            )
            self._stages[name] = stage = self._assign(process.ops[-1], next(actors), *job)
            if relay := relays.get(name):
                actor, upstream = next(actors), Upstream(stage.actor.handle, name, opens=False)
                loading = actor.handle.call(
                    "load", self._environment, RelayJob, relay.label, self._settings, upstream
                )
                self._relays[name] = Assignment(relay, actor, loading)

    def _assign(self, op: PlannedOp, actor: PooledActor, *job: Any) -> Assignment:
        return Assignment(op, actor, self._delivery.load(actor.handle, self._environment, *job))

    def _worker_requests(self, ops: list[PlannedOp]) -> list[ActorRequest]:
        """A request for one more worker of each op."""
        groups, requests = self._workers.values(), []
        placed = Counter(worker.actor.spec.node for group in groups for worker in group.assignments)
        for op in ops:
            spec = self._cluster.spread(op.node.workers.resources, placed)
            placed[spec.node] += 1
            storages = [op.node.storage] if op.node.storage else []
            requests.append(ActorRequest(spec, f"worker of {op.label}", storages))
        return requests

    def _load_worker(self, group: WorkerGroup, actor: PooledActor, serves_at_once: bool = False) -> None:
        assignment = self._assign(group.op, actor, WorkerJob, self._serialized.calls[group.op.name])
        (group.serving if serves_at_once else group.starting).append(assignment)
        actor.machine()
        wake = self._wake
        actor.watch().add_done_callback(lambda _: wake())
        if not serves_at_once:
            assignment.loading.add_done_callback(lambda _: wake())

    def _upstreams(self, process: ProcessOps, by_reference: Collection[str] = ()) -> dict[str, Upstream]:
        assignments = [
            (edge, (self._relays if edge.relay else self._stages)[edge.name]) for edge in process.edges
        ]
        return {
            edge.name: Upstream(assignment.actor.handle, assignment.op.name, edge.name not in by_reference)
            for edge, assignment in assignments
        }

    def _assignments(self) -> list[Assignment]:
        workers = [assignment for group in self._workers.values() for assignment in group.assignments]
        return [*self._stages.values(), *self._relays.values(), *workers]

    @property
    def cores(self) -> float:
        return self._cluster.cores

    def describe_workers(self, stage: StageStats) -> None:
        """Adds to a stage's telemetry where its workers run, and how many more there is room for."""
        if group := self._workers.get(stage.name):
            stage.worker_nodes, stage.workers_waiting = group.machines, group.waiting
            stage.most_workers = len(group.serving) if group.waiting else group.room

    @property
    def changing(self) -> bool:
        """Whether a tuned value still waits for its workers."""
        return bool(self._untold)

    def tune(self, values: Mapping[str, int]) -> None:
        """The values take effect in `reconcile`."""
        with self._lock:
            self._untold.update(values)
            for name in values.keys() & self._workers.keys():
                self._workers[name].size = values[name]

    def reconcile(self) -> dict[str, int]:
        """Starts and ends workers, and tells the stages. Returns the tuned values that now take effect."""
        with self._lock:
            if not self._started or self._stopped or ray_session() != self._session:
                return {}
            if self._workers and self._cluster.is_stale:
                self._cluster.refresh()
                self._count_room()
            changed = self._update_groups()
            values = {name: self._untold.pop(name) for name in self._untold.keys() - self._workers.keys()}
            for name, group in self._workers.items():
                self._start_missing(group)
                if group.op.node.autotuned and not group.changing and name in {*self._untold, *changed}:
                    self._untold.pop(name, None)
                    values[name] = max(len(group.serving), 1)  # fewer than were asked for, if some failed
            self._tell(values, changed)
            return values

    def _update_groups(self) -> dict[str, list[LeasedHandle]]:
        """The serving workers, for each stage where they have changed."""
        return {name: group.handles for name, group in self._workers.items() if group.update(self._cluster)}

    def _tell(
        self, values: dict[str, int], workers: dict[str, list[LeasedHandle]]
    ) -> list[futures.Future[Any]]:
        return [
            stage.actor.handle.call("tune", values, workers)
            for name, stage in self._stages.items()
            if values or any(op.name in workers for op in self._serialized.layout.actors[name].delegating)
        ]

    def _count_room(self) -> None:
        for group in self._workers.values():
            if resources := group.op.node.workers.resources:
                group.room = self._cluster.room_for(resources)

    def _start_missing(self, group: WorkerGroup) -> None:
        if missing := group.missing:
            self._cluster.refresh()
            for actor in POOL.lease(self._worker_requests([group.op] * missing)):
                self._load_worker(group, actor)

    def read(self, fresh: bool) -> list[ActorTelemetry]:
        """Each actor's telemetry: its last report, or with `fresh` a new report if one comes in time."""
        with self._lock:
            assignments = [*self._stages.values(), *self._relays.values()]
            asked = []
            for assignment in assignments if fresh and not self._stopped else ():
                if assignment.telemetry is None or assignment.telemetry.done():
                    assignment.telemetry = assignment.actor.handle.call("read")
                    assignment.asked_at = time.monotonic()
                asked.append(assignment.telemetry)
        futures.wait(asked, _READ_SECONDS)
        for assignment in assignments:
            assignment.last_telemetry = _telemetry(assignment.telemetry) or assignment.last_telemetry
        return [assignment.last_telemetry for assignment in assignments if assignment.last_telemetry]

    def sample(self) -> None:
        """Has the stages find out where their time goes. Each stage tells its workers."""
        with self._lock:
            for stage in self._stages.values() if self._started and not self._stopped else ():
                stage.actor.handle.call("sample")

    def workers_stack(self, name: str) -> list[str]:
        """The call stack of a worker of this stage that has long been on one task."""
        with self._lock:
            serving = self._workers[name].serving if name in self._workers and not self._stopped else []
            asked = [assignment.actor.handle.call("read") for assignment in serving]
        futures.wait(asked, _READ_SECONDS)
        return next((list(told.stack) for call in asked if (told := _telemetry(call)) and told.stack), [])

    def silences(self) -> dict[str, float]:
        """For each stage whose actor is frozen, how long `read` has gone unanswered."""
        now = time.monotonic()
        assignments = [*self._stages.values(), *self._relays.values()] if self._started else []
        return {
            each.op.name: now - each.asked_at
            for each in assignments
            if each.telemetry and not (self._stopped or each.telemetry.done())
            if now - each.asked_at >= _READ_SECONDS
        }

    def stop(self, read: bool) -> None:
        """Gives the actors back. With `read`, first takes the actors' last telemetry."""
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            reporting = [*self._stages.values(), *self._relays.values()] if read else []
            assignments = self._assignments()[::-1]
            for assignment in assignments:
                assignment.actor.watch()
                assignment.telemetry = assignment.actor.handle.call("stop", assignment in reporting)
                assignment.actor.was_starting = (
                    assignment.actor.handle.lease == 1 and not assignment.loading.done()
                )
                if assignment.actor.spec.resources and not assignment.loading.done():  # perhaps never free
                    assignment.actor.kill()
            POOL.release([assignment.actor for assignment in assignments])
        futures.wait(
            [assignment.telemetry for assignment in reporting if assignment.telemetry], _READ_SECONDS
        )

    def cause_of_death(self, name: str) -> str:
        """What Ray says of the death of a stage's actor."""
        errors = [
            assignment.actor.hold.exception()
            for assignment in self._assignments()
            if assignment.op.name == name and assignment.actor.dead
        ]
        return str(errors[0]).splitlines()[-1].partition(" Some common causes")[0] if errors else ""


def _telemetry(call: futures.Future[bytes | None] | None) -> ActorTelemetry | None:
    answer = call.result() if call and call.done() and call.exception() is None else None
    return pickle.loads(answer) if answer else None


def _check_loaded(assignment: Assignment) -> None:
    if failure := assignment.loading.result():
        failure.stage = assignment.op.label
        advice = (
            " Every node must be able to import what its function refers to: install it there, or ship it "
            "in a working_dir."
        )
        raise FailedPreconditionError(
            f"{assignment.op.label} could not be loaded in its actor: {failure.error!r}."
            + advice * isinstance(failure.error, ImportError | AttributeError)
        ) from failure.exception()
