"""Calling an actor that a run has on lease."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from raydata_stats.actors.start import held_session
from raydata_stats.errors import FailedPreconditionError

SHUT_DOWN = "Ray was shut down while this pipeline was running"


class Post(NamedTuple):
    """An actor, and the number of the lease under which it is called. It refuses calls under any other."""

    actor: Any
    lease: int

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
