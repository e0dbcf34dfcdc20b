"""Pulling chunks from another actor, a bounded number ahead."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray

from raydata_stats.actors.post import Post
from raydata_stats.actors.start import ray_session
from raydata_stats.engine.chunk import POLL_SECONDS, Chunk, Halt, Opening, Position, Token
from raydata_stats.engine.wire import Parcel, unpack

WINDOW = 2


class Reply(NamedTuple):
    content: "Parcel | ray.ObjectRef[Reply] | Halt"
    """A relay passes a large reply on by reference."""
    last: bool


class Source(NamedTuple):
    """The far end of an edge."""

    post: Post
    stage: str
    """The stage whose actor it is."""
    writable: bool = True


class Pulls:
    """The calls of one stream."""

    def __init__(self, edge: "ActorEdge", number: int, start: tuple[Opening, Position], token: Token) -> None:
        self._edge = edge
        self._number = number
        self._token = token
        self._sent = 1
        self._pending = deque([edge.source.post.call("pull", number, 0, start)])
        self._finished = False

    def take(self, wait: bool) -> Future[Reply] | None:
        """The next call, once it has been answered."""
        if not self._pending or not (wait or self._pending[0].done()):
            return None
        self._finished = self.result(self._pending[0]).last
        answered = self._pending.popleft()
        if self._finished:
            self._pending.clear()
        while not self._finished and len(self._pending) < (1 if self._edge.careful() else WINDOW):
            self._pending.append(self._edge.source.post.call("pull", self._number, self._sent))
            self._sent += 1
        return answered

    def result(self, call: Future[Reply]) -> Reply:
        while True:
            try:
                if call.exception(POLL_SECONDS) is None:
                    return call.result()
            except TimeoutError:
                self._token.check()
                if ray_session():
                    continue
            raise Halt(lost=self._edge.source.stage) from (call.exception() if call.done() else None)

    def close(self) -> None:
        self._pending.clear()
        if not self._finished:
            self._finished = True
            self._edge.source.post.call("cancel", self._number)


class ActorEdge:
    """An actor serves one stream at a time: opening the next ends the one before."""

    def __init__(self, source: Source, careful: Callable[[], bool]) -> None:
        self.source = source
        self.careful = careful
        self.handoff = 0.0
        self._streams = 0
        self._lock = threading.Lock()

    def pulls(self, opening: Opening, position: Position, token: Token) -> Pulls:
        with self._lock:
            token.check()  # a thread that was cancelled must not displace its successor's stream
            self._streams += 1
            return Pulls(self, self._streams, (opening, position), token)

    def open(self, opening: Opening, position: Position, token: Token) -> "_Chunks":
        return _Chunks(self, self.pulls(opening, position, token))


class _Chunks:
    def __init__(self, edge: ActorEdge, pulls: Pulls) -> None:
        self._edge = edge
        self._pulls = pulls
        self.close = pulls.close

    def pull(self, wait: bool) -> Chunk:
        began = time.thread_time()
        if (answered := self._pulls.take(wait)) is None:
            return Chunk()
        content: Any = answered.result().content
        while isinstance(content, ray.ObjectRef):
            content = self._pulls.result(content.future()).content
        if isinstance(content, Halt):
            raise content
        chunk = unpack(content, self._edge.source.writable)
        self._edge.handoff += time.thread_time() - began
        return chunk
