"""Calls through a Unix socket: their replies, their errors, and who may make them."""

import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from rpc_servers import SCOPE, SECONDS, echo, fall_back, filled, hold

from raydata_stats.actors.transport import unix_rpc
from raydata_stats.actors.transport.unix_rpc import MAX_UNVERIFIED, CallError, Client, Endpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the socket is used only on Linux")


class Unpickles:
    """Unpickling it makes a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def raises_unpicklable():
    raise ValueError("holds a lock", threading.Lock())


def returns_unloadable():
    return Unpickles(int, "not a number")


def frame_that_makes(path):
    pickled = pickle.dumps(Unpickles(os.mkdir, str(path)))
    return struct.pack("<QQQ", 0, 0, len(pickled)) + pickled


def connected(server):
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(server.endpoint.address(SCOPE))
    peer.settimeout(SECONDS)
    return peer


def is_dropped_unanswered(peer):
    with suppress(ConnectionResetError):
        return peer.recv(1) == b""
    return True


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ((os.read, -1, 1), "OSError"),
        ((sys.exit, 3), "SystemExit"),
        ((raises_unpicklable,), "holds a lock"),
        ((threading.Lock,), "cannot pickle"),
        ((returns_unloadable,), "not a number"),
        ((echo, threading.Lock()), "cannot pickle"),
        ((echo, returns_unloadable()), "not a number"),
    ],
)
def test_an_error_answers_its_own_call_and_no_other(server, call, text):
    before, failing, after = (server.client.call(*each) for each in [(echo, 1), call, (echo, 2)])
    with pytest.raises(CallError, match=text):
        failing.result(SECONDS)
    assert (before.result(SECONDS), after.result(SECONDS)) == (1, 2)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_threads_get_their_own_replies_of_every_size(start_server, shared_memory):
    server = start_server(shared_memory=shared_memory)

    def exchange(seed):
        random = np.random.default_rng(seed)
        count, most = [(0, 1), (3, 3), (2500, 99), (39, 90_000), (2, 6_000_000)][seed % 5]
        sent = [random.bytes(size) for size in random.integers(0, most, count)]
        text, arrays = server(echo, (sent[:1], [np.frombuffer(part, np.uint8).copy() for part in sent]))
        return text == sent[:1] and [array.tobytes() for array in arrays] == sent

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(exchange, range(10)))


def test_every_connection_is_served_on_one_thread(server):
    other = Client(server.endpoint, SCOPE, True, fall_back)
    assert other.call(threading.get_ident).result(SECONDS) == server(threading.get_ident)
    other.close()


def test_a_frozen_server_does_not_hold_up_its_caller(start_server):
    frozen, running = start_server(shared_memory=False), start_server(shared_memory=False)
    frozen(echo, None)
    os.kill(frozen.pid, signal.SIGSTOP)
    calls = [frozen.client.call(hold, filled(value, 2, 8 << 20), value) for value in range(3)]
    assert running(echo, 1) == 1
    assert not any(call.done() for call in calls)
    os.kill(frozen.pid, signal.SIGCONT)
    assert all(call.result(SECONDS) for call in calls)


@pytest.mark.parametrize("end", [lambda server: server.kill(), lambda server: server.client.close()])
def test_the_end_of_a_connection_fails_its_calls(start_server, end):
    server = start_server(shared_memory=False)
    server(echo, None)
    calls = [server.client.call(time.sleep, 99), server.client.call(echo, filled(0, 2, 8 << 20))]
    end(server)
    for call in [*calls, server.client.call(echo, 1)]:
        assert isinstance(call.exception(SECONDS), ConnectionResetError)


def test_a_client_is_heard_only_after_the_right_secret(server, tmp_path):
    with connected(server) as peer:
        peer.sendall(server.endpoint.server_secret + b"\1" + frame_that_makes(tmp_path / "wrong"))
        assert is_dropped_unanswered(peer)
    with connected(server) as peer:
        peer.sendall(server.endpoint.client_secret + b"\1" + frame_that_makes(tmp_path / "right"))
        assert peer.recv(32) == server.endpoint.server_secret
        assert peer.recv(1)
    assert os.listdir(tmp_path) == ["right"]


def test_silent_clients_block_nobody_and_only_so_many_are_kept(server):
    with ExitStack() as stack:
        silent = [stack.enter_context(connected(server)) for _ in range(MAX_UNVERIFIED + 1)]
        silent[-1].sendall(b"part")
        silent[0].settimeout(SECONDS / 2)
        assert is_dropped_unanswered(silent[0])
        late = Client(server.endpoint, SCOPE, True, fall_back)
        assert late.call(echo, 1).result(SECONDS) == 1
        late.close()


def test_a_silent_client_is_dropped(start_server):
    with connected(start_server(handshake_seconds=0.2)) as peer:
        assert is_dropped_unanswered(peer)


@pytest.mark.parametrize("silent", [False, True])
def test_a_server_without_the_secret_is_neither_heard_nor_called(monkeypatch, tmp_path, silent):
    monkeypatch.setattr(unix_rpc, "HANDSHAKE_SECONDS", 0.2 if silent else SECONDS)
    endpoint = Endpoint()
    with socket.create_server(endpoint.address(SCOPE), family=socket.AF_UNIX) as listener:
        client = Client(endpoint, SCOPE, True, fall_back)
        first = client.call(1)
        with listener.accept()[0] as peer:
            greeting = peer.recv(4096)
            if not silent:
                peer.sendall(greeting[:32] + frame_that_makes(tmp_path / "made"))
            assert first.result(SECONDS) == ("fallback", 1)
            assert client.call(2).result(SECONDS) == ("fallback", 2)
            assert len(greeting) == 33 and is_dropped_unanswered(peer)
    assert not os.listdir(tmp_path)
