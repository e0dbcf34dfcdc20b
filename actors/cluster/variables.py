"""Carrying a script's environment variables, and its configuration of fsspec, to its actors."""

import copy
import functools
import os
import pickle
import re
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

# Variables that never travel. Ray and the actor's resources set most. FSSPEC_* go as configuration.
_ACTORS_OWN = re.compile(r"(RAY|FSSPEC|SPT)_.*|.*_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|OMP_NUM_THREADS|")
# Variables that travel only to actors on the script's machine.
_MACHINES_OWN = re.compile(r"(.*_|PYTHON)?(PATH|HOME)|LD_.*|TMPDIR|TE?MP|PWD|HOSTNAME|USER|VIRTUAL_ENV")
# Credentials that make sense only together. A group also travels if the script inherited it.
_GROUPS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    tuple(
        f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_NAME", "ACCOUNT_KEY", "CONNECTION_STRING", "SAS_TOKEN")
    ),
    ("HF_TOKEN",),
)

_changed_by_script: set[str] = set()  # ever changed, since a Ray may have inherited an earlier value


class Variables(NamedTuple):
    changed: dict[str, str | None]
    """These variables replace the node's own. None removes a variable."""
    inherited: list[dict[str, str | None]]
    """Each group is used only where the node has none of the group's variables."""
    configuration: dict[str, bytes]
    """fsspec's configuration, pickled, by protocol."""
    host: str

    @classmethod
    def here(cls, named: Collection[str] = ()) -> "Variables":
        """The variables that the script has set or removed, and the inherited variables that are `named`.

        The rest stay here, since a shell holds secrets that a shared cluster has no use for.
        """
        now, at_start = dict(os.environ), _variables_at_start()
        differing = {name for name, _ in now.items() ^ at_start.items()}
        _changed_by_script.update(differing)
        inherited = []
        for group in _GROUPS:
            if not _changed_by_script.isdisjoint(group):
                _changed_by_script.update(group)
            elif any(map(now.get, group)):
                inherited.append({name: now.get(name) for name in group})
        configured = "fsspec" in sys.modules or any(name.startswith("FSSPEC_") for name in now)
        names = _changed_by_script | (now.keys() & named)
        changed = {name: now.get(name) for name in names if not _ACTORS_OWN.fullmatch(name)}
        return cls(changed, inherited, _pickled_configuration() if configured else {}, socket.gethostname())

    def adopt(self) -> None:
        """Undoes the variables that this process adopted before, and sets these variables."""
        if self == _adopted.variables:
            return
        _set_variables(_adopted.replaced)
        variables: dict[str, str | None] = {}
        for group in self.inherited:
            if not any(map(os.environ.get, group)):
                variables |= group
        is_near = self.host == socket.gethostname()
        for name, value in self.changed.items():
            if is_near or not (_MACHINES_OWN.fullmatch(name) or _names_absent_file(name, value)):
                variables[name] = value
        _adopted.replaced = {name: os.environ.get(name) for name in variables}
        _set_variables(variables)
        if self.configuration or "fsspec" in sys.modules:
            _configure(self.configuration)
        _adopted.variables = self


class _Adopted:
    """What this process has taken from a script, and the values that it had before."""

    def __init__(self) -> None:
        self.variables = Variables({}, [], {}, "")
        self.replaced: dict[str, str | None] = {}
        self.own_configuration: dict[str, Any] | None = None


_adopted = _Adopted()


@functools.cache
def _variables_at_start() -> dict[str, str]:
    import psutil

    return psutil.Process().environ()


def _names_absent_file(name: str, value: str | None) -> bool:
    """Whether the variable points at credentials in a file that this machine lacks."""
    path = value if value and name.endswith(("_FILE", "_CREDENTIALS")) else ""
    return os.path.isabs(path) and not os.path.exists(path)


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _pickled_configuration() -> dict[str, bytes]:
    from fsspec.config import conf

    pickled = {}
    for protocol, options in list(conf.items()):
        with suppress(Exception):  # such as an open session, which the pipeline may not even need
            pickled[protocol] = cloudpickle.dumps(options)
    return pickled


def _configure(pickled: dict[str, bytes]) -> None:
    import fsspec
    from fsspec.config import conf

    if _adopted.own_configuration is None:
        _adopted.own_configuration = copy.deepcopy(conf)
    conf.clear()
    conf.update(copy.deepcopy(_adopted.own_configuration))
    for protocol, data in pickled.items():
        options = pickle.loads(data)
        conf[protocol] = conf.get(protocol, {}) | options if isinstance(options, dict) else options
    for kind in list(fsspec.registry.values()):  # a file system keeps the credentials that it was made with
        kind.clear_instance_cache()
