"""A process's connection to an aggregator, be that an actor or in the process itself. No Ray is needed."""

import logging
import threading
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from importlib import import_module
from typing import Any, NamedTuple

from raydata_stats import errors
from raydata_stats.aggregation.protocol import Receipt, Reply, Report

IN_PROCESS = "in-process:"
"""How the address of an aggregator that is no actor begins."""

PendingAnswer = Future[tuple[Any, ...]]

_clients: "weakref.WeakValueDictionary[str, AggregatorClient]" = weakref.WeakValueDictionary()
_clients_lock = threading.RLock()


class Answer(NamedTuple):
    receipts: list[Receipt]
    """A receipt for each report that went with the call."""
    result: Any


class AggregatorClient:
    def __init__(self, address: str, name: str | None) -> None:
        self.address, self.name = address, name
        self.title = "The private aggregator" if name is None else f"The aggregator {name!r}"
        self.has_storage = False
        """Whether this process gave the aggregator a path or a log directory."""
        self._warned: dict[str, object] = {}

    def submit(self, operation: str, *arguments: Any, reports: Sequence[Report] = ()) -> PendingAnswer:
        """Starts a call."""
        raise NotImplementedError

    def answer(self, call: PendingAnswer, timeout: float) -> Answer:
        """Waits for a call's answer. Raises only this package's errors."""
        raise NotImplementedError

    def delete(self) -> None:
        raise NotImplementedError

    def connect(self) -> None:
        """An unpickled handle may be the first thing in its process to need Ray."""

    def wait_for_start(self) -> None:
        """Returns once the aggregator is no longer `starting`."""

    @property
    def starting(self) -> bool:
        """Whether the aggregator has yet to give its first answer. Silence is then no outage."""
        return False

    @property
    def was_shut_down(self) -> bool:
        """Whether the script has itself ended the Ray that the aggregator was in."""
        return False

    def stalled_for(self) -> float:
        """The longest that anyone has waited in vain for a call that is still unanswered."""
        return 0.0

    def warn(self, message: str, topic: str = "outage") -> None:
        """Warns once for each topic, and never raises."""
        mine = object()  # `setdefault` is atomic, so only one thread finds its own object there
        if self._warned.setdefault(topic, mine) is mine:
            try:
                warnings.warn_explicit(message, RuntimeWarning, "raydata_stats", 0)  # no line is to blame
            except RuntimeWarning:
                logging.getLogger("raydata_stats").warning(message)

    def _opened(self, reply: Reply) -> Answer:
        for failure in reply.failures:
            what, _, _ = failure.partition(": ")
            self.warn(failure, topic=what)
        if reply.error:
            class_name, message = reply.error
            raise getattr(errors, class_name)(message)
        return Answer([Receipt(*receipt) for receipt in reply.receipts], reply.result)


def kind_of_client(in_process: bool) -> Any:
    """The module with that `Client` and its `find_or_create`. Only an actor's needs Ray to be imported."""
    name = "service.in_process" if in_process else "actors.aggregator.client"
    return import_module(f"raydata_stats.{name}")


def client_at(address: str) -> Any:
    """This process's one client of the aggregator at `address`. Nobody is contacted until a call."""
    if (known := _clients.get(address)) is not None:
        return known
    module = kind_of_client(address.startswith(IN_PROCESS))
    with _clients_lock:
        return _clients.setdefault(address, module.Client(address))


def all_clients() -> list[AggregatorClient]:
    with _clients_lock:
        return list(_clients.values())
