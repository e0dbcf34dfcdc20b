"""The processes that make a run's chunks, rebuilt whenever a process dies."""

import copy
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from raydata_stats.actors.cluster import machines as cluster
from raydata_stats.actors.cluster.start import ensure_ray, ray_session
from raydata_stats.actors.pipeline.deployment import Deployment, SerializedPlan
from raydata_stats.actors.pipeline.jobs import ActorTelemetry, connect
from raydata_stats.actors.shipping.held_generators import HeldGenerators
from raydata_stats.actors.shipping.plan_serialization import as_it_ran, compile_inner
from raydata_stats.actors.transport.leased_handle import SHUT_DOWN
from raydata_stats.driver.machine import available_memory, usable_cores
from raydata_stats.driver.monitor import show
from raydata_stats.engine.data.chunk import Chunk, Position
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.history import GeneratorChangedError
from raydata_stats.engine.interrupts import LoopWait, Wakeup, raised_by_handler
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.running.executor import Executor, Settings
from raydata_stats.engine.streams.read_ahead import ReadAhead
from raydata_stats.engine.streams.reorder_budget import reorder_bytes
from raydata_stats.engine.streams.stream import POLL_SECONDS, CancelToken, Stream, StreamAborted
from raydata_stats.errors import FailedPreconditionError, StageDiedError
from raydata_stats.limits import MAX_TRIES
from raydata_stats.operators.old_checkpoints import seeds_held_generators
from raydata_stats.plan.ops import Plan
from raydata_stats.plan.placement import place
from raydata_stats.service.client import client_at
from raydata_stats.stats.telemetry import RunStats, StageStats

_RECENT_SECONDS = 30.0
_JOIN_SECONDS = 1.0
_STACK_AFTER = 2.0  # seconds
_MOST_STARTS = 100  # in a row, in each of which some actor died

_inherited: list[object] = []
"""In a forked child, the parent's stages. Using or closing those would disturb the parent's open files."""


def _warn_aside(warn: Callable[[str], None], message: str) -> None:
    try:
        warn(message)
    except Warning as error:  # a filter has made the warning an error, which must not cut the caller short
        show(error)


class _Attempt:
    """The consumer's part of a run, and the actors that it pulls from, until an actor dies."""

    def __init__(self, settings: Settings, deployment: Deployment | None, token: CancelToken) -> None:
        self.executor = Executor(settings, cluster.machine_name())
        self.deployment = deployment
        self.token = CancelToken(token)
        self.handoffs: Callable[[], dict[str, float]] = dict
        self.earlier_telemetry = settings.earlier_telemetry

    def stop(self, read: bool) -> None:
        self.token.cancel()
        if self.deployment is not None:
            self.deployment.stop(read)

    def stages(self, fresh: bool) -> dict[str, StageStats]:
        reports = self.deployment.read(fresh) if self.deployment else []
        reports.append(ActorTelemetry(self.executor.telemetry(), self.handoffs(), {}))
        stages = {stage.name: copy.copy(stage) for telemetry in reports for stage in telemetry.stages}
        startup = self.deployment.startup if self.deployment else {}
        for name, stage in stages.items():
            stage.handoff += sum(telemetry.handoff.get(name, 0.0) for telemetry in reports)
            stage.process_cpu += sum(telemetry.cpu.get(name, 0.0) for telemetry in reports)
            stage.startup += startup.get(name, 0.0)
            if self.deployment:
                self.deployment.describe_workers(stage)
            if fresh and self.deployment and stage.workers == "actors" and stage.stuck >= _STACK_AFTER:
                stage.stack = self.deployment.workers_stack(name)
        return {**self.earlier_telemetry, **stages}


@dataclass
class _Rebuild:
    """A new attempt that is needed, because the actor of the stage `lost` died, or an interrupt or a fork."""

    position: int
    lost: str = ""
    strict_replay: bool = True
    wanted: bool = False
    """Set once the old stream is closed."""
    begun: bool = False
    done: bool = False


class Supervisor:
    """One thread at a time may start the run and pull. Any thread may read, tune and stop the run."""

    def __init__(
        self,
        plan: Plan,
        epoch_context: EpochContext,
        tuned: dict[str, int],
        wake: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        """`wake` asks for a call of `reconcile`, on another thread."""
        self.token = CancelToken()
        self._plan, self._tuned, self._wake, self._warn = plan, tuned, wake, warn
        self._layout = place(plan.op, plan.options.placement)
        seeds_held = seeds_held_generators(epoch_context.quirks)
        generators = HeldGenerators(plan.node, epoch_context.path[0]) if seeds_held else None
        self._serialized = SerializedPlan(self._layout, generators) if self._layout.actors else None
        self._attempt: _Attempt | None = None
        self._stream: Stream | None = None
        self._pulling = threading.Lock()
        self._puller = 0  # the thread that pulled last
        self._chunk, self._chunk_at = Chunk(), -1  # the last chunk, and the items before it
        self._rebuild: _Rebuild | None = None
        self._rebuilt = Wakeup()
        self._error: BaseException | None = None
        self._undisturbed = False  # whether a chunk has come, and nothing has died since
        self._session = ""
        self._sampled = self._stopped = False
        self._deaths: list[tuple[str, int, float]] = []  # the stage, the consumer's position, the time
        cores = usable_cores()
        self.description = RunStats(
            "",
            placement=plan.options.placement,
            cores=cores,
            machine_cores=cores,
            memory=available_memory(),
        )

    def start(self) -> None:
        if self._serialized is not None:
            ensure_ray()
            self._session = ray_session()
        for scope in self._plan.scopes:
            client_at(scope.address).connect()
        self._deploy({}, False, True)

    def _deploy(self, earlier: dict[str, StageStats], throttled: bool, strict_replay: bool) -> None:
        deaths: dict[str, int] = {}  # while loading, in a row
        for _ in range(_MOST_STARTS):
            try:
                return self._try(earlier, throttled, strict_replay)
            except StreamAborted as aborted:
                assert self._attempt is not None and self._attempt.deployment is not None
                self._attempt.stop(False)
                deaths = {name: deaths.get(name, 0) + 1 for name in self._attempt.deployment.died_loading}
                for name in (name for name, count in deaths.items() if count >= MAX_TRIES):
                    reason = f"{self._label(name)} died {MAX_TRIES} times while starting"
                    raise StageDiedError(f"{reason}: {aborted.__cause__}") from None
        raise StageDiedError(f"An actor died during each of {_MOST_STARTS} tries to start the pipeline")

    def _try(self, earlier: dict[str, StageStats], throttled: bool, strict_replay: bool) -> None:
        settings = Settings(
            compile_inner,
            self.description.cores,
            throttled,
            copy.deepcopy(earlier),
            dict(self._tuned),
            self._plan.options._chunk_elements,
            as_it_ran=as_it_ran,
            strict_replay=strict_replay,
            sampled=self._sampled,
            reorder_bytes=reorder_bytes(self._plan.options.reorder_buffer_bytes, self.description.memory),
        )
        deployment = None
        if self._serialized is not None:
            if ray_session() != self._session:
                raise FailedPreconditionError(SHUT_DOWN)
            nodes = cluster.Cluster(self._plan.options.hide_gpus)
            self.description.cores = nodes.cores or self.description.machine_cores
            asking = {op.name: op.node.workers.resources for op in self._plan.op.walk()}
            room = {name: nodes.room_for(resources) for name, resources in asking.items() if resources}
            settings = replace(settings, cores=self.description.cores, most_workers=room)
            timeout = self._plan.options.startup_timeout
            warn = functools.partial(_warn_aside, self._warn)
            deployment = Deployment(self._serialized, settings, nodes, timeout, self._wake, warn)
            if self._attempt is None:
                deployment.check_memory(self.description.memory)
        self._attempt = attempt = _Attempt(settings, deployment, self.token)
        for op in self._layout.consumer.ops:
            attempt.executor.meter(op)
        if deployment is not None:
            attempt.handoffs = connect(attempt.executor, deployment.start(attempt.token))

    def pull(
        self, epoch_context: Callable[[], EpochContext], position: Position, wait: LoopWait
    ) -> Chunk | None:
        """The chunk that follows `position`, with at least one item; or None if the time to wait is over.

        `position` is where the last chunk ended or, to get that chunk again after an interrupt, its start.
        """
        with self._pulling:
            self._puller = threading.get_ident()
            while self._chunk_at != position.used and not wait.is_over:
                try:
                    wait.run(self._advance, epoch_context, position)
                except BaseException as error:
                    wait.interrupt = wait.interrupt or wait.interrupt_behind(error)
                    if self._rebuild is not None:
                        self._drop_stream()
                    if wait.interrupt is None:
                        raise
            if wait.interrupt is not None:
                raise wait.interrupt
            return self._chunk if self._chunk_at == position.used else None

    def _advance(self, epoch_context: Callable[[], EpochContext], position: Position) -> None:
        """Pulls once, or waits a moment for a new attempt."""
        self.token.check()
        if self._error is not None:
            raise self._error
        if (rebuild := self._rebuild) is not None and not rebuild.done:
            return self._await(rebuild)
        # Unless the pull returns, an operator may have been left anywhere.
        self._rebuild = rebuild = _Rebuild(position.used)
        try:
            self._stream = self._stream or self._open(epoch_context, position)
            chunk = self._stream.pull(True)
        except StreamAborted as aborted:
            self._diagnose(aborted, rebuild)
            return self._drop_stream()
        if chunk:
            self._chunk, self._chunk_at, self._rebuild, self._undisturbed = chunk, position.used, None, True
        self._rebuild = None

    def _open(self, epoch_context: Callable[[], EpochContext], position: Position) -> Stream:
        assert self._attempt is not None
        executor, op = self._attempt.executor, self._layout.consumer.op
        opener = functools.partial(executor.open, op, epoch_context(), position)
        if self._plan.options.timeout and isinstance(op, PlannedOp) and not op.node.read_ahead:
            ahead = ReadAhead(opener, self._attempt.token)  # the loop could not leave a call that it made
            executor.start(ahead.fill)
            return ahead
        return opener(self._attempt.token)

    def _diagnose(self, aborted: StreamAborted, rebuild: _Rebuild) -> None:
        if aborted.failure is None:
            rebuild.lost, self._undisturbed = aborted.lost or "an actor", False
        elif self._undisturbed and isinstance(aborted.failure.error, GeneratorChangedError):
            rebuild.strict_replay = False
            self._warn(
                f"After an interrupt or a fork, {aborted.failure.stage} had to be run again, and gave other "
                "elements than before. It goes on from the same position: unless its elements are "
                "independent draws, some are lost or repeated in this epoch."
            )
        else:
            self._error = aborted.failure.exception()

    def _await(self, rebuild: _Rebuild) -> None:
        """Actors are started on another thread, where no signal handler can cut that short."""
        self._drop_stream()
        if self._serialized is None:
            self._recover(rebuild)
            rebuild.done = True
            return
        if not rebuild.wanted:
            rebuild.wanted = True
            self._wake()
        self._rebuilt.wait(POLL_SECONDS)

    def _recover_aside(self, rebuild: _Rebuild) -> None:
        try:
            self._recover(rebuild)
        except BaseException as error:
            self._error = error
        else:
            rebuild.done = True
        self._rebuilt.set()

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and self._attempt is not None:
            self._attempt.token.cancel()
            stream.close()

    def _recover(self, rebuild: _Rebuild) -> None:
        attempt, now, lost, position = self._attempt, time.monotonic(), rebuild.lost, rebuild.position
        self.token.check()
        if attempt is None:  # in a forked child
            return self._deploy({}, False, rebuild.strict_replay)
        attempt.stop(True)
        attempt.executor.close(_JOIN_SECONDS)
        recent = [death for death in self._deaths if death[1] == position or now - death[2] < _RECENT_SECONDS]
        self._deaths = [*recent, (lost, position, now)] if lost else recent
        if attempt.deployment and sum(death[:2] == (lost, position) for death in self._deaths) >= MAX_TRIES:
            raise StageDiedError(
                f"{self._label(lost)} died {MAX_TRIES} times at position {position} of the pipeline's "
                f"output. {attempt.deployment.cause_of_death(lost)}".rstrip()
            )
        earlier = copy.deepcopy(attempt.stages(False))
        for stage in earlier.values():
            stage.stuck, stage.replaying, stage.stack = 0.0, False, []
        for op in self._plan.op.walk():
            if op.name == lost:
                earlier.setdefault(lost, attempt.executor.described(op)).restarts += 1
        self._deploy(earlier, any(stage == lost for stage, _, _ in recent), rebuild.strict_replay)

    @property
    def rebuilding(self) -> bool:
        return (rebuild := self._rebuild) is not None and rebuild.begun and not rebuild.done

    def _label(self, name: str) -> str:
        if process := self._layout.actors.get(name):
            labels = [op.label for op in process.ops]
            return labels[0] if len(labels) == 1 else f"The actor of {', '.join(labels)}"
        return next((op.label for op in self._plan.op.walk() if op.name == name), "An actor")

    def stages(self, fresh: bool) -> list[StageStats]:
        """Each stage's telemetry, after that of its inputs and after the stages of its inner datasets."""
        attempt = self._attempt
        known = attempt.stages(fresh) if attempt else {}
        if attempt and attempt.deployment and (silences := attempt.deployment.silences()):
            for op in (op for op in self._plan.op.walk() if op.name in silences):
                stage = known.get(op.name) or attempt.executor.described(op)
                known[op.name] = replace(stage, stuck=stage.stuck + silences[op.name])

        def with_inner(stage: StageStats) -> list[StageStats]:
            inner = [other for other in reversed(known.values()) if other.parent == stage.name]
            return [*(each for other in inner for each in with_inner(other)), stage]

        return [
            each for op in self._plan.op.walk() if op.name in known for each in with_inner(known[op.name])
        ]

    def buffers(self) -> list[StageStats]:
        """The telemetry of the prefetches in this process."""
        return attempt.executor.buffers() if (attempt := self._attempt) else []

    @property
    def changing(self) -> bool:
        return bool(self._attempt and self._attempt.deployment and self._attempt.deployment.changing)

    def sample(self) -> None:
        """From now on, the stages find out where their time goes."""
        if not self._sampled and not self._stopped:
            self._sampled = True
            if (attempt := self._attempt) is not None:
                attempt.executor.sample(True)
                if attempt.deployment is not None:
                    attempt.deployment.sample()

    def tune(self, values: dict[str, int]) -> None:
        self._tuned.update(values)
        if (attempt := self._attempt) is not None:
            attempt.executor.tune(values)
            if attempt.deployment is not None:
                attempt.deployment.tune(values)
        self.reconcile()

    def reconcile(self) -> None:
        if (rebuild := self._rebuild) is not None and rebuild.wanted and not rebuild.begun:
            rebuild.begun = True
            name = "raydata_stats-recovery"
            threading.Thread(target=self._recover_aside, args=(rebuild,), name=name, daemon=True).start()
        elif (attempt := self._attempt) is not None and attempt.deployment is not None:
            self._tuned.update(attempt.deployment.reconcile())
            self.description.cores = attempt.deployment.cores or self.description.machine_cores

    def after_fork(self) -> bool:
        """Returns whether the run can go on in this child process, with stages of its own."""
        _inherited.append((self._attempt, self._stream))
        self._sampled = False
        self._attempt, self._stream, self._rebuild, self._pulling = None, None, _Rebuild(0), threading.Lock()
        return self._serialized is None

    def cancel(self) -> None:
        """On the thread that pulled, also closes the stages: a generator may be bound to that thread."""
        self.token.cancel()
        if self._puller == threading.get_ident() and not self._pulling.locked():
            try:
                with self._pulling:
                    self._drop_stream()
            except Exception as error:
                if raised_by_handler(error):
                    raise
                show(error)

    def stop(self, read: bool) -> None:
        self._stopped = True
        self.token.cancel()
        if self._serialized is not None:
            self._serialized.serializer.close()
        if self._attempt is None:
            return
        self._attempt.stop(read)
        if self._pulling.acquire(timeout=_JOIN_SECONDS):  # else the pulling thread drops the stream
            try:
                self._drop_stream()
            finally:
                self._pulling.release()
        self._attempt.executor.close(_JOIN_SECONDS)
