"""A direct way to an actor on the same Ray node: a Unix socket that only this user's processes can use.

A call through Ray costs milliseconds of CPU, and three times as much through the object store. Pulls and
tasks therefore take a lane where there is one. Everything else, and everything between nodes, is a Ray call.
"""

import os
import pickle
import socket
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
import ray

_HEADER = struct.Struct("<QQ")  # the length of the pickle, and the number of buffers beside it
_MOST_PARTS = 1024  # in one system call
_SEND_BUFFER = 4 << 20

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_idle_threads: list[SimpleQueue[Any]] = []


def _address(name: str) -> str:
    """In Linux's abstract namespace, so that no file is left behind."""
    return f"\0raydata_stats-{ray.get_runtime_context().get_node_id()[:16]}-{name}"


def _trusted(connection: socket.socket) -> bool:
    _sockets.add(connection)
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _close_all() -> None:
    """A forked child must not keep a socket open, or its parent's death would go unnoticed."""
    for each in list(_sockets):
        each.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_all)


def _transfer(parts: list[Any], move: Callable[[list[memoryview]], int]) -> None:
    views = [memoryview(part) for part in parts if len(part)]
    while views:
        if not (moved := move(views[:_MOST_PARTS])):
            raise ConnectionResetError
        while views and moved >= views[0].nbytes:
            moved -= views.pop(0).nbytes
        if moved:
            views[0] = views[0][moved:]


def _send(connection: socket.socket, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"<{len(views)}Q", *map(len, views))
    parts = [_HEADER.pack(len(pickled), len(views)), pickled, sizes, *views]
    _transfer(parts, lambda some: connection.sendmsg(some, [], socket.MSG_NOSIGNAL))


def _messages(connection: socket.socket) -> Iterator[Any]:
    """Until the connection ends. Each buffer is read straight into the memory that its array will use."""

    def read(*sizes: int) -> list[Any]:
        parts = [np.empty(size, np.uint8) for size in sizes]
        _transfer(parts, lambda some: connection.recvmsg_into(some, 0, socket.MSG_WAITALL)[0])
        return parts

    with suppress(OSError):
        while True:
            length, count = _HEADER.unpack(*read(_HEADER.size))
            pickled, sizes = read(length, 8 * count)
            yield pickle.loads(pickled, buffers=read(*sizes.view("<u8").tolist()))


def _start(target: Callable[..., None], *arguments: Any) -> threading.Event:
    """Runs `target` on an idle thread if there is one. Returns an event that is set at its end.

    Each new thread would get a malloc arena of its own, and leave some chunks' worth of memory in it.
    """
    try:
        jobs = _idle_threads.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(jobs,), name="raydata_stats-lane", daemon=True).start()
    jobs.put((target, arguments, ended := threading.Event()))
    return ended


def _run_jobs(jobs: SimpleQueue[Any]) -> None:
    while True:
        target, arguments, ended = jobs.get()
        target(*arguments)
        del target, arguments
        _idle_threads.append(jobs)
        ended.set()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class LaneServer:
    """Answers calls in order, all on one thread, which users' thread-bound objects rely on."""

    def __init__(self, name: str, answer: Callable[..., Any]) -> None:
        self._calls: SimpleQueue[tuple[socket.socket, Any]] = SimpleQueue()
        if sys.platform == "linux":
            with suppress(OSError):  # callers then go through Ray
                _sockets.add(listener := socket.create_server(_address(name), family=socket.AF_UNIX))
                _start(self._accept, listener)
                _start(self._serve, answer)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            if _trusted(connection):
                _start(self._read, connection)
            del connection

    def _read(self, connection: socket.socket) -> None:
        try:
            for call in _messages(connection):
                self._calls.put((connection, call))
                del call
        finally:
            _hang_up(connection)
            self._calls.put((connection, None))

    def _serve(self, answer: Callable[..., Any]) -> None:
        try:
            while True:
                self._answer(*self._calls.get(), answer)
        except BaseException:  # such as a function's `sys.exit()`, which ends any other actor too
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def _answer(self, connection: socket.socket, call: Any, answer: Callable[..., Any]) -> None:
        if call is None:
            connection.close()
        else:
            with suppress(OSError):
                _send(connection, answer(*call))


class Lane:
    """The calling end."""

    def __init__(self, name: str) -> None:
        """Raises `OSError` unless the actor is alive and on this node."""
        if sys.platform != "linux":
            raise OSError("lanes need Linux")
        self._connection = socket.socket(socket.AF_UNIX)
        try:
            self._connection.connect(_address(name))
            if not _trusted(self._connection):
                raise PermissionError
        except OSError:
            self._connection.close()
            raise
        self._pending: deque[Future[Any]] = deque()
        self._sending = threading.Lock()
        self._ended = _start(self._read)

    def call(self, *call: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._sending:
            try:
                self._pending.append(future)
                _send(self._connection, call)
            except BaseException as error:  # after Ctrl-C too, calls and answers may no longer pair up
                _hang_up(self._connection)
                if self._connection.fileno() < 0:  # the reader has gone already
                    self._fail_pending()
                if not isinstance(error, OSError):
                    raise
        return future

    def _fail_pending(self) -> None:
        while self._pending:
            self._pending.popleft().set_exception(ConnectionResetError("the actor's lane closed"))

    def _read(self) -> None:
        try:
            for answer in _messages(self._connection):
                self._pending.popleft().set_result(answer)
                del answer
        finally:
            _hang_up(self._connection)
            with self._sending:
                self._connection.close()
                self._fail_pending()

    def close(self) -> None:
        _hang_up(self._connection)
        self._ended.wait(1.0)
