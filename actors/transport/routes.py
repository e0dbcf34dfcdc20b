"""The quickest way to an actor.

A call through Ray costs milliseconds of CPU, and three times as much through the object store. Pulls and
tasks therefore take a Unix socket where possible. Every other call, and any call between nodes, is a Ray
call.
"""

import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray

from raydata_stats.actors.cluster.start import held_session
from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.actors.transport.unix_rpc import Client


def socket_scope() -> str:
    """Sockets join only processes of one Ray node. Raises `OSError` where sockets are not used."""
    with held_session() as session:
        if sys.platform != "linux" or session in ("", "client"):
            raise OSError("this process is not on a Ray node that runs Linux")
        return str(ray.get_runtime_context().get_node_id()[:16])


class Transport:
    """A caller's way to an actor for pulls and tasks: the actor's socket if in reach, else Ray."""

    def __init__(self, handle: LeasedHandle) -> None:
        self._handle = handle
        self._client: Client | None = None
        self._chosen = handle.transport_kind == "ray"
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Neither raises nor waits. The arguments must not be changed until the future is done."""
        if (client := self._connected()) is None:
            return self._handle.call(method, *arguments)
        return client.call(method, self._handle.lease, *arguments)

    @property
    def goes_through_ray(self) -> bool:
        return self._connected() is None

    def _connected(self) -> Client | None:
        handle = self._handle
        with self._lock:
            if not self._chosen:
                self._chosen = True
                with suppress(OSError):
                    self._client = Client(
                        handle.endpoint,
                        socket_scope(),
                        shared_memory=handle.transport_kind == "shared_memory",
                        fallback=lambda method, _lease, *arguments: handle.call(method, *arguments),
                    )
        return self._client

    def close(self) -> None:
        with self._lock:
            self._chosen = True
        if self._client is not None:
            self._client.close()
