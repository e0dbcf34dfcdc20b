"""TFRecord files. A record is framed by its length, the length's checksum, and after it its own checksum."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from google_crc32c import value as crc32c

from raydata_stats import limits
from raydata_stats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from raydata_stats.sources.blocks import (
    GZIP_MAGIC,
    WINDOW_BITS,
    check_compression,
    compression_of,
    read_blocks,
)
from raydata_stats.sources.format import Piece
from raydata_stats.sources.paths import absolute, open_file
from raydata_stats.tensors import TensorSpec

_HEADER = struct.Struct("<QI")
_FRAMING = _HEADER.size + 4
_UNREADABLE = 1 << 64  # stands for a length that fails its checksum


@dataclass(frozen=True)
class TFRecordFormat:
    """Yields each record as bytes. The cursor is an offset in the decompressed file."""

    kind: ClassVar[str] = "TFRecord"

    compression_type: str | None = None

    def __post_init__(self) -> None:
        check_compression(self.compression_type)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((), bytes)

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        offset = cursor or 0
        held: list[bytes] = []
        missing = _HEADER.size
        for block in read_blocks(path, self.compression_type, offset):
            held.append(block)
            missing -= len(block)
            if missing > 0:
                continue
            data = b"".join(held)
            records, checksums = _split(data)
            sizes = np.fromiter(map(len, records), np.int64, len(records)) + _FRAMING
            yield from _verified(records, checksums, sizes, path, offset)
            used = int(sizes.sum())
            offset += used
            held = [rest := data[used:]]
            missing = _next_size(rest, path, offset) - len(rest)
        if any(held):
            raise DataLossError(f"{path}, offset {offset}: the file ends inside a record")


class TFRecordWriter:
    """Writes records to a path or URL. Without `compression_type`, a name ending in `.gz` means GZIP."""

    def __init__(self, path: Any, compression_type: str | None = None) -> None:
        check_compression(compression_type)
        self._path = absolute(path)
        compression = compression_of(self._path, compression_type)
        self._deflater = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
        self._file = open_file(self._path, "wb")
        self._closed = False

    def write(self, record: bytes) -> None:
        self._check_open()
        framed = frame(record)
        self._file.write(self._deflater.compress(framed) if self._deflater else framed)

    def flush(self) -> None:
        """Makes the records so far readable in a local file. An object store shows them on `close`."""
        self._check_open()
        if self._deflater:
            self._file.write(self._deflater.flush(zlib.Z_SYNC_FLUSH))
        self._file.flush()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._file:
                if self._deflater:
                    self._file.write(self._deflater.flush())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_closed"):
            self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError(f"the writer of {self._path} is closed")


def frame(record: bytes) -> bytes:
    """The bytes that stand for `record` in a TFRecord file."""
    if not isinstance(record, bytes | bytearray | memoryview):
        raise TypeError(f"a record must be bytes, such as encode_example gives, not {type(record).__name__}")
    record = bytes(record)
    if len(record) > limits.MAX_RECORD_BYTES:
        raise InvalidArgumentError(_too_long(len(record)))
    length = len(record).to_bytes(8, "little")
    return b"".join((length, _checksum(length), record, _checksum(record)))


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return _masked(crc32c(data)).to_bytes(4, "little")


def _too_long(length: int) -> str:
    return f"a record of {length:,} bytes is past the limit of {limits.MAX_RECORD_BYTES:,}"


@lru_cache(maxsize=1 << 14)
def _length(header: bytes) -> int:
    """The length in a header. Small records repeat their lengths, so most are checked by one look-up."""
    return _HEADER.unpack(header)[0] if _checksum(header[:8]) == header[8:] else _UNREADABLE


def _split(data: bytes) -> tuple[list[bytes], np.ndarray]:
    """The whole records with sound headers at the start of `data`, and their stored checksums."""
    read, limit = io.BytesIO(data).read, limits.MAX_RECORD_BYTES
    records, checksums = [], []
    while (length := _length(read(12))) <= limit:
        records.append(read(length))
        checksums.append(read(4))
    if checksums and len(checksums[-1]) < 4:
        del records[-1], checksums[-1]
    return records, np.frombuffer(b"".join(checksums), "<u4")


def _verified(
    records: list[bytes], checksums: np.ndarray, sizes: np.ndarray, path: str, offset: int
) -> Iterator[Piece]:
    """Yields the `records` from `offset` on, with an error in place of each that fails its checksum."""
    count, ends = len(records), sizes.cumsum()
    damaged = np.flatnonzero(checksums != _masked(np.fromiter(map(crc32c, records), np.uint32, count)))
    first = 0
    for index in [*damaged.tolist(), count]:
        if first < index:
            yield Piece(records[first:index], sizes[first:index].tolist(), offset + int(ends[index - 1]))
        if index < count:
            size, end = int(sizes[index]), offset + int(ends[index])
            yield Piece(
                DataLossError(f"{path}, offset {end - size}: a record fails its checksum"), [size], end
            )
        first = index + 1


def _next_size(rest: bytes, path: str, offset: int) -> int:
    """How many bytes must be at hand to get further with the record that `rest` begins."""
    if len(rest) < _HEADER.size:
        return _HEADER.size
    length = _length(rest[: _HEADER.size])
    if length <= limits.MAX_RECORD_BYTES:
        return length + _FRAMING
    if length != _UNREADABLE:
        cause = _too_long(length)
    elif offset:
        cause = "a record's length fails its checksum, so the rest of the file cannot be read"
    elif rest.startswith(GZIP_MAGIC):
        cause = "the file is compressed; pass compression_type='GZIP'"
    elif rest.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        cause = "the file looks compressed; pass compression_type='ZLIB'"
    else:
        cause = "the first record's length fails its checksum; this is not a TFRecord file, or it is damaged"
    raise DataLossError(f"{path}, offset {offset}: {cause}")
