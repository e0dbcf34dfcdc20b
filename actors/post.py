"""Calling an actor that a run has on lease."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from raydata_stats.actors.lane import Lane
from raydata_stats.actors.start import held_session
from raydata_stats.errors import FailedPreconditionError

SHUT_DOWN = "Ray was shut down while this pipeline was running"


class Post(NamedTuple):
    """An actor, and the number of the lease under which it is called. It refuses calls under any other."""

    actor: Any
    lease: int
    lane: str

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
    """A caller's way to an actor for pulls and tasks: its lane if it has one here, else Ray."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._lane: Lane | None = None
        self._chosen = False
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        with self._lock:
            if not self._chosen:
                self._chosen = True
                with suppress(OSError), held_session() as session:
                    self._lane = Lane(self._post.lane) if session else None
        if self._lane is None:
            return self._post.call(method, *arguments)
        return self._lane.call(method, self._post.lease, *arguments)

    def close(self) -> None:
        with self._lock:
            self._chosen = True
        if self._lane is not None:
            self._lane.close()
