"""A file's content as a stream of decompressed blocks, which every streaming format starts from."""

import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.paths import is_local, open_file

READ_BYTES = 1 << 19
_BLOCKS_AT_ONCE = 4  # from a plain local file, so that most batches of records lie in one buffer
GZIP_MAGIC = b"\x1f\x8b\x08"
WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}


def check_compression(compression_type: str | None) -> None:
    if compression_type not in (None, "", *WINDOW_BITS):
        raise InvalidArgumentError(
            f"compression_type must be 'GZIP', 'ZLIB', '' or None, not {compression_type!r}"
        )


def compression_of(path: str, compression_type: str | None) -> str:
    """The compression in force: `None` leaves it to the file's name."""
    if compression_type is None:
        return "GZIP" if path.lower().endswith(".gz") else ""
    return compression_type


def read_bytes(path: str, compression_type: str | None, offset: int = 0) -> Generator[bytes, None, None]:
    """Yields the decompressed content from `offset` on, at most `READ_BYTES` at a time."""
    compression = compression_of(path, compression_type)
    with open_file(path) as file:
        blocks: Iterator[bytes] = iter(partial(file.read, READ_BYTES), b"")
        if compression:
            blocks = _inflate(blocks, path, compression)
        elif offset and file.seekable():
            file.seek(offset)
            offset = 0
        yield from skip_bytes(blocks, offset)


@contextmanager
def appending_reader(
    path: str, compression_type: str | None, offset: int
) -> Iterator[Callable[[np.ndarray, int], np.ndarray]]:
    """Gives `read(rest, missing)`, for the decompressed content from `offset` on.

    It returns a new, writable buffer: `rest`, followed by at least `missing` more bytes if there are as many.
    Memory is taken for the bytes that are there, however large `missing` is.
    """
    if is_local(path) and not compression_of(path, compression_type):
        with open_file(path) as file:
            file.seek(offset)
            yield partial(_append_from_file, file)
    else:
        with closing(read_bytes(path, compression_type, offset)) as blocks:
            yield partial(_append_blocks, blocks)


def _append_from_file(file: Any, rest: np.ndarray, missing: int) -> np.ndarray:
    """Reads straight into the buffer, which saves copying the content once."""
    left = max(os.fstat(file.fileno()).st_size - file.tell(), READ_BYTES)  # a size may be out of date
    data = np.empty(len(rest) + min(max(missing, _BLOCKS_AT_ONCE * READ_BYTES), left), np.uint8)
    data[: len(rest)] = rest
    size = len(rest) + file.readinto(data[len(rest) :])
    return data if size == len(data) else data[:size].copy()


def _append_blocks(blocks: Iterator[bytes], rest: np.ndarray, missing: int) -> np.ndarray:
    parts: list[Any] = [rest]
    while missing > 0 and (block := next(blocks, b"")):
        parts.append(block)
        missing -= len(block)
    return np.frombuffer(bytearray().join(parts), np.uint8)


def skip_bytes(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        if count < len(block):
            yield block[count:]
        count = max(0, count - len(block))


def _inflate(blocks: Iterable[bytes], path: str, compression: str) -> Iterator[bytes]:
    """Unlike `gzip.open`, reads ZLIB too and hands over all that precedes a cut."""
    inflater, offset = None, 0
    for block in blocks:
        while True:
            if inflater is None or inflater.eof:
                if not (block := block.lstrip(b"\0")):  # Streams may follow each other, or be padded.
                    break
                inflater = zlib.decompressobj(WINDOW_BITS[compression])
            try:
                content = inflater.decompress(block, READ_BYTES)
            except zlib.error as error:
                cause = "is damaged" if offset else "is damaged, or compression_type is wrong"
                raise DataLossError(
                    f"{path}, offset {offset}: {compression} data {cause} ({error})"
                ) from None
            offset += len(content)
            yield content
            block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not block and not content:
                break
    if inflater is not None and not inflater.eof:
        raise DataLossError(f"{path}, offset {offset}: the file is cut short inside its {compression} data")
