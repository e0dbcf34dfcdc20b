"""Reading a local file that another process may overwrite meanwhile."""

import io
import os
from typing import Any

from raydata_stats.errors import FailedPreconditionError
from raydata_stats.locations import shown

_HEAD_BYTES = 4096
_CHECK_BYTES = 1 << 16


class LocalReader(io.BufferedReader):
    """Raises once the file has shrunk or has another beginning. A file that only grows is read on."""

    def __init__(self, path: str, mode: str) -> None:
        super().__init__(io.FileIO(path, mode))
        self._status = os.fstat(self.fileno())
        self._head = self.peek()[:_HEAD_BYTES] if self._status.st_size and self.seekable() else b""
        self._unchecked = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._count(len(data := super().read(size)))
        return data

    def readinto(self, buffer: Any, /) -> int:
        self._count(size := super().readinto(buffer))
        return size

    def _count(self, size: int) -> None:
        self._unchecked += size
        if not self._head or (size and self._unchecked < _CHECK_BYTES):
            return
        before, now = self._status, os.fstat(self.fileno())
        if (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size):
            position = self.raw.tell()
            self.raw.seek(0, os.SEEK_SET)
            head = self.raw.read(len(self._head))
            self.raw.seek(position, os.SEEK_SET)
            if now.st_size < before.st_size or head != self._head:
                raise FailedPreconditionError(f"{shown(self.name)} changed while it was being read")
        self._status, self._unchecked = now, 0
