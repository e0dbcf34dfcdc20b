"""A file's content as a stream of decompressed buffers, which every streaming format starts from."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from raydata_stats.formats.compression import compression_of, decompressed
from raydata_stats.formats.file import File

READ_BYTES = 1 << 19
PLAIN_READ_BYTES = 7 << 20  # from a local file: most batches lie in one buffer, and the buffer fits a chunk

Append = Callable[[np.ndarray, int], np.ndarray]
"""`append(rest, missing)` returns a new, writable buffer: `rest`, followed by at least `missing` more bytes
if there are as many. Memory is taken for the bytes that are there, however large `missing` is."""


def read_bytes(file: File, compression_type: str | None, offset: int = 0) -> Generator[bytes, None, None]:
    """Yields the decompressed content from `offset` on, at most `READ_BYTES` at a time."""
    compression = compression_of(file, compression_type)
    with file.open() as stream:
        buffers: Iterator[bytes] = iter(partial(stream.read, READ_BYTES), b"")
        if compression:
            buffers = decompressed(stream, file, compression, READ_BYTES)
        elif offset and stream.seekable():
            stream.seek(offset)
            offset = 0
        yield from skip_bytes(buffers, offset)


def stream_appender(stream: Any) -> Append:
    """For a plain, local file, from where `stream` stands. Reads straight into large buffers.

    With buffers of `READ_BYTES`, an epoch of Examples parsed in batches takes 1.3 times the CPU time.
    """
    return partial(_append_from_stream, stream)


def buffer_appender(buffers: Iterator[bytes]) -> Append:
    return partial(_append_buffers, buffers)


def _append_from_stream(stream: Any, rest: np.ndarray, missing: int) -> np.ndarray:
    left = max(os.fstat(stream.fileno()).st_size - stream.tell(), READ_BYTES)  # a size may be out of date
    data = np.empty(len(rest) + min(max(missing, PLAIN_READ_BYTES), left), np.uint8)
    data[: len(rest)] = rest
    size = len(rest) + stream.readinto(data[len(rest) :])
    return data[:size] if 2 * size > len(data) else data[:size].copy()


def _append_buffers(buffers: Iterator[bytes], rest: np.ndarray, missing: int) -> np.ndarray:
    parts: list[Any] = [rest]
    while missing > 0 and (buffer := next(buffers, b"")):
        parts.append(buffer)
        missing -= len(buffer)
    return np.frombuffer(bytearray().join(parts), np.uint8)


def skip_bytes(buffers: Iterable[bytes], count: int) -> Iterator[bytes]:
    for buffer in buffers:
        if count < len(buffer):
            yield buffer[count:]
        count = max(0, count - len(buffer))
