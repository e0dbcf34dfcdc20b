"""A process for one system, frozen with everything it started while another system is timed."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import psutil

_Result = TypeVar("_Result")

_ENVIRONMENT = {
    "RAY_ADDRESS": "local",  # a Ray of its own, whatever else is running
    # A Ray that wakes up must not take its own parts for dead.
    "RAY_health_check_failure_threshold": "1000000",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "86400",
    "RAY_grpc_keepalive_timeout_ms": "86400000",
    "RAY_grpc_client_keepalive_timeout_ms": "86400000",
}


class Isolated:
    """Calls module-level functions in another process, which runs only during those calls."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(
        self, function: Callable[..., _Result], *arguments: Any, meanwhile: Callable[[], None] | None = None
    ) -> _Result:
        """Calls `meanwhile` twenty times a second until the result is in."""
        self._signal(signal.SIGCONT)
        self._pipe.send((function, arguments))
        while meanwhile and not self._pipe.poll(0.05):
            meanwhile()
        failure, result = self._pipe.recv()
        self._signal(signal.SIGSTOP)
        if failure:
            raise RuntimeError(f"{function.__name__}{arguments} failed:\n{failure}")
        return result  # type: ignore[no-any-return, unused-ignore]

    def processes(self) -> list[psutil.Process]:
        return family(self._process.pid)

    def _signal(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = self.processes()
        self._signal(signal.SIGCONT)
        self._pipe.close()
        self._process.join(10)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def family(pid: int | None = None) -> list[psutil.Process]:
    """A process, by default this one, and all its descendants."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _serve(pipe: Connection) -> None:
    os.setpgid(0, 0)  # the kernel wakes and ends a frozen group whose parent has died
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.environ.update(_ENVIRONMENT)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pipe.recv()
            try:
                answer = None, function(*arguments)
            except Exception:
                answer = traceback.format_exc(), None  # type: ignore[assignment]
            pipe.send(answer)
