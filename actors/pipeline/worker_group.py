"""Keeping a parallel map's worker actors at the number wanted, from the consumer's process."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from raydata_stats.actors.cluster.machines import Cluster, shortage
from raydata_stats.actors.pipeline.jobs import ActorTelemetry
from raydata_stats.actors.pipeline.pool import PooledActor
from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.engine.node import PlannedOp
from raydata_stats.limits import MAX_TRIES

_LONGEST_PAUSE = 30.0
_PROCESS_SECONDS = 8.0  # on a quiet machine, Ray starts the process of an actor with its resources sooner


@dataclass(eq=False)
class Assignment:
    """An actor, and the op that it has been given."""

    op: PlannedOp
    actor: PooledActor
    loading: Future[Any]
    began: float = field(default_factory=time.monotonic)
    telemetry: Future[Any] | None = None
    asked_at: float = 0.0
    last_telemetry: ActorTelemetry | None = None


class WorkerGroup:
    """A worker is starting, then serving, then perhaps leaving.

    The stage is told which workers are serving. The stage ends the lease of a leaving worker whose tasks are
    done, and of a worker that it cannot reach. A worker whose lease has ended is treated as dead.
    """

    def __init__(self, op: PlannedOp, size: int, startup_timeout: float, warn: Callable[[str], None]) -> None:
        self.op = op
        self.size = size
        self.starting: list[Assignment] = []
        self.serving: list[Assignment] = []
        self.room = 0
        """If the workers ask for resources, how many of them the cluster could hold if nothing else ran."""
        self.waiting = 0
        """How many of the starting workers are waiting for their resources."""
        self._leaving: list[Assignment] = []
        self._startup_timeout, self._warn = startup_timeout, warn
        self._failures = 0  # how many new workers in a row have failed to load
        self._paused_until = 0.0
        self._unplaced = 0  # how many starting workers have no process yet
        self._placed_at = 0.0  # when that number last changed
        self._warned = False

    @property
    def assignments(self) -> list[Assignment]:
        return [*self.serving, *self.starting, *self._leaving]

    @property
    def handles(self) -> list[LeasedHandle]:
        return [worker.actor.handle for worker in self.serving]

    @property
    def missing(self) -> int:
        """How many workers to start now."""
        if time.monotonic() < self._paused_until:
            return 0
        return max(self.size - len(self.serving) - len(self.starting), 0)

    @property
    def changing(self) -> bool:
        """Whether workers are expected soon."""
        return len(self.starting) > self.waiting and not all(map(self._is_overdue, self.starting))

    @property
    def machines(self) -> dict[str, int]:
        """How many workers are serving on each machine."""
        return dict(Counter(filter(None, [worker.actor.machine() for worker in self.serving.copy()])))

    def _count_waiting(self, cluster: Cluster) -> int:
        """Ray does not tell an actor that lacks resources from an actor whose process is starting.

        On a busy machine processes start slowly, and Ray starts only a few at a time. So a worker counts as
        waiting only once the other workers have stopped arriving, and if no node has its resources free.
        """
        now = time.monotonic()
        unplaced = [each for each in self.starting if each.actor.spec.resources and not each.actor.machine()]
        if len(unplaced) != self._unplaced:
            self._unplaced, self._placed_at = len(unplaced), now
        late = unplaced if now - self._placed_at > _PROCESS_SECONDS else []
        if late and not late[0].actor.spec.group and cluster.has_free(self.op.node.workers.resources):
            late = []
        return max(len(late), min(len(unplaced), len(self.serving) + len(self.starting) - self.room))

    def _is_overdue(self, worker: Assignment) -> bool:
        return time.monotonic() - worker.began > self._startup_timeout

    def update(self, cluster: Cluster) -> bool:
        """Moves workers on. Returns whether the set of serving workers has changed."""
        before = self.serving.copy()
        for workers in self.serving, self._leaving:
            for worker in [worker for worker in workers if worker.actor.hold.done()]:
                workers.remove(worker)
                worker.actor.kill()
        while self.starting and len(self.serving) + len(self.starting) > self.size:
            self.starting.pop().actor.kill()
        while len(self.serving) > self.size:
            self._leaving.append(self.serving.pop())
        for worker in self.starting.copy():
            if worker.loading.done():
                self.starting.remove(worker)
                self._loaded(worker)
            elif self._is_overdue(worker) and not self._warned:
                self._warn_once(f"has not started yet: {shortage(worker.actor.spec)}")
        self.waiting = self._count_waiting(cluster)
        return self.serving != before

    def _loaded(self, worker: Assignment) -> None:
        died = worker.loading.exception()
        failure = None if died else worker.loading.result()
        if not died and not failure:
            self._failures = 0
            self.serving.append(worker)
            return
        worker.actor.kill()
        self._failures += 1
        if failure or self._failures >= MAX_TRIES:
            self._paused_until = time.monotonic() + min(2 ** (self._failures - 1), _LONGEST_PAUSE)
            self._warn_once(f"could not be loaded: {failure.error if failure else died!r}")

    def _warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"A new worker of {self.op.label} {problem}. The stage goes on with {len(self.serving)} of "
                f"{self.size} workers, and keeps trying to get the rest."
            )
