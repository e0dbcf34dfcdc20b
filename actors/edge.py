"""Pulling chunks from another actor, a bounded number ahead."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import NamedTuple

from raydata_stats.actors.post import Line, Post
from raydata_stats.actors.start import ray_session
from raydata_stats.actors.unix_rpc import CallError
from raydata_stats.engine.chunk import POLL_SECONDS, Chunk, Failure, Halt, Opening, Position, Token
from raydata_stats.engine.wire import Parcel, unpack

WINDOW = 2


class Reply(NamedTuple):
    content: Parcel | Halt
    last: bool


class Source(NamedTuple):
    """The far end of an edge."""

    post: Post
    stage: str
    """The stage whose actor it is."""


class Pulls:
    """The calls of one stream."""

    def __init__(self, edge: "ActorEdge", number: int, start: tuple[Opening, Position], token: Token) -> None:
        self._edge = edge
        self._number = number
        self._token = token
        self._sent = 1
        self._pending = deque([edge.line.call("pull", number, 0, start)])
        self._finished = False
        self._fill_window()

    def _fill_window(self) -> None:
        while not self._finished and len(self._pending) < (1 if self._edge.careful() else WINDOW):
            self._pending.append(self._edge.line.call("pull", self._number, self._sent))
            self._sent += 1

    def take(self, wait: bool) -> Reply | None:
        if not self._pending or not (wait or self._pending[0].done()):
            return None
        reply = self._result(self._pending.popleft())
        if reply.last:
            self._finished = True
            self._pending.clear()
        self._fill_window()
        return reply

    def _result(self, call: Future[Reply]) -> Reply:
        while not futures.wait([call], POLL_SECONDS).done and ray_session():
            self._token.check()
        self._token.check()
        if call.done() and isinstance(error := call.exception(), CallError):
            raise Halt(failure=Failure(error, self._edge.source.stage))
        if not call.done() or call.exception() is not None:
            raise Halt(lost=self._edge.source.stage)
        return call.result()

    def close(self) -> None:
        self._pending.clear()
        if not self._finished:
            self._finished = True
            self._edge.source.post.call("cancel", self._number)


class ActorEdge:
    """An actor serves one stream at a time: opening the next ends the one before."""

    def __init__(self, source: Source, careful: Callable[[], bool]) -> None:
        self.source = source
        self.line = Line(source.post)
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

    def close(self) -> None:
        self.line.close()


class _Chunks:
    def __init__(self, edge: ActorEdge, pulls: Pulls) -> None:
        self._edge = edge
        self._pulls = pulls
        self.close = pulls.close

    def pull(self, wait: bool) -> Chunk:
        began = time.thread_time()
        if (reply := self._pulls.take(wait)) is None:
            return Chunk()
        if isinstance(reply.content, Halt):
            raise reply.content
        chunk = unpack(reply.content)
        self._edge.handoff += time.thread_time() - began
        return chunk
