"""Joining a running Ray, or starting a quiet Ray on loopback."""

import os
import site
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray

from raydata_stats import errors, exit_hooks, ranks
from raydata_stats.actors.cluster import ray_internals
from raydata_stats.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError

# The first command fails where tokens are off, as they are by default in older Rays.
START_COMMAND = "ray get-auth-token --generate >/dev/null 2>&1; ray start --head"

_OWN_LABEL = "raydata-stats/own"  # on the node of a Ray that this package started for one script

_lock = threading.RLock()
_forked_from = ""

exit_hooks.go_first()


def _after_fork() -> None:
    global _forked_from, _lock
    _forked_from, _lock = _forked_from or ray_session(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def ensure_ray() -> None:
    """Uses the Ray that this process is connected to, else joins the user's cluster, else starts a Ray."""
    if _forked_from:
        raise FailedPreconditionError(
            "Ray does not work in a process forked from one that uses it. Start the process with "
            "multiprocessing's 'spawn' method, or set options.placement = 'local'."
        )
    with _lock:
        if find_ray():
            return
        if os.environ.get("RAY_ADDRESS") != "local":
            _check_that_own_ray_is_meant()
        ray_internals.create_token()
        options: dict[str, Any] = {"include_dashboard": False, "labels": {_OWN_LABEL: "true"}}
        # This Ray's workers share this process's files and Python, so nothing is uploaded.
        _on_lasting_thread(lambda: ray_internals.quiet_init("local", loopback=True, upload=False, **options))


def _check_that_own_ray_is_meant() -> None:
    if ranks.under_torchrun():
        raise FailedPreconditionError(
            "No Ray is running, and under torchrun each rank would start its own. "
            f"Start one for all ranks first: {START_COMMAND}"
        )
    if ranks.one_of_several():
        sign = "This process seems to be one rank of several"
    elif os.environ.get("RAY_ADDRESS") == "auto":
        sign = "RAY_ADDRESS is 'auto'"
    else:
        return
    warnings.warn(
        f"{sign}, but no Ray cluster was found. It is starting a Ray of its own, so its statistics will not "
        "merge with those of other processes. If that is meant, set RAY_ADDRESS=local. Otherwise set "
        f"RAY_ADDRESS to a cluster's host:port, or start one before the job: {START_COMMAND}",
        RuntimeWarning,
        stacklevel=1,
    )


def find_ray() -> bool:
    """Like `ensure_ray`, but returns False instead of starting a Ray."""
    with _lock:
        if ray.is_initialized():
            return True
        address = os.environ.get("RAY_ADDRESS") or _started_cluster()
        if address == "auto":
            address = _started_cluster() or _only(_running(without_own=True))
        if address is None or address == "local":
            return False
        _join(address, upload=True)
        return True


def join_ray(address: str | None) -> None:
    """Joins a running Ray in order to read from it, even another script's own Ray. Never starts a Ray."""
    with _lock:
        if ray.is_initialized():
            return
        address = address or os.environ.get("RAY_ADDRESS")
        if address in (None, "", "auto", "local"):
            address = _started_cluster() or _only(_running())
        if address is None:
            raise NotFoundError(
                "No Ray is running on this machine. An aggregator lives as long as its cluster: to read one "
                "after its script has exited, give it a path=, or start Ray before the script: "
                f"{START_COMMAND}"
            )
        _join(address, upload=False, log_to_driver=False)


def workers_are_like_this_process() -> bool:
    """Whether this process started its Ray, and that Ray's workers will import this same package."""
    if ray_session() == "client" or not ray_internals.started_here():
        return False
    if ray.get_runtime_context().runtime_env:
        return False
    home = Path(errors.__file__).absolute().parents[1]
    inherited = [*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep), os.getcwd()]
    return home in _folders(inherited) or home not in _folders(sys.path)  # or an editable install


def _folders(entries: list[str]) -> list[Path]:
    return [Path(entry).absolute() for entry in entries]


def ray_session() -> str:
    """An id of this process's connection to Ray, or "". Actor handles do not outlive the connection."""
    return ray_internals.connection_id() or ("client" if ray.util.client.ray.is_connected() else "")


@contextmanager
def held_session() -> Iterator[str]:
    """`ray_session()`, with `ray.shutdown()` held off: a Ray call made after that would start a new Ray."""
    with ray_internals.shutdown_lock():
        yield ray_session()


def _running(without_own: bool = False) -> list[str]:
    """The addresses of every Ray with a node on this machine. Each node has a process called raylet."""
    addresses = set()
    for process in psutil.process_iter(["cmdline"]):
        program, *words = process.info["cmdline"] or [""]
        if Path(program).stem == "raylet" and not (without_own and _OWN_LABEL in " ".join(words)):
            addresses |= {word.partition("=")[2] for word in words if word.startswith("--gcs-address=")}
    return sorted(addresses)


def _started_cluster() -> str | None:
    """The cluster that `ray start` began here. A crashed cluster leaves its address file behind."""
    address = ray_internals.recorded_address()
    return address if address and address in _running() and _answers(address) else None


def _only(running: list[str]) -> str | None:
    addresses = [address for address in running if _answers(address)]
    if len(addresses) > 1:
        raise FailedPreconditionError(
            f"Several Rays are running on this machine; give one's address: {', '.join(addresses)}"
        )
    return addresses[0] if addresses else None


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


def _join(address: str, upload: bool, **options: Any) -> None:
    if address.startswith("ray://"):
        ray.init(address, **options)
        return
    if not _answers(address):  # Ray itself would keep trying for minutes
        raise NotFoundError(f"No Ray answers at {address}")
    host, port = _host_and_port(address)
    loopback = host in ("127.0.0.1", "localhost") and f"127.0.0.1:{port}" in _running()
    try:
        ray_internals.quiet_init(address, loopback=loopback, upload=upload, **options)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise FailedPreconditionError(f"Could not join the Ray at {address}: {error}") from error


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
