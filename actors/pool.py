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
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydata_stats.actors.actor import PipelineActor
from raydata_stats.actors.cluster import Need
from raydata_stats.actors.post import SHUT_DOWN, Post, chosen_transport
from raydata_stats.actors.start import held_session, ray_session
from raydata_stats.actors.unix_rpc import Endpoint
from raydata_stats.engine.keep import Keep
from raydata_stats.errors import FailedPreconditionError

IDLE_SECONDS = 60.0
_IDLE_SECONDS_WITH_RESOURCES = 5.0
_DRAIN_SECONDS = 1.0  # how long an actor that is finishing a call is worth waiting for
_DRAIN_SECONDS_WITH_KEEPS = 10.0
_SWEEP_SECONDS = 1.0


class Wish(NamedTuple):
    need: Need
    role: str
    """An actor that had this role before has imported what it takes."""
    keeps: Sequence[Keep] = ()


class Member:
    """An actor. While it holds a cache or a built function, it is reserved for their datasets."""

    def __init__(self, need: Need) -> None:
        self.need = need
        self.role = ""
        self.keeps: weakref.WeakSet[Keep] = weakref.WeakSet()
        self.kept = 0
        self.released_at = 0.0
        self._watched = self._listening = False
        resources = dict(need.resources)
        strategy = NodeAffinitySchedulingStrategy(need.node, soft=True) if need.node else "SPREAD"
        with held_session() as self.session:
            if not self.session:
                raise FailedPreconditionError(SHUT_DOWN)
            actor = PipelineActor.options(  # type: ignore[attr-defined]
                num_cpus=resources.pop("CPU", 0),
                num_gpus=resources.pop("GPU", 0),
                resources=resources,
                memory=1,  # Ray puts an actor that asks for nothing on a random node, whatever its affinity
                scheduling_strategy=strategy,
            )
            self.post = Post(actor.remote(), 0, Endpoint())
        self.hold: futures.Future[Any] = futures.Future()
        """Done when the lease has ended; failed if the actor has died."""

    def lease(self, wish: Wish, transport: str) -> "Member":
        self.post, self.role = self.post._replace(lease=self.post.lease + 1, transport=transport), wish.role
        if transport != "ray" and not self._listening:
            self._listening = True
            self.post.call("listen", self.post.endpoint)
        self.keeps.update(wish.keeps)
        self.kept = len(self.keeps)
        self._watched = False
        return self

    def watch(self) -> futures.Future[Any]:
        """Makes `hold` follow this lease. That takes a call, which a quick start does without."""
        if not self._watched:
            self._watched, self.hold = True, self.post.call("hold")
        return self.hold

    @property
    def dead(self) -> bool:
        return self.hold.done() and (self.hold.exception() is not None or not self.hold.result())

    def fit(self, wish: Wish) -> int:
        """0 if it cannot serve the wish, and more the better it can."""
        if any(keep in self.keeps for keep in wish.keeps) and self.need.resources == wish.need.resources:
            return 3
        if self.need != wish.need or self.keeps:
            return 0
        return 2 if self.role == wish.role else 1

    def kill(self) -> None:
        with suppress(Exception), held_session() as session:
            if session == self.session:
                ray.kill(self.post.actor)


class Pool:
    def __init__(self) -> None:
        self._members: list[Member] = []
        self._lock = threading.Lock()
        self._sweeper: threading.Thread | None = None

    def lease(self, wishes: Sequence[Wish]) -> list[Member]:
        """An actor for each wish. New ones are still starting."""
        transport = chosen_transport()
        with self._lock:
            self._drop([member for member in self._members if member.dead or member.session != ray_session()])
            found: dict[int, Member] = {}
            for fit in (3, 2, 1):
                for index, wish in enumerate(wishes):
                    fitting = (member for member in reversed(self._members) if member.fit(wish) == fit)
                    if index not in found and (member := next(fitting, None)):
                        self._members.remove(member)
                        found[index] = member
            if any(wish.need.resources for index, wish in enumerate(wishes) if index not in found):
                if any(member.need.resources and member.keeps for member in self._members):
                    gc.collect()  # their datasets may be garbage
                self._drop([member for member in self._members if member.need.resources and not member.keeps])
        return [
            (_drained(found.get(i)) or Member(wish.need)).lease(wish, transport)
            for i, wish in enumerate(wishes)
        ]

    def release(self, members: Sequence[Member]) -> None:
        """Takes back actors that have been told to stop."""
        with self._lock:
            for member in members:
                member.released_at = time.monotonic()
            self._members += members
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="raydata_stats-pool", daemon=True)
                with suppress(RuntimeError):  # the interpreter is exiting
                    self._sweeper.start()

    def reserves_resources(self) -> bool:
        with self._lock:
            return any(member.need.resources and member.keeps for member in self._members)

    def _drop(self, members: Sequence[Member]) -> None:
        for member in members:
            self._members.remove(member)
            member.kill()

    def _sweep(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._drop([member for member in self._members if _expired(member)])
                for member in self._members:
                    if len(member.keeps) < member.kept:
                        member.kept = len(member.keeps)
                        member.post.call("retain", [keep.id for keep in member.keeps])
                if not self._members:
                    self._sweeper = None
                    return


def _drained(member: Member | None) -> Member | None:
    """Waits for an actor to leave its last job. One that is stuck in it is ended."""
    if member is not None:
        patience = _DRAIN_SECONDS_WITH_KEEPS if member.keeps else _DRAIN_SECONDS
        futures.wait([member.hold], max(member.released_at + patience - time.monotonic(), 0))
        if member.hold.done() and not member.dead:
            return member
        member.kill()
    return None


def _expired(member: Member) -> bool:
    idle = time.monotonic() - member.released_at
    if member.dead or member.session != ray_session():
        return True
    if not member.hold.done():
        return idle > _DRAIN_SECONDS_WITH_KEEPS
    return not member.keeps and idle > (
        _IDLE_SECONDS_WITH_RESOURCES if member.need.resources else IDLE_SECONDS
    )


POOL = Pool()
