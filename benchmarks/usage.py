"""The CPU time and memory of a group of processes. Memory needs Linux."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.isolation import Isolated, family

_cpu_seconds: dict[psutil.Process, float] = {}  # also of those that have ended


def cpu_seconds() -> float:
    """Of this process and all that it started, as far as it has seen them. It never falls."""
    for process in family():
        with suppress(psutil.NoSuchProcess):
            _cpu_seconds[process] = sum(process.cpu_times()[:2])
    return sum(_cpu_seconds.values())


def peak_memory(
    process: Isolated, function: Callable[..., None], *arguments: Any, mapped_files: bool = False
) -> int:
    """The most that a process and its descendants hold during a call. Sampling slows the call down."""
    samples = []

    def sample() -> None:
        samples.append(_memory(process.processes(), mapped_files))

    process.call(function, *arguments, meanwhile=sample)
    sample()
    return max(samples)


def _memory(processes: list[psutil.Process], mapped_files: bool) -> int:
    """The sum of their proportional set sizes (PSS), in which a page that several share counts once.

    Shared memory counts even where no process has touched it. Libraries and other files on disk count only
    with `mapped_files`.
    """
    sizes: Counter[str] = Counter()
    shared: dict[tuple[int, int], int] = {}
    for process in processes:
        with suppress(OSError):  # it has ended
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]:
                name, kibibytes, _ = line.split()
                sizes[name.rstrip(":")] += 1024 * int(kibibytes)
            shared |= _shared_memory(process.pid)
    files = sizes["Pss_File"] if mapped_files else 0
    return sizes["Pss_Anon"] + max(sizes["Pss_Shmem"], sum(shared.values())) + files


def _shared_memory(pid: int) -> dict[tuple[int, int], int]:
    """The bytes in use of each shared memory file that a process has open, by device and inode."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            name = os.readlink(link)
            if name.startswith(("/memfd:", "/dev/shm/")) or os.path.basename(name).startswith("plasma"):
                status = link.stat()
                found[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return found
