"""Server processes for the tests of the transport, and what can be called in them."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np

from raydata_stats.actors.transport import unix_rpc
from raydata_stats.actors.transport.unix_rpc import Client, Endpoint, Server

SCOPE = "test"
SECONDS = 30
KEPT = {}
"""What a server process holds between calls."""

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["raydata_stats.actors.transport.unix_rpc"])


def _serve(endpoint, ready, handshake_seconds):
    unix_rpc.HANDSHAKE_SECONDS = handshake_seconds
    Server(endpoint, SCOPE, lambda function, *arguments: function(*arguments))
    ready.close()
    threading.Event().wait()


def fall_back(*arguments):
    future = Future()
    future.set_result(("fallback", *arguments))
    return future


class ServerProcess:
    """It calls the function that it is sent."""

    def __init__(self, shared_memory=True, handshake_seconds=SECONDS):
        self.endpoint = Endpoint()
        waiting, ready = _processes.Pipe(False)
        self.process = _processes.Process(target=_serve, args=(self.endpoint, ready, handshake_seconds))
        self.process.start()
        self.pid = self.process.pid
        ready.close()
        assert waiting.poll(SECONDS)
        self.client = Client(self.endpoint, SCOPE, shared_memory, fall_back)

    def __call__(self, function, *arguments):
        return self.client.call(function, *arguments).result(SECONDS)

    def kill(self):
        self.process.kill()
        self.process.join()


def echo(value):
    return value


def filled(value, count=4, nbytes=100_001):
    return [np.full(nbytes, value, np.uint8) for _ in range(count)]


def hold(arrays, value):
    return all((array == value).all() for array in arrays)


def connect(endpoint):
    KEPT["upstream"] = Client(endpoint, SCOPE, True, fall_back)


def relay(*call):
    return KEPT["upstream"].call(*call).result(SECONDS)


def slab_of(array):
    """The inode of the slab that an array lies in, or None."""
    for start, end, inode in _mappings("self"):
        if start <= array.ctypes.data < end:
            return inode
    return None


def _mappings(pid):
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:raydata_stats" in line:
            span, _, _, _, inode, *_ = line.split()
            yield *(int(address, 16) for address in span.split("-")), int(inode)


def open_slabs(pid="self"):
    """The inode of each descriptor of a slab."""
    inodes = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:raydata_stats" in os.readlink(path):
                inodes.append(path.stat().st_ino)
    return inodes


def slabs(pid="self"):
    """The inodes of the slabs that a process keeps alive."""
    return {*open_slabs(pid), *(inode for _, _, inode in _mappings(pid))}


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
