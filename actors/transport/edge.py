"""Pulling chunks from another actor, a bounded number ahead."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from raydata_stats.actors.cluster.start import ray_session
from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.actors.transport.references import Reference, attach, fetched
from raydata_stats.actors.transport.routes import Transport
from raydata_stats.actors.transport.unix_rpc import CallError
from raydata_stats.engine.calls.daemon_threads import run_in_thread
from raydata_stats.engine.data.chunk import Chunk, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.serialization import SerializedChunk, deserialize
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.streams.stream import POLL_SECONDS, CancelToken, StreamAborted

WINDOW = 2


class PullReply(NamedTuple):
    content: SerializedChunk | StreamAborted
    last: bool
    references: Sequence[Reference] | None = ()
    """The references to the chunk's stored blocks. None if held back, since a socket cannot carry them."""
    values: Mapping[bytes, SerializedChunk] = {}
    """The stored objects by id, once a receiver that opens them has fetched them."""


class Upstream(NamedTuple):
    """The far end of an edge."""

    handle: LeasedHandle
    stage: str
    """The stage that the upstream actor runs."""
    opens: bool = True
    """Whether the near end needs the elements, or else passes references on."""


class _Arrival:
    """Completes a reply as soon as it comes, so that stored objects travel while the stage is working."""

    def __init__(self, upstream: Upstream, number: int, index: int, wakeup: Wakeup) -> None:
        self.whole: Future[PullReply] = Future()
        self.whole.add_done_callback(lambda _: wakeup.set())
        self._upstream, self._pull = upstream, (number, index)

    def answered(self, call: Future[PullReply]) -> None:
        """This runs on a thread of Ray's or of the socket's, which must not wait."""
        if (error := call.exception()) is not None:
            self.whole.set_exception(error)
        elif (reply := call.result()).references is None or (reply.references and self._upstream.opens):
            run_in_thread(lambda: self._complete(reply), keep=lambda: False)
        else:
            self.whole.set_result(reply)

    def _complete(self, reply: PullReply) -> None:
        try:
            references = reply.references or self._upstream.handle.call("references", *self._pull).result()
            if not references:
                raise StreamAborted(lost=self._upstream.stage)
            values = fetched(references) if self._upstream.opens else {}
            self.whole.set_result(reply._replace(references=references, values=values))
        except StreamAborted as aborted:
            self.whole.set_result(PullReply(StreamAborted(aborted.lost, aborted.failure), False))
        except Exception as error:
            self.whole.set_exception(error)


class Pulls:
    """The calls of one stream."""

    def __init__(
        self, edge: "ActorEdge", number: int, start: tuple[EpochContext, Position], token: CancelToken
    ) -> None:
        self._edge = edge
        self._number = number
        self._token = token
        self._sent = 0
        self._pending: deque[Future[PullReply]] = deque()
        self._answered = Wakeup()
        self._finished = False
        self._send(start)
        self._fill_window()

    def _send(self, *start: tuple[EpochContext, Position]) -> None:
        arrival = _Arrival(self._edge.upstream, self._number, self._sent, self._answered)
        self._pending.append(arrival.whole)
        self._edge.transport.call("pull", self._number, self._sent, *start).add_done_callback(
            arrival.answered
        )
        self._sent += 1

    def _fill_window(self) -> None:
        while not self._finished and len(self._pending) < (1 if self._edge.throttled() else WINDOW):
            self._send()

    def take(self, wait: bool) -> PullReply | None:
        if not self._pending or not (wait or self._pending[0].done()):
            return None
        while not self._pending[0].done() and ray_session():
            self._token.check()
            if not self._answered.wait(POLL_SECONDS):
                return None
        reply = self._result(self._pending.popleft())
        if reply.last:
            self._finished = True
            self._pending.clear()
        self._fill_window()
        return reply

    def _result(self, call: Future[PullReply]) -> PullReply:
        self._token.check()
        if call.done() and isinstance(error := call.exception(), CallError):
            raise StreamAborted(failure=Failure(error, self._edge.upstream.stage))
        if not call.done() or call.exception() is not None:
            raise StreamAborted(lost=self._edge.upstream.stage)
        return call.result()

    def close(self) -> None:
        self._pending.clear()
        if not self._finished:
            self._finished = True
            self._edge.upstream.handle.call("cancel", self._number)


class ActorEdge:
    """An actor serves one stream at a time: opening a stream ends the previous stream."""

    def __init__(self, upstream: Upstream, throttled: Callable[[], bool]) -> None:
        self.upstream = upstream
        self.transport = Transport(upstream.handle)
        self.throttled = throttled
        self.handoff = 0.0
        self._streams = 0
        self._lock = threading.Lock()

    def pulls(self, epoch_context: EpochContext, position: Position, token: CancelToken) -> Pulls:
        with self._lock:
            token.check()  # a thread that was cancelled must not displace its successor's stream
            self._streams += 1
            return Pulls(self, self._streams, (epoch_context, position), token)

    def open(self, epoch_context: EpochContext, position: Position, token: CancelToken) -> "_Chunks":
        return _Chunks(self, self.pulls(epoch_context, position, token))

    def close(self) -> None:
        self.transport.close()


class _Chunks:
    def __init__(self, edge: ActorEdge, pulls: Pulls) -> None:
        self._edge = edge
        self._pulls = pulls
        self.close = pulls.close

    def pull(self, wait: bool) -> Chunk:
        began = time.thread_time()
        if (reply := self._pulls.take(wait)) is None:
            return Chunk()
        if isinstance(reply.content, StreamAborted):
            raise reply.content
        chunk = deserialize(reply.content)
        if reply.references:
            attach(chunk, reply.references, reply.values)
        self._edge.handoff += time.thread_time() - began
        return chunk
