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
    """The available bytes. The limit of a container or of a Slurm job counts."""
    rooms = [psutil.virtual_memory().available]
    for folder, (limit_file, use_file, cached) in _limited_groups(root):
        with suppress(OSError, ValueError, KeyError):
            entries = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
            rooms.append(limit - use + int(entries[cached]))
    return int(max(min(rooms), 1))


@functools.cache
def _limited_groups(root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    found, total = [], psutil.virtual_memory().total
    for folder, controllers in _control_groups(root, "memory"):
        with suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
            if int((folder / _NAMES[controllers][0]).read_text()) < total:
                found.append((folder, _NAMES[controllers]))
    return found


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


def core_seconds() -> tuple[float, float]:
    """The seconds since boot that the cores of this process were unused, and that one core has run."""
    every = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    own = [every[core]._asdict() for core in allowed if core < len(every)]
    unused = sum(times.get(name, 0.0) for times in own for name in ("idle", "iowait"))
    busy = sum(
        times.get(name, 0.0)
        for times in own
        for name in ("user", "nice", "system", "irq", "softirq", "steal")
    )
    return unused, (unused + busy) / max(len(own), 1)


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, str]]:
    """This process's control groups, and their parents. A container may show its own group as the root."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / group, controllers and controller
