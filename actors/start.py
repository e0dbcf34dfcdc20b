"""Joining a running Ray, or starting a quiet one on loopback."""

import logging
import os
import signal
import site
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants, services, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from raydata_stats.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError

START_COMMAND = "ray get-auth-token --generate >/dev/null && ray start --head"

_TOUCHED_VARIABLES = ("PYTHONBREAKPOINT", "RAY_ADDRESS", "RAY_USAGE_STATS_ENABLED")
_lock = threading.RLock()
_forked_from = ""


def _after_fork() -> None:
    global _forked_from, _lock
    _forked_from, _lock = _forked_from or ray_session(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def ensure_ray() -> None:
    """Uses the Ray that this process is connected to, else joins the user's cluster, else starts one."""
    if _forked_from:
        raise FailedPreconditionError(
            "Ray does not work in a process forked from one that uses it. Start the process with "
            "multiprocessing's 'spawn' method, or set options.placement = 'local'."
        )
    with _lock:
        if find_ray():
            return
        if _under_torchrun() and os.environ.get("RAY_ADDRESS") != "local":
            raise FailedPreconditionError(
                "No Ray is running, and under torchrun each rank would start its own. "
                f"Start one for all ranks first: {START_COMMAND}"
            )
        _create_token()
        _on_lasting_thread(lambda: _init("local", loopback=True, include_dashboard=False))


def find_ray() -> bool:
    """Like `ensure_ray`, but returns False instead of starting one."""
    with _lock:
        if ray.is_initialized():
            return True
        address = os.environ.get("RAY_ADDRESS") or "auto"
        found = _started_cluster() if address == "auto" else address
        if found is None or found == "local":
            return False
        _join(found)
        return True


def join_ray(address: str | None) -> None:
    """Joins a running Ray in order to read from it, even another script's own. Never starts one."""
    with _lock:
        if ray.is_initialized():
            return
        address = address or os.environ.get("RAY_ADDRESS")
        if address in (None, "", "auto", "local"):
            address = _started_cluster() or _only_running()
        _join(str(address), log_to_driver=False)


def workers_are_like_this_process() -> bool:
    """Whether this process started its Ray, and that Ray's workers will import this same package."""
    if ray_session() == "client" or not worker.global_worker.node.head:
        return False
    if ray.get_runtime_context().runtime_env:
        return False
    home = Path(__file__).absolute().parents[2]
    inherited = [*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep), os.getcwd()]
    return home in _folders(inherited) or home not in _folders(sys.path)  # the second: an editable install


def _folders(entries: list[str]) -> list[Path]:
    return [Path(entry).absolute() for entry in entries]


def ray_session() -> str:
    """An id of this process's connection to Ray, or "" without one. Handles do not outlive it."""
    with suppress(AttributeError):  # another thread is shutting Ray down
        if worker.global_worker.connected:
            return f"{worker.global_worker.node.session_name}/{worker.global_worker.worker_id.hex()}"
    return "client" if ray.util.client.ray.is_connected() else ""


@contextmanager
def held_session() -> Iterator[str]:
    """`ray_session()`, with `ray.shutdown()` held off: a Ray call made after that would start a new Ray."""
    with worker._connect_or_shutdown_lock:
        yield ray_session()


def default_rank() -> int | None:
    """Ray Train's world rank, else torchrun's, else None."""
    if train := sys.modules.get("ray.train"):
        with suppress(RuntimeError, AttributeError, DeprecationWarning), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # outside a training worker it raises, or warns and gives None
            if (rank := train.get_context().get_world_rank()) is not None:
                return int(rank)
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _running() -> list[str]:
    """The addresses of every Ray with a node on this machine."""
    services.find_gcs_addresses.cache_clear()  # type: ignore[attr-defined]
    return sorted(services.find_gcs_addresses())


def _started_cluster() -> str | None:
    """The cluster that `ray start` began here. Its address file stays behind if it crashes."""
    address = utils.read_ray_address()
    return address if address and address in _running() and _answers(address) else None


def _only_running() -> str:
    addresses = [address for address in _running() if _answers(address)]
    if not addresses:
        raise NotFoundError(
            "No Ray is running on this machine. An aggregator lives as long as its cluster: to read one "
            f"after its script has exited, give it a path=, or start Ray before the script: {START_COMMAND}"
        )
    if len(addresses) > 1:
        raise FailedPreconditionError(
            f"Several Rays are running on this machine; give one's address: {', '.join(addresses)}"
        )
    return addresses[0]


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise InvalidArgumentError(f"A Ray address has the form host:port, unlike {address!r}")


def _answers(address: str) -> bool:
    try:
        socket.create_connection(_host_and_port(address), timeout=3).close()
    except OSError:
        return False
    return True


def _join(address: str, **options: Any) -> None:
    if address.startswith("ray://"):
        ray.init(address, logging_level=logging.ERROR, **options)
        return
    if not _answers(address):  # Ray itself would keep trying for minutes
        raise NotFoundError(f"No Ray answers at {address}")
    host, port = _host_and_port(address)
    loopback = host in ("127.0.0.1", "localhost") and f"127.0.0.1:{port}" in _running()
    try:
        _init(address, loopback, **options)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise FailedPreconditionError(f"Could not join the Ray at {address}: {error}") from error


def _create_token() -> None:
    """What `ray.init` would do, minus the line that Ray's native code writes straight to stderr."""
    with ExitStack() as undo:
        with suppress(OSError):  # there may be no stderr
            saved = os.dup(2)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 2)
            os.dup2(undo.enter_context(open(os.devnull, "wb")).fileno(), 2)
        ensure_token_if_auth_enabled()


def _init(address: str, loopback: bool, **options: Any) -> None:
    """`ray.init` without its chatter, leaving the environment and SIGTERM as they were."""
    with ExitStack() as undo:

        def replace(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for name in (*_TOUCHED_VARIABLES, ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR):
            undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable("RAY_ADDRESS", None)
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, handler)
        if loopback:
            _set_variable(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
            replace(ray_constants, "ENABLE_RAY_CLUSTER", False)
        # The API server asks the clouds' metadata addresses where it runs, even without a dashboard.
        replace(node.Node, "start_api_server", lambda *_, **__: None)
        # The autoscaler's monitor costs half a second of CPU to start, and has nothing to scale here.
        replace(node.Node, "start_monitor", lambda *_, **__: None)
        # This thread prints a paragraph for each dead actor, which we recover from or report ourselves.
        replace(worker, "listen_error_messages", lambda *_: None)
        ray.init(address, logging_level=logging.ERROR, **options)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _on_lasting_thread(start: Callable[[], None]) -> None:
    """Linux kills Ray's processes when the thread that started them ends, so that thread must stay."""
    if threading.current_thread() is threading.main_thread():
        return start()
    outcome: Future[None] = Future()

    def stay() -> None:
        try:
            start()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
            threading.Event().wait()

    threading.Thread(target=stay, name="raydata_stats-ray", daemon=True).start()
    return outcome.result()
