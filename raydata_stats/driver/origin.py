"""When, where and with what a run was made."""

import functools
import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib import metadata

_LIBRARIES = ("numpy", "ray", "pyarrow", "torch", "jax", "tensorflow", "lightning", "transformers")


def origin(began: datetime, cores: float) -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "date": began.astimezone().isoformat(timespec="seconds"),
        "machine": f"{socket.gethostname()}, {platform.system()} {platform.machine()}, {cores:g} cores",
        **_of_process(),
        **{name: str(version) for name, version in versions.items() if version},
    }


@functools.cache
def _of_process() -> dict[str, str]:
    found, script = {}, getattr(sys.modules.get("__main__"), "__file__", None)
    if script:
        found["script"] = os.path.basename(script)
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
