"""This process's idle actors, kept warm for its next pipeline."""

import gc
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from raydata_stats.actors.cluster.machines import ResourceSpec
from raydata_stats.actors.cluster.start import held_session, ray_session
from raydata_stats.actors.pipeline.actor import PipelineActor
from raydata_stats.actors.transport.leased_handle import SHUT_DOWN, LeasedHandle, chosen_transport_kind
from raydata_stats.actors.transport.unix_rpc import Endpoint
from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.errors import FailedPreconditionError

IDLE_SECONDS = 60.0
_IDLE_SECONDS_WITH_RESOURCES = 5.0
_DRAIN_SECONDS = 1.0  # how long an actor that is finishing a call is worth waiting for
_LONGEST_DRAIN_SECONDS = 10.0  # for an actor that holds a storage, or was still starting
_SWEEP_SECONDS = 1.0


class ActorRequest(NamedTuple):
    spec: ResourceSpec
    role: str
    """An actor that had this role before is preferred, having imported the right modules."""
    storages: Sequence[DatasetStorage] = ()


class PooledActor:
    """An actor. While it holds a dataset's cache or built function, it is reserved for that dataset."""

    def __init__(self, spec: ResourceSpec) -> None:
        self.spec = spec
        self.role = ""
        self.storages: weakref.WeakSet[DatasetStorage] = weakref.WeakSet()
        self.storage_count = 0
        self.released_at = 0.0
        self.was_starting = False
        """Whether the last run ended before the actor was ready."""
        self._machine: futures.Future[str] | None = None
        self._watched = self._listening = False
        self._killed = False
        self.hold: futures.Future[Any] = futures.Future()
        """Done when the lease has ended; failed if the actor has died."""
        with held_session() as self.session:
            if not self.session:
                raise FailedPreconditionError(SHUT_DOWN)
            actor = PipelineActor.options(**spec.ray_options(self))  # type: ignore[attr-defined]
            self.handle = LeasedHandle(actor.remote(spec.variables), 0, Endpoint())

    @property
    def gone(self) -> bool:
        """Whether the actor has ended, and so has given back its resources."""
        return self._killed or self.dead

    def lease(self, request: ActorRequest, transport_kind: str) -> "PooledActor":
        self.handle = self.handle._replace(lease=self.handle.lease + 1, transport_kind=transport_kind)
        self.role = request.role
        if transport_kind != "ray" and not self._listening:
            self._listening = True
            self.handle.call("listen", self.handle.endpoint)
        self.storages.update(request.storages)
        self.storage_count = len(self.storages)
        self._watched = False
        return self

    def watch(self) -> futures.Future[Any]:
        """Makes `hold` follow this lease. Watching takes a Ray call, which a quick start does without."""
        if not self._watched:
            self._watched, self.hold = True, self.handle.call("hold")
        return self.hold

    def machine(self) -> str:
        """The name of the actor's machine, or "" until the actor has a process and has answered."""
        asked = self._machine = self._machine or self.handle.call("machine")
        return asked.result() if asked.done() and asked.exception() is None else ""

    @property
    def dead(self) -> bool:
        return self.hold.done() and (self.hold.exception() is not None or not self.hold.result())

    def fit(self, request: ActorRequest) -> int:
        """How well this actor suits the request: from 0, if it cannot serve, up to 3."""
        has_storage = any(storage in self.storages for storage in request.storages)
        if has_storage and self.spec.grants_the_same(request.spec):
            return 3
        if self.spec != request.spec or self.storages:
            return 0
        return 2 if self.role == request.role else 1

    def kill(self) -> None:
        self._killed = True
        with suppress(Exception), held_session() as session:
            if session == self.session:
                ray.kill(self.handle.ray_handle)


class ActorPool:
    def __init__(self) -> None:
        self._actors: list[PooledActor] = []
        self._lock = threading.Lock()
        self._sweeper: threading.Thread | None = None

    def lease(self, requests: Sequence[ActorRequest]) -> list[PooledActor]:
        """An actor for each request. New actors are still starting."""
        transport_kind = chosen_transport_kind()
        found: dict[int, PooledActor] = {}
        unmet = self._find(requests, found)
        if any(request.spec.resources for request in unmet) or (unmet and self._has_reserved()):
            # Iterators and datasets in garbage cycles may hold actors. Collecting an iterator waits for its
            # actors to come back, so the lock must be free. Only then is the iterator's dataset garbage.
            gc.collect()
            if self.reserves_resources():
                gc.collect()
            if any(request.spec.resources for request in self._find(requests, found)):
                with self._lock:
                    self._drop([idle for idle in self._actors if idle.spec.resources and not idle.storages])
        return [
            (_drained(found.get(i)) or PooledActor(request.spec)).lease(request, transport_kind)
            for i, request in enumerate(requests)
        ]

    def _find(self, requests: Sequence[ActorRequest], found: dict[int, PooledActor]) -> list[ActorRequest]:
        """Moves idle actors to `found`, by request. Returns the requests that are left."""
        with self._lock:
            self._drop([actor for actor in self._actors if actor.dead or actor.session != ray_session()])
            for fit in (3, 2, 1):
                for index, request in enumerate(requests):
                    fitting = (actor for actor in reversed(self._actors) if actor.fit(request) == fit)
                    if index not in found and (actor := next(fitting, None)):
                        self._actors.remove(actor)
                        found[index] = actor
        return [request for index, request in enumerate(requests) if index not in found]

    def release(self, actors: Sequence[PooledActor]) -> None:
        """Takes back actors that have been told to stop."""
        with self._lock:
            for actor in actors:
                actor.released_at = time.monotonic()
            self._actors += actors
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="raydata_stats-pool", daemon=True)
                with suppress(RuntimeError):  # the interpreter is exiting
                    self._sweeper.start()

    def wait_until_idle(self) -> None:
        """Waits briefly for released actors to leave their last job, and so let go of the job's arrays."""
        with self._lock:
            recent = [
                actor for actor in self._actors if time.monotonic() - actor.released_at < _DRAIN_SECONDS
            ]
        futures.wait([actor.hold for actor in recent], _DRAIN_SECONDS)

    @property
    def idle(self) -> int:
        return len(self._actors)

    def _has_reserved(self) -> bool:
        with self._lock:
            return any(actor.storages for actor in self._actors)

    def reserves_resources(self) -> bool:
        with self._lock:
            return any(actor.spec.resources and actor.storages for actor in self._actors)

    def _drop(self, actors: Sequence[PooledActor]) -> None:
        for actor in actors:
            self._actors.remove(actor)
            actor.kill()

    def _sweep(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._drop([actor for actor in self._actors if _expired(actor)])
                for actor in self._actors:
                    if len(actor.storages) < actor.storage_count:
                        actor.storage_count = len(actor.storages)
                        actor.handle.call("retain", [storage.id for storage in actor.storages])
                if not self._actors:
                    self._sweeper = None
                    return


def _drained(actor: PooledActor | None) -> PooledActor | None:
    """Waits for an actor to leave its last job. An actor that is stuck in the job is ended."""
    if actor is not None:
        patience = _LONGEST_DRAIN_SECONDS if actor.storages or actor.was_starting else _DRAIN_SECONDS
        futures.wait([actor.hold], max(actor.released_at + patience - time.monotonic(), 0))
        if actor.hold.done() and not actor.dead:
            return actor
        actor.kill()
    return None


def _expired(actor: PooledActor) -> bool:
    idle = time.monotonic() - actor.released_at
    if actor.dead or actor.session != ray_session():
        return True
    if not actor.hold.done():
        return idle > _LONGEST_DRAIN_SECONDS
    return not actor.storages and idle > (
        _IDLE_SECONDS_WITH_RESOURCES if actor.spec.resources else IDLE_SECONDS
    )


POOL = ActorPool()
