"""The memory and the cores that this process and its actors may take."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By the controllers in a line of /proc/self/cgroup, which version 2 leaves empty: the files of the limit and
# of the use, and the entry of memory.stat for cached files, which count as used until the room is needed.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_memory(root: Path = Path("/")) -> int:
    """In bytes. The limit of a container or of a Slurm job counts."""
    machine = psutil.virtual_memory()
    rooms = [machine.available]
    for folder, controllers in _control_groups(root, "memory"):
        limit_file, use_file, cached = _NAMES[controllers]
        with suppress(OSError, ValueError, KeyError):  # a group without a limit has no file, or says "max"
            if (limit := int((folder / limit_file).read_text())) < machine.total:
                entries = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(limit - int((folder / use_file).read_text()) + int(entries[cached]))
    return int(max(min(rooms), 1))


@functools.cache
def usable_cores(root: Path = Path("/")) -> float:
    """A container's limit counts, in whole cores."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder, controllers in _control_groups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            limits += [quota // period] * (quota > 0)
    return float(max(min(limits), 1))


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, str]]:
    """This process's, and those that they lie in. A container may show its own as the outermost."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / group, controllers and controller
