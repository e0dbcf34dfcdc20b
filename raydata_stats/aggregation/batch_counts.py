"""Counts of batches that outlast a killed script, whose last saved state is a moment old.

Each is one number in a file that the script has mapped into memory, so it needs no signal handler.
"""

import mmap
import os
import sys
from contextlib import suppress
from typing import Any

from raydata_stats.stats.telemetry import RunStats

PREFIX = "batches-"
_BYTES = 8


class BatchCount:
    def __init__(self, folder: str, run: str) -> None:
        self._path = os.path.join(folder, PREFIX + run)
        with open(self._path, "w+b", buffering=0) as file:
            file.write(bytes(_BYTES))
            self._count = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")

    @property
    def value(self) -> int:
        return self._count[0]

    def add_one(self) -> None:
        self._count[0] += 1

    def remove(self) -> None:
        with suppress(OSError):  # Windows keeps a file that is mapped
            os.remove(self._path)


def catch_up(runs: list[RunStats], files: Any, folder: str) -> None:
    """Adds the batches that came after each run was saved. Their times are not known."""
    for run in runs:
        with suppress(FileNotFoundError):
            count = int.from_bytes(files.cat_file(f"{folder.rstrip('/')}/{PREFIX}{run.run}"), sys.byteorder)
            later = max(count - run.consumer.delivered, 0)
            run.consumer.delivered += later
            run.consumer.untimed += later
