"""Every use of a private name of Ray's.

Each name is looked up when it is needed, so the package can be imported under a Ray that has moved a name.
Where a name only refines something, the package also runs without that name.
"""

import logging
import os
import signal
import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import ray

_CLUSTERS_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_HIDE_GPUS_VARIABLE = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
_QUIET_WHEN_IDLE = {
    # Ray starts a worker for each core. An idle worker would wake 100 times a second for ever.
    "RAY_num_workers_soft_limit": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "10000",
    # Ray's log monitor would look for the files of new workers ten times a second.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "0.3",
}
"""Environment variables for a Ray that is started here, unless the user has set them."""
_TOUCHED_VARIABLES = (
    *_QUIET_WHEN_IDLE,
    "PYTHONBREAKPOINT",
    "RAY_ADDRESS",
    "RAY_USAGE_STATS_ENABLED",
    _CLUSTERS_VARIABLE,
    _HIDE_GPUS_VARIABLE,
)


def connection_id() -> str:
    """An id of this process's connection to a node, or "". Ray's runtime context would start a Ray."""
    with suppress(AttributeError):  # another thread is shutting Ray down
        worker = ray._private.worker.global_worker
        if worker.connected:
            return f"{worker.node.session_name}/{worker.worker_id.hex()}"
    return ""


def shutdown_lock() -> AbstractContextManager[Any]:
    """`ray.shutdown()` waits while this lock is held."""
    return getattr(ray._private.worker, "_connect_or_shutdown_lock", None) or nullcontext()


def started_here() -> bool:
    """Whether this process started the Ray that it is connected to."""
    return bool(ray._private.worker.global_worker.node.head)


def recorded_address() -> str | None:
    """The address that `ray start` last wrote down on this machine."""
    return ray._private.utils.read_ray_address()


def free_resources() -> list[dict[str, float]]:
    """The resources that nothing has reserved, for each node."""
    with suppress(AttributeError):
        return list(ray._private.state.available_resources_per_node().values())
    return []


def actor_id(handle: Any) -> str:
    return str(handle._actor_id.hex())


def store_value(key: str, value: str, namespace: str) -> None:
    """Keeps a value on the head node for as long as the cluster lives."""
    ray.experimental.internal_kv._internal_kv_put(key, value, namespace=namespace)


def stored_value(key: str, namespace: str) -> bytes | None:
    return ray.experimental.internal_kv._internal_kv_get(key, namespace=namespace)


def delete_value(key: str, namespace: str) -> None:
    ray.experimental.internal_kv._internal_kv_del(key, namespace=namespace)


def create_token() -> None:
    """What `ray.init` would do, minus the line that Ray's native code writes straight to stderr."""
    with ExitStack() as undo, suppress(ImportError):  # `ray.init` then makes the token, aloud
        from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

        with suppress(OSError):  # there may be no stderr
            saved = os.dup(2)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 2)
            os.dup2(undo.enter_context(open(os.devnull, "wb")).fileno(), 2)
        ensure_token_if_auth_enabled()


def quiet_init(address: str, *, loopback: bool, upload: bool, **options: Any) -> None:
    """`ray.init` without its chatter, leaving the environment, SIGTERM and Ray's logger as they were.

    `upload` lets Ray send the working directory to the cluster, as Ray does under `uv run`.
    """
    from ray._private import node, ray_constants, worker

    with ExitStack() as undo:

        def replace(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name, value))
            setattr(owner, name, value)

        for name in _TOUCHED_VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable("RAY_ADDRESS", None)
        os.environ.setdefault(_HIDE_GPUS_VARIABLE, "0")  # the default in 2.61; unset, 2.52 warns of that
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, handler)
        logger = logging.getLogger("ray")
        undo.callback(logger.setLevel, logger.level)
        if address == "local":  # a cluster that is joined is the user's, and keeps all of its messages
            os.environ.update({name: os.getenv(name, value) for name, value in _QUIET_WHEN_IDLE.items()})
            # The API server asks the clouds' metadata addresses where it runs, even without a dashboard.
            replace(node.Node, "start_api_server", lambda *_, **__: None)
            # This thread prints a paragraph for each actor's death, which we recover from or report.
            replace(worker, "listen_error_messages", lambda *_: None)
        if loopback:
            _set_variable(_CLUSTERS_VARIABLE, "0")
            replace(ray_constants, "ENABLE_RAY_CLUSTER", False)
        if not upload:
            replace(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        ray.init(address, logging_level=logging.ERROR, **options)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
