"""The processes that make a run's chunks, rebuilt whenever one of them dies."""

import copy
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import psutil

from raydata_stats.actors import cluster
from raydata_stats.actors.deployment import Deployment, SerializedPlan
from raydata_stats.actors.jobs import ActorTelemetry, connect
from raydata_stats.actors.leased_handle import SHUT_DOWN
from raydata_stats.actors.plan_serialization import compile_inner
from raydata_stats.actors.start import ensure_ray, find_ray, ray_session
from raydata_stats.engine.chunk import Chunk, Position
from raydata_stats.engine.executor import Executor, Settings
from raydata_stats.engine.stream import CancelToken, EpochContext, Stream, StreamAborted
from raydata_stats.errors import FailedPreconditionError, StageDiedError
from raydata_stats.limits import MAX_TRIES
from raydata_stats.plan.placement import place
from raydata_stats.plan.steps import Plan
from raydata_stats.stats.telemetry import RunStats, StageStats

_RECENT_SECONDS = 30.0
_JOIN_SECONDS = 1.0


class _Attempt:
    """The consumer's part of a run, and the actors that it pulls from until one of them dies."""

    def __init__(self, settings: Settings, deployment: Deployment | None, token: CancelToken) -> None:
        self.executor = Executor(settings, cluster.machine_name())
        self.deployment = deployment
        self.token = CancelToken(token)
        self.handoffs: Callable[[], dict[str, float]] = dict
        self.history = settings.history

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
        return {**self.history, **stages}


class Supervisor:
    """One thread at a time starts it and pulls from it. Any thread may read, tune and stop it."""

    def __init__(self, plan: Plan, tuned: dict[str, int], wake: Callable[[], None]) -> None:
        self.token = CancelToken()
        self._plan, self._tuned, self._wake = plan, tuned, wake
        self._layout = place(plan.step, plan.options.placement)
        self._serialized = SerializedPlan(self._layout) if self._layout.actors else None
        self._attempt: _Attempt | None = None
        self._stream: Stream | None = None
        self._pulling = threading.Lock()
        self._session = ""
        self._deaths: list[tuple[str, int, float]] = []  # the stage, the consumer's position, the time
        cores = cluster.machine_cores()
        self.description = RunStats(
            "",
            placement=plan.options.placement,
            cores=cores,
            machine_cores=cores,
            memory=psutil.virtual_memory().available,
        )

    def start(self) -> None:
        if self._serialized is not None:
            ensure_ray()
            self._session = ray_session()
        elif self._plan.scopes:  # an unpickled dataset may be the first thing here to need its aggregator
            find_ray()
        self._deploy({}, False)

    def _deploy(self, history: dict[str, StageStats], throttled: bool) -> None:
        deadline = time.monotonic() + self._plan.options.startup_timeout
        stillborn: list[str] = []
        while True:
            try:
                return self._try(history, throttled, deadline)
            except StreamAborted as aborted:
                assert self._attempt is not None
                self._attempt.stop(False)
                stillborn.append(aborted.lost)
                if (
                    aborted.lost and stillborn.count(aborted.lost) >= MAX_TRIES
                ) or time.monotonic() > deadline:
                    reason = f"{self._label(aborted.lost)} died {len(stillborn)} times while starting"
                    raise StageDiedError(f"{reason}: {aborted.__cause__}") from None

    def _try(self, history: dict[str, StageStats], throttled: bool, deadline: float) -> None:
        settings = Settings(
            compile_inner,
            self.description.cores,
            throttled,
            copy.deepcopy(history),
            dict(self._tuned),
            self._plan.options._chunk_elements,
        )
        deployment = None
        if self._serialized is not None:
            if ray_session() != self._session:
                raise FailedPreconditionError(SHUT_DOWN)
            nodes = cluster.Cluster(self._plan.options.hide_gpus)
            self.description.cores = nodes.cores or self.description.machine_cores
            asking = {step.name: step.node.workers.resources for step in self._plan.step.walk()}
            room = {name: nodes.room_for(resources) for name, resources in asking.items() if resources}
            settings = replace(settings, cores=self.description.cores, most_workers=room)
            deployment = Deployment(self._serialized, settings, nodes, self._wake)
        self._attempt = attempt = _Attempt(settings, deployment, self.token)
        for step in self._layout.consumer.steps:
            attempt.executor.meter(step)
        if deployment is not None:
            attempt.handoffs = connect(attempt.executor, deployment.start(deadline, attempt.token))

    def pull(self, epoch_context: Callable[[], EpochContext], position: Position) -> Chunk:
        """The chunk that follows `position`, which is where the last one ended. It has at least one item."""
        with self._pulling:
            while True:
                try:
                    return self._pull(epoch_context, position)
                except BaseException as error:  # Ctrl-C too may have left an operator anywhere
                    self._drop_stream()
                    if not isinstance(error, StreamAborted):
                        raise
                    lost, failure = error.lost, error.failure
                if failure is not None:
                    raise failure.exception()
                self._recover(lost, position.used)

    def _pull(self, epoch_context: Callable[[], EpochContext], position: Position) -> Chunk:
        assert self._attempt is not None
        self.token.check()
        if self._stream is None:
            self._stream_token = CancelToken(self._attempt.token)
            self._stream = self._attempt.executor.open(
                self._layout.consumer.step, epoch_context(), position, self._stream_token
            )
        while not (chunk := self._stream.pull(True)):
            pass
        return chunk

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            self._stream_token.cancel()
            stream.close()

    def _recover(self, lost: str, position: int) -> None:
        attempt, now = self._attempt, time.monotonic()
        assert attempt is not None and attempt.deployment is not None
        self.token.check()
        recent = [death for death in self._deaths if death[1] == position or now - death[2] < _RECENT_SECONDS]
        self._deaths = [*recent, (lost, position, now)]
        attempt.stop(True)
        attempt.executor.close(_JOIN_SECONDS)
        if sum(death[:2] == (lost, position) for death in self._deaths) >= MAX_TRIES:
            raise StageDiedError(
                f"{self._label(lost)} died {MAX_TRIES} times at position {position} of the pipeline's "
                f"output. {attempt.deployment.cause_of_death(lost)}".rstrip()
            )
        history = copy.deepcopy(attempt.stages(False))
        for step in self._plan.step.walk():
            if step.name == lost:
                history.setdefault(lost, attempt.executor.described(step)).restarts += 1
        self._deploy(history, any(stage == lost for stage, _, _ in recent))

    def _label(self, name: str) -> str:
        if unit := self._layout.actors.get(name):
            labels = [step.label for step in unit.steps]
            return labels[0] if len(labels) == 1 else f"The actor of {', '.join(labels)}"
        return next((step.label for step in self._plan.step.walk() if step.name == name), "An actor")

    def stages(self, fresh: bool) -> list[StageStats]:
        """Each after its inputs, and after the stages of its inner datasets."""
        known = self._attempt.stages(fresh) if self._attempt else {}

        def with_inner(stage: StageStats) -> list[StageStats]:
            inner = [other for other in reversed(known.values()) if other.parent == stage.name]
            return [*(each for other in inner for each in with_inner(other)), stage]

        return [
            each
            for step in self._plan.step.walk()
            if step.name in known
            for each in with_inner(known[step.name])
        ]

    @property
    def changing(self) -> bool:
        return bool(self._attempt and self._attempt.deployment and self._attempt.deployment.changing)

    def tune(self, values: dict[str, int]) -> None:
        self._tuned.update(values)
        if (attempt := self._attempt) is not None:
            attempt.executor.tune(values)
            if attempt.deployment is not None:
                attempt.deployment.tune(values)

    def reconcile(self) -> None:
        if (attempt := self._attempt) is not None and attempt.deployment is not None:
            attempt.deployment.reconcile()

    def stop(self, read: bool) -> None:
        self.token.cancel()
        if self._serialized is not None:
            self._serialized.serializer.close()
        if self._attempt is None:
            return
        self._attempt.stop(read)
        if self._pulling.acquire(timeout=_JOIN_SECONDS):  # else that thread drops it, when it sees the token
            try:
                self._drop_stream()
            finally:
                self._pulling.release()
        self._attempt.executor.close(_JOIN_SECONDS)
