"""Mapping files into memory on Linux. The `mmap` module would keep a descriptor open for each mapping."""

import ctypes
import functools
import mmap
import os
import sys
from contextlib import suppress
from typing import Any

import numpy as np

# The last of a page's 8 bytes in /proc/self/pagemap has the flags "present", "swapped" and "of a file".
_PRIVATE_FLAGS = bytes(bool(flags & 0xC0 and not flags & 0x20) for flags in range(256))
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Descriptor(int):
    """A file descriptor that is closed with its last reference, and so never while in use."""

    def __del__(self, close: Any = os.close) -> None:
        close(self)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def has_memfd() -> bool:
    return sys.platform == "linux" and hasattr(_libc(), "memfd_create")


def create_memfd(name: str) -> int:
    """Like `os.memfd_create`, which conda's builds of Python lack."""
    if not has_memfd():
        raise OSError("this system has no memfd")
    if (descriptor := _libc().memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(descriptor)


def keep_freed_memory() -> None:
    """For actors only: has glibc reuse the memory of a few chunks, not return it and fault it in again.

    Without this, an epoch of the `arrays` benchmark on actors takes 65% more CPU time.
    """
    with suppress(OSError, AttributeError, TypeError):  # another C library
        _libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # glibc's highest; a chunk may have 20 MiB
        _libc().mallopt(_M_TRIM_THRESHOLD, 48 << 20)


class MemoryMap:
    """The first `nbytes` of a file, mapped writable. `np.asarray` views the bytes, and keeps the mapping."""

    def __init__(self, descriptor: int, nbytes: int, flags: int) -> None:
        self.address = -1
        self.nbytes = nbytes
        self._unmap = _libc().munmap
        self.address = _libc().mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"data": (self.address, False), "shape": (nbytes,), "typestr": "|u1"}

    def __del__(self) -> None:
        if self.address != -1:
            self._unmap(self.address, self.nbytes)


def address_of(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def is_unwritten(start: int, end: int) -> bool:
    """Whether these addresses of a copy-on-write mapping still show the file. False if unknown."""
    pagemap = _pagemap()
    return pagemap is not None and not _has_private_page(pagemap, start, end)


def _has_private_page(pagemap: int, start: int, end: int) -> bool:
    first, last = start // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE
    entries = os.pread(pagemap, 8 * (last + 1 - first), 8 * first)
    return 1 in entries[7::8].translate(_PRIVATE_FLAGS)


@functools.cache
def _pagemap() -> Descriptor | None:
    """The open pagemap. None in a sandbox whose pagemap is missing, or misses written pages."""
    with suppress(OSError):
        pagemap, written = Descriptor(os.open("/proc/self/pagemap", os.O_RDONLY)), bytearray(b"x")
        address = address_of(memoryview(written))
        if _has_private_page(pagemap, address, address + 1):
            return pagemap
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pagemap.cache_clear)
