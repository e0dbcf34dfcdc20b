"""Calling an actor that a run has on lease."""

import os
from concurrent.futures import Future
from typing import Any, NamedTuple

from raydata_stats.actors.cluster.start import held_session
from raydata_stats.actors.transport.unix_rpc import Endpoint
from raydata_stats.errors import FailedPreconditionError, InvalidArgumentError

SHUT_DOWN = "Ray was shut down while this pipeline was running"
TRANSPORT_VARIABLE = "RAYDATA_STATS_TRANSPORT"
TRANSPORTS = ("shared_memory", "socket", "ray")


def chosen_transport_kind() -> str:
    transport_kind = os.environ.get(TRANSPORT_VARIABLE) or TRANSPORTS[0]
    if transport_kind not in TRANSPORTS:
        raise InvalidArgumentError(
            f"The environment variable {TRANSPORT_VARIABLE} must be one of {', '.join(TRANSPORTS)}, "
            f"not {transport_kind!r}"
        )
    return transport_kind


class LeasedHandle(NamedTuple):
    """An actor, and the number of the lease under which it is called. Other leases' calls are refused."""

    ray_handle: Any
    lease: int
    endpoint: Endpoint
    transport_kind: str = TRANSPORTS[0]

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Never raises: whatever goes wrong is the future's exception."""
        return self._remote(method, arguments, False)[0]

    def call_and_leave(self, method: str, *arguments: Any) -> tuple[Future[Any], Any]:
        """For a method with two results: a future of the first, and the second's `ObjectRef`, unfetched."""
        return self._remote(method, arguments, True)

    def _remote(self, method: str, arguments: tuple[Any, ...], has_two: bool) -> tuple[Future[Any], Any]:
        try:
            with held_session() as session:
                if not session:
                    raise FailedPreconditionError(SHUT_DOWN)
                results = getattr(self.ray_handle, method).remote(self.lease, *arguments)
                return (results[0].future(), results[1]) if has_two else (results.future(), None)
        except Exception as error:
            future: Future[Any] = Future()
            future.set_exception(error)
            return future, None
