"""Calls to a process on the same machine, through a Unix socket in Linux's abstract namespace.

Each end must be run by the same user, and show its secret, before anything that it sends is unpickled.
"""

import hmac
import itertools
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raydata_stats.actors.transport.framing import Connection, Message, close_after_fork
from raydata_stats.engine.calls.daemon_threads import run_in_thread
from raydata_stats.engine.data.failure import Failure

HANDSHAKE_SECONDS = 10.0
MAX_UNVERIFIED = 64
"""The most connections that a server keeps while it waits for their secrets."""
_SECRET_BYTES = 32
_CLOSE_SECONDS = 1.0
_ACCEPT_RETRY_SECONDS = 0.1


class CallError(RuntimeError):
    """A call raised, or the call or its result could not be pickled or unpickled. Other calls go on."""

    @classmethod
    def of(cls, error: BaseException) -> "CallError":
        """The message is text, which can always be pickled."""
        described = cls(f"{type(error).__name__}: {error}")
        described.__cause__ = error
        return described


def _secret() -> bytes:
    return os.urandom(_SECRET_BYTES)


@dataclass(frozen=True)
class Endpoint:
    """What a server and its clients know, and nobody else."""

    name: str = field(default_factory=lambda: os.urandom(12).hex())
    client_secret: bytes = field(default_factory=_secret, repr=False)
    server_secret: bytes = field(default_factory=_secret, repr=False)

    def address(self, scope: str) -> str:
        """Only processes that give the same `scope` find each other. No file is left behind."""
        return f"\0raydata_stats-{scope}-{self.name}"


def _is_same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


@dataclass
class _Handshake:
    """A client sends its secret, then a byte that says whether to use shared memory."""

    deadline: float
    received: bytes = b""


class Server:
    """Reads and answers calls in order, all on one thread, which users' thread-bound objects rely on."""

    def __init__(self, endpoint: Endpoint, scope: str, handler: Callable[..., Any]) -> None:
        """Raises `OSError` if the socket cannot listen. Serves until the process ends."""
        self._endpoint = endpoint
        self._handler = handler
        self._listener = socket.create_server(endpoint.address(scope), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        close_after_fork(self._listener)
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._unverified: dict[Any, _Handshake] = {}  # by socket, the oldest first
        run_in_thread(self._serve)

    def _serve(self) -> None:
        while True:
            self._serve_ready()

    def _serve_ready(self) -> None:
        oldest = next(iter(self._unverified.values()), None)
        for key, _ in self._selector.select(oldest.deadline - time.monotonic() if oldest else None):
            if key.fileobj is self._listener:
                self._accept()
                continue
            try:
                if key.data is None:
                    self._verify(key.fileobj)
                else:
                    self._answer_all(key.data)
            except Exception:  # whatever broke this connection, the other connections are still served
                self._drop(key.fileobj, key.data)
        for peer, handshake in list(self._unverified.items()):
            if len(self._unverified) > MAX_UNVERIFIED or handshake.deadline <= time.monotonic():
                self._drop(peer, None)

    def _accept(self) -> None:
        try:
            peer, _ = self._listener.accept()
        except OSError:  # such as too many open files
            return time.sleep(_ACCEPT_RETRY_SECONDS)
        close_after_fork(peer)
        self._selector.register(peer, selectors.EVENT_READ)
        self._unverified[peer] = _Handshake(time.monotonic() + HANDSHAKE_SECONDS)

    def _verify(self, peer: Any) -> None:
        handshake = self._unverified[peer]
        more = peer.recv(_SECRET_BYTES + 1 - len(handshake.received))
        if not more or not _is_same_user(peer):
            raise PermissionError
        handshake.received += more
        if len(handshake.received) > _SECRET_BYTES:
            if not hmac.compare_digest(handshake.received[:-1], self._endpoint.client_secret):
                raise PermissionError
            peer.sendall(self._endpoint.server_secret, socket.MSG_NOSIGNAL)
            self._selector.modify(peer, selectors.EVENT_READ, Connection(peer, bool(handshake.received[-1])))
            del self._unverified[peer]

    def _answer_all(self, connection: Connection) -> None:
        calls = connection.receive()
        while calls:
            number, call = calls.pop(0)
            reply = self._reply(call)
            del call  # so that the reply can release the call's shared memory
            connection.send(number, reply)

    def _reply(self, call: Message) -> Message:
        try:
            return Message.of((self._handler(*call.load()), None))
        except BaseException as error:
            return Message.of((None, Failure(CallError.of(error), "")))

    def _drop(self, peer: Any, connection: Connection | None) -> None:
        self._selector.unregister(peer)
        self._unverified.pop(peer, None)
        if connection is not None:
            connection.hang_up()
        (connection or peer).close()


class Client:
    """The calling end, which never waits for the server, since the server may be busy or frozen."""

    def __init__(
        self, endpoint: Endpoint, scope: str, shared_memory: bool, fallback: Callable[..., Future[Any]]
    ) -> None:
        """Raises `OSError` if nothing listens. If the server shows no secret, calls go to `fallback`."""
        self._socket = socket.socket(socket.AF_UNIX)
        close_after_fork(self._socket)
        try:
            self._socket.settimeout(HANDSHAKE_SECONDS)
            self._socket.connect(endpoint.address(scope))
            if not _is_same_user(self._socket):
                raise PermissionError("another user listens at this address")
            self._socket.sendall(endpoint.client_secret + bytes([shared_memory]), socket.MSG_NOSIGNAL)
        except BaseException:
            self._socket.close()
            raise
        self._server_secret = endpoint.server_secret
        self._shared_memory = shared_memory
        self._fallback = fallback
        self._connection: Connection | None = None
        self._held: list[tuple[Future[Any], tuple[Any, ...]]] | None = []  # until the handshake is over
        self._pending: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._closed = False
        self._lock = threading.Lock()
        self._join = run_in_thread(self._run)

    def call(self, *arguments: Any) -> Future[Any]:
        """The future fails with `CallError`, or with `ConnectionResetError` if the connection ends first."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._held is None:
                self._send(future, arguments)
            else:
                self._held.append((future, arguments))
        return future

    def _send(self, future: Future[Any], arguments: tuple[Any, ...]) -> None:
        if self._closed:
            return future.set_exception(ConnectionResetError("the connection is closed"))
        if self._connection is None:
            return self._fallback(*arguments).add_done_callback(lambda done: _copy_outcome(done, future))
        try:
            message = Message.of(arguments)
        except Exception as error:
            return future.set_exception(CallError.of(error))
        self._pending[number := next(self._numbers)] = future
        try:
            self._connection.send(number, message)
        except Exception as error:
            self._pending.pop(number).set_exception(ConnectionResetError(f"the connection ended: {error}"))

    def _run(self) -> None:
        verified = self._server_shows_secret()
        with self._lock:
            if verified:
                self._connection = Connection(self._socket, self._shared_memory)
            else:
                self._socket.close()
            held, self._held = self._held, None
            while held:
                self._send(*held.pop(0))
        if self._connection is not None:
            self._read_replies(self._connection)

    def _server_shows_secret(self) -> bool:
        deadline, received = time.monotonic() + HANDSHAKE_SECONDS, b""
        with suppress(OSError):
            while len(received) < _SECRET_BYTES and time.monotonic() < deadline:
                if not (more := self._socket.recv(_SECRET_BYTES - len(received))):
                    break
                received += more
        return hmac.compare_digest(received, self._server_secret)

    def _read_replies(self, connection: Connection) -> None:
        try:
            while True:
                replies = connection.receive()
                while replies:
                    self._resolve(*replies.pop(0))
        except Exception as error:
            reason = f"the connection ended: {error}"
        connection.hang_up()
        with self._lock:
            self._closed = True
            connection.close()
        while self._pending:
            self._pending.popitem()[1].set_exception(ConnectionResetError(reason))

    def _resolve(self, number: int, reply: Message) -> None:
        try:
            result, failure = reply.load()
        except BaseException as error:
            result, failure = None, Failure(CallError.of(error), "")
        if failure is None:
            self._pending.pop(number).set_result(result)
        else:
            self._pending.pop(number).set_exception(failure.exception())

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            if self._connection is not None:
                self._connection.send_last()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
            self._join(_CLOSE_SECONDS)


def _copy_outcome(source: Future[Any], target: Future[Any]) -> None:
    if (error := source.exception()) is None:
        target.set_result(source.result())
    else:
        target.set_exception(error)
