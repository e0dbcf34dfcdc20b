"""Files in memory that hold a function's large arrays: one copy on each node, mapped copy-on-write.

A `memfd` has no name in any file system, so the kernel frees it with its last user, however that user ends.
Another process of the same user opens it through `/proc`, from any process that has it open.
"""

import gc
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

import numpy as np

from raydata_stats.actors.transport.leased_handle import chosen_transport_kind
from raydata_stats.actors.transport.memory_maps import create_memfd, has_memfd

_ALIGNMENT = 64
_PIECE_BYTES = 4 << 20  # of an array with gaps, this much is gathered at a time

_open_files: "weakref.WeakValueDictionary[str, ArrayFile]" = weakref.WeakValueDictionary()
_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def shares_memory() -> bool:
    return chosen_transport_kind() == "shared_memory" and has_memfd()


def _memory_file(name: str) -> IO[bytes]:
    """Where no `memfd` is to be had, a temporary file stands in. No other process can find that file."""
    if shares_memory():
        with suppress(OSError):
            return open(create_memfd(name), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class ArrayFile:
    """A file of arrays. It is written from front to back, so a copy that has the full size is complete."""

    def __init__(self, name: str = "") -> None:
        self.name = name or f"raydata_stats-arrays-{os.urandom(12).hex()}"
        self.size = 0
        self._file = _memory_file(self.name)
        self.close = weakref.finalize(self, self._file.close)
        _open_files[self.name] = self

    def add(self, array: np.ndarray) -> int:
        """Appends an array's values in C order, aligned. Returns their offset."""
        self.write(bytes(-self.size % _ALIGNMENT))
        offset = self.size
        self._write_values(array)
        return offset

    def _write_values(self, array: np.ndarray) -> None:
        if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES:
            self.write(array.ravel().view(np.uint8).data)
        elif len(array) == 1:
            self._write_values(array[0])
        else:
            for rows in np.array_split(array, min(len(array), math.ceil(array.nbytes / _PIECE_BYTES))):
                self._write_values(rows)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = self._file.write(rest)
            self.size, rest = self.size + written, rest[written:]

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)


def find_mapped(name: str, size: int, processes: Iterable[int]) -> mmap.mmap | None:
    """Maps a complete copy of a file that is open here or in one of `processes`, and keeps it open."""
    if (own := _open_files.get(name)) and own.size == size:
        return _map(own._file, size)
    wanted = f"/memfd:{name} (deleted)"
    for process in processes:
        with suppress(OSError), os.scandir(f"/proc/{process}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if os.readlink(entry) != wanted:
                        continue
                    with open(entry, "rb", buffering=0) as file:
                        same = os.readlink(f"/proc/self/fd/{file.fileno()}") == wanted  # numbers are reused
                        if same and os.fstat(file.fileno()).st_size == size:
                            return _map(file, size)
    return None


def _map(file: IO[bytes], size: int) -> mmap.mmap:
    _mappings.add(mapping := mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
    return mapping


def release_mappings() -> None:
    """Frees a job's arrays. Functions and classes are in cycles, which an idle process never collects."""
    if _mappings:
        gc.collect()


def _close_all() -> None:
    """A forked child, such as a DataLoader's worker, must not keep the memory after the run has ended."""
    for file in list(_open_files.values()):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
