"""A file's content as a file object, for libraries that want one."""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from raydata_stats.formats.byte_stream import read_bytes
from raydata_stats.formats.compression import compression_of
from raydata_stats.formats.file import File


class ForwardReader(io.RawIOBase):
    """Reads buffers that come one after another. Can seek back by one byte, as `tarfile` needs."""

    def __init__(self, buffers: Iterator[bytes], offset: int = 0) -> None:
        self._buffers = buffers
        self._buffer, self._start = b"", offset
        self._position = offset

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._start:
            raise io.UnsupportedOperation("a compressed file can only be read forwards")
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size and self._is_filled():
            start = self._position - self._start
            parts.append(part := self._buffer[start : None if size < 0 else start + size])
            self._position, size = self._position + len(part), size - len(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _is_filled(self) -> bool:
        while self._position >= self._start + len(self._buffer):
            if (following := next(self._buffers, None)) is None:
                return False
            self._buffer, self._start = following, self._start + len(self._buffer)
        return True


class _Seekable(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.seek, self.tell = stream.seek, stream.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def opened(file: File, compression_type: str | None) -> Iterator[io.RawIOBase]:
    """The file's content, decompressed. Only a file that is not compressed can seek."""
    if compression_of(file, compression_type):
        with closing(read_bytes(file, compression_type)) as buffers:
            yield ForwardReader(buffers)
    else:
        with file.open() as stream:
            yield _Seekable(stream)
