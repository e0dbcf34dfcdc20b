"""When, where and with what a run was made. Users read that under the key `origin`."""

import functools
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib import metadata

from raydata_stats.locations import shown

_LIBRARIES = ("numpy", "ray", "pyarrow", "torch", "jax", "tensorflow", "lightning", "transformers")
_SECRET = re.compile(
    r"(^|[-_.])(token|secret|password|passwd|pass|(api)?key|credentials?|auth)$", re.IGNORECASE
)


def provenance(began: datetime, cores: float) -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "date": began.astimezone().isoformat(timespec="seconds"),
        "machine": f"{socket.gethostname()}, {platform.system()} {platform.machine()}, {cores:g} cores",
        **_of_process(),
        **{name: str(version) for name, version in versions.items() if version},
    }


def without_secrets(arguments: list[str]) -> list[str]:
    """Hides the values of options such as `--api-key`, and the credentials in URLs. Reports get shared."""
    safe = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if before.startswith("-") and "=" not in before and _SECRET.search(before):
            safe.append(argument if argument.startswith("--") else "hidden")
        elif equals and "://" not in name:
            safe.append(f"{name}={'hidden' if _SECRET.search(name) else _without_credentials(value)}")
        else:
            safe.append(_without_credentials(argument))
    return safe


def _without_credentials(text: str) -> str:
    return shown(text) if "://" in text else text


@functools.cache
def _of_process() -> dict[str, str]:
    found, script = {}, getattr(sys.modules.get("__main__"), "__file__", None)
    if script:
        found["script"] = os.path.basename(script)
        if arguments := shlex.join(without_secrets(sys.argv[1:])):
            found["arguments"] = arguments
    with suppress(OSError, subprocess.SubprocessError):  # there is no git, or no repository
        folder = os.path.dirname(os.path.abspath(script)) if script else None
        asked = subprocess.run(
            ["git", "rev-parse", "HEAD"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=2,
        )
        found["commit"] = asked.stdout.strip()
    found["python"] = platform.python_version()
    with suppress(metadata.PackageNotFoundError):
        found["raydata_stats"] = metadata.version("raydata_stats")
    return found
