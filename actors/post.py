"""Calling an actor that a run has on lease.

A call through Ray costs milliseconds of CPU, and three times as much through the object store. Pulls and
tasks therefore take a Unix socket where they can. Everything else, and all between nodes, is a Ray call.
"""

import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from raydata_stats.actors.start import held_session
from raydata_stats.actors.unix_rpc import Client, Endpoint
from raydata_stats.errors import FailedPreconditionError, InvalidArgumentError

SHUT_DOWN = "Ray was shut down while this pipeline was running"
TRANSPORT_VARIABLE = "RAYDATA_STATS_TRANSPORT"
TRANSPORTS = ("shared_memory", "socket", "ray")


def chosen_transport() -> str:
    transport = os.environ.get(TRANSPORT_VARIABLE) or TRANSPORTS[0]
    if transport not in TRANSPORTS:
        raise InvalidArgumentError(
            f"The environment variable {TRANSPORT_VARIABLE} must be one of {', '.join(TRANSPORTS)}, "
            f"not {transport!r}"
        )
    return transport


def socket_scope() -> str:
    """Sockets join only processes of one Ray node. Raises `OSError` where there are none."""
    with held_session() as session:
        if sys.platform != "linux" or session in ("", "client"):
            raise OSError("this process is not on a Ray node that runs Linux")
        return str(ray.get_runtime_context().get_node_id()[:16])


class Post(NamedTuple):
    """An actor, and the number of the lease under which it is called. It refuses calls under any other."""

    actor: Any
    lease: int
    endpoint: Endpoint
    transport: str = TRANSPORTS[0]

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Never raises: whatever goes wrong is the future's exception."""
        try:
            with held_session() as session:
                if not session:
                    raise FailedPreconditionError(SHUT_DOWN)
                future: Future[Any] = getattr(self.actor, method).remote(self.lease, *arguments).future()
        except Exception as error:
            future = Future()
            future.set_exception(error)
        return future


class Line:
    """A caller's way to an actor for pulls and tasks: its socket if that can be used from here, else Ray."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._client: Client | None = None
        self._chosen = post.transport == "ray"
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Neither raises nor waits. The arguments must not be changed until the future is done."""
        post = self._post
        with self._lock:
            if not self._chosen:
                self._chosen = True
                with suppress(OSError):
                    self._client = Client(
                        post.endpoint,
                        socket_scope(),
                        shared_memory=post.transport == "shared_memory",
                        fallback=lambda method, _lease, *arguments: post.call(method, *arguments),
                    )
        if self._client is None:
            return post.call(method, *arguments)
        return self._client.call(method, post.lease, *arguments)

    def close(self) -> None:
        with self._lock:
            self._chosen = True
        if self._client is not None:
            self._client.close()
