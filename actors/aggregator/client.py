"""Finding, creating and calling aggregator actors."""

import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from raydata_stats import errors
from raydata_stats.actors.aggregator.actor import NAMESPACE, Aggregator
from raydata_stats.actors.cluster.ray_internals import actor_id
from raydata_stats.actors.cluster.start import (
    START_COMMAND,
    ensure_ray,
    find_ray,
    held_session,
    ray_session,
    workers_are_like_this_process,
)
from raydata_stats.actors.cluster.variables import Variables
from raydata_stats.aggregation.protocol import PROTOCOL_VERSION, Reply, Report
from raydata_stats.locations import shown
from raydata_stats.service.client import AggregatorClient, Answer, PendingAnswer, client_at

_PRIVATE_NAMESPACE = f"{NAMESPACE}.private"
_STORAGE_OPERATIONS = ("flush", "set_writer", "delete")
_START_DEADLINE = 120.0
_DELETE_DEADLINE = 5.0


class _FirstCall(NamedTuple):
    """The first call to a new actor, which nobody waited for."""

    call: PendingAnswer
    sent_at: float


class _OverdueCall(NamedTuple):
    call: PendingAnswer
    waited: float


class Client(AggregatorClient):
    """This process's one connection to an aggregator. A private actor ends with its creator's client."""

    def __init__(self, address: str) -> None:
        self._actor_id, self._namespace, self._ray_name = address.split("/", 2)
        super().__init__(address, self._ray_name if self._namespace == NAMESPACE else None)
        self._actor: Any = None
        self._session = ""
        self._pid = os.getpid()
        self._incarnation = ""
        self._first_call: _FirstCall | None = None
        self._overdue: _OverdueCall | None = None

    def submit(self, operation: str, *arguments: Any, reports: Sequence[Report] = ()) -> PendingAnswer:
        """Starts a call. Ray holds it while the actor is stalled, and repeats it after a restart."""
        try:
            if os.getpid() != self._pid:
                raise errors.FailedPreconditionError(f"{self.title} cannot be used in a forked process")
            with held_session() as session:
                actor = self._actor_in(session)
                method = actor.storage_call if operation in _STORAGE_OPERATIONS else actor.call
                plain = [report.to_plain() for report in reports]
                call: PendingAnswer = method.remote(PROTOCOL_VERSION, plain, operation, *arguments).future()
        except Exception as error:
            call = Future()
            # For a class that it cannot unpickle, Ray makes a stand-in whose methods take no arguments.
            is_stand_in = isinstance(error, TypeError) and "positional arguments" in str(error)
            call.set_exception(
                self._of_another_version("its class does not load here") if is_stand_in else error
            )
        return call

    def answer(self, call: PendingAnswer, timeout: float) -> Answer:
        """Waits for a call's answer. Raises only this package's errors."""
        if timeout:
            self.wait_for_start()
        try:
            reply = Reply.from_plain(call.result(timeout))
        except errors.Error:
            raise
        except TimeoutError:
            if timeout > self.stalled_for():
                self._overdue = _OverdueCall(call, timeout)
            raise errors.FailedPreconditionError(f"{self.title} is not answering") from None
        except ray.exceptions.RayActorError as error:
            raise self._gone() from error
        except Exception as error:
            raise errors.FailedPreconditionError(f"{self.title} failed: {error}") from error
        if reply.version != PROTOCOL_VERSION:
            raise self._of_another_version(
                f"it speaks protocol {reply.version}, and this one speaks {PROTOCOL_VERSION}"
            )
        if (self._incarnation or self._first_incarnation()) not in ("", reply.incarnation):
            self.warn(f"{self.title} died and was restarted. Running iterators send their totals again.")
        self._incarnation = reply.incarnation
        return self._opened(reply)

    def _of_another_version(self, sign: str) -> errors.FailedPreconditionError:
        return errors.FailedPreconditionError(
            f"{self.title} was created by another version of raydata_stats: {sign}. Install that version, "
            f"use another name, or remove the aggregator with `raydata-stats delete {self.name}`."
        )

    def connect(self) -> None:
        find_ray()

    def _first_incarnation(self) -> str:
        reply = _reply_so_far(self._first_call.call) if self._first_call else None
        return reply.incarnation if reply else ""

    @property
    def starting(self) -> bool:
        if self._first_call is None or os.getpid() != self._pid or ray_session() != self._session:
            return False
        call, sent_at = self._first_call
        return not call.done() and time.monotonic() - sent_at < _START_DEADLINE

    def wait_for_start(self) -> None:
        while self._first_call and self.starting:
            wait([self._first_call.call], 0.1)

    def make_first_call(self) -> None:
        """Asks for a first answer without waiting. The answer lets a later restart be recognised."""
        self._first_call = _FirstCall(self.submit("describe"), time.monotonic())

    @property
    def was_shut_down(self) -> bool:
        return bool(self._session) and not ray_session()

    def stalled_for(self) -> float:
        overdue = self._overdue
        return overdue.waited if overdue and not overdue.call.done() else 0.0

    def delete(self) -> None:
        """Returns once the name is free. Works on an actor that is stalled or has another protocol."""
        self.has_storage = False
        with suppress(errors.Error):
            self.answer(self.submit("delete"), _DELETE_DEADLINE)
        with suppress(errors.NotFoundError), held_session() as session:
            ray.kill(self._actor_in(session), no_restart=True)
        deadline = time.monotonic() + _DELETE_DEADLINE
        while time.monotonic() < deadline:
            try:
                self.answer(self.submit("report"), _DELETE_DEADLINE)
            except errors.NotFoundError:
                return
            except errors.Error:
                time.sleep(0.01)

    def _actor_in(self, session: str) -> Any:
        if not session or session != self._session:
            self._actor, self._session = self._look_up(session), session
        return self._actor

    def _look_up(self, session: str) -> Any:
        if not session:
            raise errors.NotFoundError(f"{self.title} cannot be reached: its Ray is not running")
        actor = _find(self._ray_name, self._namespace)
        if actor is None or actor_id(actor) != self._actor_id:
            raise self._gone()
        return actor

    def _gone(self) -> errors.NotFoundError:
        return errors.NotFoundError(f"{self.title} is gone: it was deleted, or has ended with its owner")


def find_or_create(name: str | None, path: str | None) -> AggregatorClient:
    """Waits for the actor only if it might be unusable. Otherwise it starts while the first stages do."""
    ensure_ray()
    surely_usable = path is None and workers_are_like_this_process() and not (name and _find(name, NAMESPACE))
    if name is None:
        options = {"name": uuid.uuid4().hex, "namespace": _PRIVATE_NAMESPACE}
    else:
        options = {"name": name, "namespace": NAMESPACE, "lifetime": "detached"}
    deadline = time.monotonic() + _START_DEADLINE
    while True:
        try:
            create = Aggregator.options(get_if_exists=name is not None, **options).remote  # type: ignore[attr-defined]
            actor = create(path, Variables.here())
            client = _client_of(actor, options["name"], options["namespace"])
            if surely_usable:
                client.make_first_call()
            else:
                _wait_and_verify(client, path)
            return client
        except errors.InvalidArgumentError:
            raise
        except (ValueError, errors.NotFoundError) as error:  # someone deleted the aggregator meanwhile
            cause = error.__cause__
            if getattr(cause, "actor_init_failed", False) or time.monotonic() > deadline:
                raise errors.FailedPreconditionError(f"The aggregator did not start: {cause}") from error
            time.sleep(0.05)


def find_existing(name: str) -> AggregatorClient:
    if actor := find_ray() and name and _find(name, NAMESPACE):
        return _client_of(actor, name, NAMESPACE)
    if others := names():
        raise errors.NotFoundError(f"No aggregator is named {name!r}. There are: {', '.join(others)}")
    raise errors.NotFoundError(
        f"No aggregator is named {name!r}, and there are no others. One lives as long as its cluster: to "
        f"read it after its script has exited, give it a path=, or start Ray first: {START_COMMAND}"
    )


def names() -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True) if find_ray() else []
    return sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)


def _find(name: str, namespace: str) -> Any:
    try:
        return ray.get_actor(name, namespace)
    except ValueError:
        return None


def _client_of(actor: Any, name: str, namespace: str) -> Client:
    client: Client = client_at(f"{actor_id(actor)}/{namespace}/{name}")
    with held_session() as session:
        client._actor, client._session = actor, session
    return client


def _reply_so_far(call: PendingAnswer) -> Reply | None:
    """None if the call is still on its way, or has failed."""
    return Reply.from_plain(call.result()) if call.done() and not call.exception() else None


def _wait_and_verify(client: AggregatorClient, path: str | None) -> None:
    """Waits for the actor, and makes sure that it is the aggregator that was asked for."""
    call = client.submit("describe")
    try:
        description = client.answer(call, _START_DEADLINE).result
    except errors.Error:
        if (reply := _reply_so_far(call)) and reply.version == PROTOCOL_VERSION:
            client.delete()  # the actor could not read its path, and must not keep the name
        raise
    if path is not None and path != description["path"]:
        theirs = description["path"] and shown(description["path"])
        raise errors.FailedPreconditionError(
            f"{client.title} exists already, with path={theirs!r} and not {shown(path)!r}. "
            "Leave the path out, use another name, or delete the aggregator first."
        )
    client.has_storage |= path is not None
