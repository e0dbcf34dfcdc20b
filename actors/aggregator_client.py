"""Finding, creating and calling aggregator actors."""

import logging
import os
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from raydata_stats import errors
from raydata_stats.actors.aggregator import NAMESPACE, Aggregator
from raydata_stats.actors.credentials import Credentials
from raydata_stats.actors.ray_internals import actor_id
from raydata_stats.actors.start import (
    START_COMMAND,
    ensure_ray,
    find_ray,
    held_session,
    ray_session,
    workers_are_like_this_process,
)
from raydata_stats.aggregation.protocol import PROTOCOL_VERSION, Receipt, Reply, Report
from raydata_stats.locations import shown

_PRIVATE_NAMESPACE = f"{NAMESPACE}.private"
_STORAGE_OPERATIONS = ("flush", "set_writer", "delete")
_START_DEADLINE = 120.0
_DELETE_DEADLINE = 5.0

PendingAnswer = Future[tuple[Any, ...]]

_clients: "weakref.WeakValueDictionary[str, AggregatorClient]" = weakref.WeakValueDictionary()
_clients_lock = threading.RLock()


class Answer(NamedTuple):
    receipts: list[Receipt]
    """One for each report that went with the call."""
    result: Any


class _FirstCall(NamedTuple):
    """One made to a new actor, which nobody waited for."""

    call: PendingAnswer
    sent_at: float


class _OverdueCall(NamedTuple):
    call: PendingAnswer
    waited: float


class AggregatorClient:
    """This process's one connection to an aggregator. A private one lives as long as its creator's does."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._actor_id, self._namespace, self._ray_name = address.split("/", 2)
        self.name = self._ray_name if self._namespace == NAMESPACE else None
        self.title = "The private aggregator" if self.name is None else f"The aggregator {self.name!r}"
        self.has_storage = False
        """Whether this process gave it a path or a log directory."""
        self._actor: Any = None
        self._session = ""
        self._pid = os.getpid()
        self._incarnation = ""
        self._first_call: _FirstCall | None = None
        self._overdue: _OverdueCall | None = None
        self._warned: dict[str, object] = {}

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
            call.set_exception(error)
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
            raise errors.FailedPreconditionError(
                f"{self.title} was created by another version of raydata_stats: it speaks protocol "
                f"{reply.version}, and this one speaks {PROTOCOL_VERSION}. Install that version, use another "
                f"name, or remove the aggregator with `raydata-stats delete {self.name}`."
            )
        if (self._incarnation or self._first_incarnation()) not in ("", reply.incarnation):
            self.warn(f"{self.title} died and was restarted. Running iterators send their totals again.")
        self._incarnation = reply.incarnation
        for failure in reply.failures:
            what, _, _ = failure.partition(": ")
            self.warn(failure, topic=what)
        if reply.error:
            class_name, message = reply.error
            raise getattr(errors, class_name)(message)
        return Answer([Receipt(*receipt) for receipt in reply.receipts], reply.result)

    def _first_incarnation(self) -> str:
        reply = _reply_so_far(self._first_call.call) if self._first_call else None
        return reply.incarnation if reply else ""

    @property
    def starting(self) -> bool:
        """Whether a new actor has yet to give its first answer. Its silence is then no outage."""
        if self._first_call is None or os.getpid() != self._pid or ray_session() != self._session:
            return False
        call, sent_at = self._first_call
        return not call.done() and time.monotonic() - sent_at < _START_DEADLINE

    def wait_for_start(self) -> None:
        while self._first_call and self.starting:
            wait([self._first_call.call], 0.1)

    def make_first_call(self) -> None:
        """Asks for a first answer without waiting for it. It is how a later restart is recognised."""
        self._first_call = _FirstCall(self.submit("describe"), time.monotonic())

    @property
    def was_reached(self) -> bool:
        return bool(self._session)

    def stalled_for(self) -> float:
        """The longest that anyone has waited in vain for a call that is still unanswered."""
        overdue = self._overdue
        return overdue.waited if overdue and not overdue.call.done() else 0.0

    def warn(self, message: str, topic: str = "outage") -> None:
        """Warns once for each topic, and never raises."""
        mine = object()  # `setdefault` is atomic, so only one thread finds its own object there
        if self._warned.setdefault(topic, mine) is mine:
            try:
                warnings.warn_explicit(message, RuntimeWarning, "raydata_stats", 0)  # no line is to blame
            except RuntimeWarning:
                logging.getLogger("raydata_stats").warning(message)

    def delete(self) -> None:
        """Returns once the name is free. It works on an actor that is stalled or has another protocol."""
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


def client_at(address: str) -> AggregatorClient:
    """Contacts nobody: the actor is looked up by the first call."""
    with _clients_lock:
        return _clients.setdefault(address, AggregatorClient(address))


def all_clients() -> list[AggregatorClient]:
    with _clients_lock:
        return list(_clients.values())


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
            actor = create(path, Credentials.here())
            client = _client_of(actor, options["name"], options["namespace"])
            if surely_usable:
                client.make_first_call()
            else:
                _wait_and_verify(client, path)
            return client
        except errors.InvalidArgumentError:
            raise
        except (ValueError, errors.NotFoundError) as error:  # someone deleted it meanwhile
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


def _client_of(actor: Any, name: str, namespace: str) -> AggregatorClient:
    client = client_at(f"{actor_id(actor)}/{namespace}/{name}")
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
            client.delete()  # it could not read its path, and must not keep the name
        raise
    if path is not None and path != description["path"]:
        theirs = description["path"] and shown(description["path"])
        raise errors.FailedPreconditionError(
            f"{client.title} exists already, with path={theirs!r} and not {shown(path)!r}. "
            "Leave the path out, use another name, or delete the aggregator first."
        )
    client.has_storage |= path is not None
