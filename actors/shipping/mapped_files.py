"""Pickling a `np.memmap`, or a view of one, as its place in its file. The actor maps the same file."""

import mmap
import os
import socket
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.errors import NotFoundError


class _Mapping(NamedTuple):
    path: str
    mode: str
    offset: int
    nbytes: int
    host: str
    inode: int
    file_size: int


def memmap_behind(array: np.ndarray) -> Any:
    """The `np.memmap` whose shared mapping holds the array's values, or None.

    A mapping of mode "c" does not count: what the script has written to it is in no file.
    """
    owner: Any = array
    while (base := getattr(owner, "base", None)) is not None and not isinstance(base, mmap.mmap):
        owner = base
    return owner if isinstance(owner, np.memmap) and base is not None and owner.mode != "c" else None


def reduce_mapped(array: np.ndarray, whole: Any) -> tuple[Any, ...] | None:
    """`whole` is the `memmap_behind` the array. None if no path leads to the array's file any more."""
    path = os.path.abspath(whole.filename or "")
    if not os.path.isfile(path) or _was_deleted(whole.ctypes.data):
        return None
    status, mode = os.stat(path), "r" if whole.mode == "r" else "r+"
    mapping = _Mapping(
        path, mode, whole.offset, whole.nbytes, socket.gethostname(), status.st_ino, status.st_size
    )
    layout = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
    return _mapped, (mapping, type(array), layout, array.flags.writeable)


def _was_deleted(address: int) -> bool:
    """Whether Linux shows the file mapped at this address as deleted. A new file may have the name."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if line.endswith(b" (deleted)\n"):
                start, stop = (int(end, 16) for end in line.split()[0].split(b"-"))
                if start <= address < stop:
                    return True
    return False


def _mapped(mapping: _Mapping, kind: Any, layout: tuple[Any, ...], writeable: bool) -> np.ndarray:
    host, status = socket.gethostname(), os.stat(mapping.path) if os.path.exists(mapping.path) else None
    if not status or (
        status.st_ino != mapping.inode if host == mapping.host else status.st_size != mapping.file_size
    ):
        raise NotFoundError(
            f"{mapping.path}, which a np.memmap maps, is missing on {host} or is another file there. Put it "
            "in a shared folder, or pass np.array(memmap) to have its values copied"
        )
    whole = np.memmap(mapping.path, np.uint8, mapping.mode, mapping.offset, mapping.nbytes)  # type: ignore[call-overload]
    shape, dtype, start, strides = layout
    array = np.ndarray(shape, dtype, whole, start, strides).view(kind)
    if isinstance(array, np.memmap):
        array.__array_finalize__(whole)  # gives the array a `filename` and a working `flush`
    array.flags.writeable = writeable
    return array
