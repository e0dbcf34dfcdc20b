"""Numbered, pickled messages over a Unix stream socket whose peer is trusted.

A frame is a header, a table of the message's buffers and loans, the pickle, and the buffers that are not
in shared memory. The descriptors of the message's slabs travel with the frame's first byte.
"""

import os
import pickle
import select
import socket
import struct
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.actors.transport.memory_maps import Descriptor
from raydata_stats.actors.transport.slabs import MAX_LOANS, Borrower, Lender
from raydata_stats.engine.calls.daemon_threads import run_in_thread

_HEADER = struct.Struct("<QQQ")  # the message's number, and the lengths of the table and the pickle
_MOST_PARTS = 1024  # in one system call
_SEND_BUFFER_BYTES = 4 << 20
_READ_AHEAD_BYTES = 64 << 10
_POLL_MILLISECONDS = 1000
_LAST = 2**64 - 1  # the number of an empty message that only carries the last releases

_close_in_child: "weakref.WeakSet[socket.socket | Connection]" = weakref.WeakSet()


def close_after_fork(owner: "socket.socket | Connection") -> None:
    """A forked child must not keep a socket open, or its parent's death would go unnoticed."""
    _close_in_child.add(owner)


def _after_fork() -> None:
    for owner in list(_close_in_child):
        if isinstance(owner, Connection):
            owner._lock = threading.Lock()  # the thread that held the lock is not in this process
            owner._orderly = False
        owner.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Message(NamedTuple):
    """A pickle, and its out-of-band buffers."""

    pickled: Any
    buffers: list[Any]

    @classmethod
    def of(cls, value: Any) -> "Message":
        buffers: list[Any] = []
        return cls(pickle.dumps(value, 5, buffer_callback=lambda each: buffers.append(each.raw())), buffers)

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)


class Connection:
    """Any thread may send or hang up. One thread receives, and closes the connection at the end."""

    def __init__(self, peer: socket.socket, shared_memory: bool) -> None:
        """`shared_memory` says whether this end may send through slabs."""
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._socket = peer
        self._shared_memory = shared_memory
        self._orderly = False  # whether both ends agreed to close, so that a new connection may follow
        self._lender, self._borrower = Lender(), Borrower()
        self._lock = threading.Lock()  # never held while waiting for the peer
        self._unsent: deque[tuple[list[Any], list[Descriptor]]] = deque()
        self._descriptors: deque[Descriptor] = deque()
        self._read_ahead = memoryview(bytearray(_READ_AHEAD_BYTES))
        self._complete: list[tuple[int, Message]] = []
        self._parser = self._parse()
        self._unfilled = next(self._parser)
        close_after_fork(self)

    def send(self, number: int, message: Message) -> None:
        """Never waits for the peer: what the socket does not take now is copied, for a thread to send."""
        with self._lock:
            try:
                parts, descriptors = self._frame(number, message)
                if not self._unsent:
                    self._send_some(parts, descriptors)
                if parts:
                    self._unsent.append(([b"".join(parts)], descriptors))
                    if len(self._unsent) == 1:
                        run_in_thread(self._send_rest)
            except BaseException:  # after Ctrl-C too, the peer may have half a frame
                self.hang_up()
                raise

    def _frame(self, number: int, message: Message) -> tuple[list[Any], list[Descriptor]]:
        if self._socket.fileno() < 0:
            raise BrokenPipeError
        body, buffers = message
        locations, offers, descriptors = (
            self._lender.lend(buffers) if buffers and self._shared_memory else ({}, [], [])
        )
        releases, table = self._borrower.releases(), b""
        if buffers or releases:
            table = pickle.dumps((releases, offers, locations, list(map(len, buffers))))
        inline = [buffer for index, buffer in enumerate(buffers) if index not in locations]
        return [_HEADER.pack(number, len(table), len(body)) + table, body, *inline], descriptors

    def _send_some(self, parts: list[Any], descriptors: list[Descriptor]) -> None:
        """Removes from both lists what the socket takes without waiting."""
        flags = int(socket.MSG_DONTWAIT) | int(socket.MSG_NOSIGNAL)  # joining the enums is slow
        try:
            while parts:
                rights = (
                    [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
                )
                _advance(parts, self._socket.sendmsg(parts[:_MOST_PARTS], rights, flags))
                descriptors.clear()
        except BlockingIOError:
            return

    def _send_rest(self) -> None:
        try:
            (writable := select.poll()).register(self._socket, select.POLLOUT)
            while True:
                writable.poll(_POLL_MILLISECONDS)
                with self._lock:
                    if self._unsent:
                        self._send_some(*self._unsent[0])
                        if not self._unsent[0][0]:
                            self._unsent.popleft()
                    if not self._unsent:
                        return
        except (OSError, ValueError):
            self.hang_up()

    def receive(self) -> list[tuple[int, Message]]:
        """Reads once, and returns the messages that the read completed. Raises `OSError` at the end."""
        parts = [*self._unfilled, self._read_ahead][:_MOST_PARTS]
        count, rights, flags, _ = self._socket.recvmsg_into(
            parts, socket.CMSG_SPACE(4 * MAX_LOANS), socket.MSG_CMSG_CLOEXEC
        )
        for _, _, numbers in rights:
            self._descriptors.extend(map(Descriptor, array("i", numbers)))
        if not count:
            raise ConnectionResetError("the peer closed the connection")
        if flags & int(socket.MSG_CTRUNC):
            raise OSError("this process has too many open files to receive shared memory")
        ahead = self._read_ahead[: _advance(self._unfilled, count)]
        while not self._unfilled:
            self._unfilled = next(self._parser)
            filled = 0
            for part in self._unfilled:
                if not (size := min(len(part), len(ahead) - filled)):
                    break
                part[:size] = ahead[filled : filled + size]
                filled += size
            _advance(self._unfilled, filled)
            ahead = ahead[filled:]
        complete, self._complete = self._complete, []
        return complete

    def _parse(self) -> Iterator[list[memoryview]]:
        """Yields the memory that the next bytes belong in, and goes on once that memory has been filled."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            yield [header]
            yield from self._parse_frame(*_HEADER.unpack(header))

    def _parse_frame(self, number: int, table_bytes: int, pickle_bytes: int) -> Iterator[list[memoryview]]:
        body = memoryview(bytearray(table_bytes + pickle_bytes))
        yield [body]
        buffers = []
        if table_bytes:
            releases, offers, locations, sizes = pickle.loads(body[:table_bytes])
            with self._lock:
                self._lender.take_back(releases)
                slabs = {
                    offer.loan: self._borrower.borrow(offer, self._descriptors.popleft()) for offer in offers
                }
            inline = []
            for index, size in enumerate(sizes):
                if index in locations:
                    loan, offset = locations[index]
                    buffers.append(slabs[loan][offset : offset + size])
                else:
                    buffers.append(np.empty(size, np.uint8))
                    if size:
                        inline.append(buffers[-1].data)
            yield inline
        if number == _LAST:
            self._orderly = True
        else:
            self._complete.append((number, Message(body[table_bytes:], buffers)))

    def send_last(self) -> None:
        """Releases the slabs that are out of use, so that the peer can fill them in its next connection."""
        self._orderly = True
        self.send(_LAST, Message(b"", []))

    def hang_up(self) -> None:
        """Makes `receive` raise at both ends."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._socket.close()
            self._unsent.clear()
            self._descriptors.clear()
            self._lender.close(self._orderly)
            self._borrower.close(self._orderly)
            self._parser, self._unfilled = iter(()), []


def _advance(parts: list[Any], count: int) -> int:
    """Removes the first `count` bytes from `parts`. Returns how many of those bytes `parts` lacked."""
    whole = 0
    for part in parts:
        if count < len(part):
            parts[whole], count = memoryview(part)[count:], 0
            break
        whole, count = whole + 1, count - len(part)
    del parts[:whole]
    return count
