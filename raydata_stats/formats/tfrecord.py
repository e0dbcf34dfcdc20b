"""TFRecord files. A record is framed by its length, the length's checksum, and after it its own checksum."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from raydata_stats import limits
from raydata_stats.engine.data.blocks import Records
from raydata_stats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from raydata_stats.formats.byte_stream import (
    Append,
    buffer_appender,
    read_bytes,
    stream_appender,
)
from raydata_stats.formats.compression import (
    WINDOW_BITS,
    check_compression,
    compression_of,
    compression_shown_by,
    compressor,
)
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.output_file import OutputFile
from raydata_stats.locations import absolute
from raydata_stats.tensors import TensorSpec

_LENGTH = struct.Struct("<Q")
_HEADER = _LENGTH.size + 4
_FRAMING = _HEADER + 4
_MASK_DELTA = 0xA282EAD8
_ZERO_CRC = 0x9BE09BAB  # the four bytes whose CRC is 0


@dataclass(frozen=True)
class TFRecordFormat:
    """Yields each record as bytes. The cursor is an offset in the decompressed file."""

    kind: ClassVar[str] = "TFRecord"

    compression_type: str | None = None

    def __post_init__(self) -> None:
        check_compression(self.compression_type)

    @property
    def identity(self) -> str:
        return f"TFRecordFormat(compression_type={self.compression_type!r})"

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((), bytes)

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        offset = cursor or 0
        if file.is_local and not compression_of(file, self.compression_type):
            with file.open() as stream:
                stream.seek(offset)
                yield from _records(stream_appender(stream), file, offset)
        else:
            with closing(read_bytes(file, self.compression_type, offset)) as buffers:
                yield from _records(buffer_appender(buffers), file, offset)


class TFRecordWriter:
    """Writes records to a path or URL. Without `compression_type`, the name says which, as with `.gz`.

    If its `with` block raises, the records so far are kept under the name with `.partial` added.
    """

    def __init__(
        self,
        path: Any,
        compression_type: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_compression(compression_type)
        self._target = File(absolute(path), storage_options)
        self._compression = compression_of(self._target, compression_type)
        self._compressor = compressor(self._compression) if self._compression else None
        self._output = OutputFile(self._target)
        self._closed = False

    def write(self, record: bytes) -> None:
        self._check_open()
        framed = frame(record)
        self._output.stream.write(self._compressor.compress(framed) if self._compressor else framed)

    def flush(self) -> None:
        """Makes the records so far readable in a local plain, GZIP or ZLIB file. Others wait for `close`."""
        self._check_open()
        if self._compressor and self._compression in WINDOW_BITS:
            self._output.stream.write(self._compressor.flush(zlib.Z_SYNC_FLUSH))
        self._output.flush()

    def close(self) -> None:
        self._finish(is_whole=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(is_whole=error is None)

    def __del__(self) -> None:
        if hasattr(self, "_closed"):
            self.close()

    def _finish(self, is_whole: bool) -> None:
        if not self._closed:
            self._closed = True
            self._output.close(self._compressor.flush() if self._compressor else b"", is_whole)

    def _check_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError(f"the writer of {self._target} is closed")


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
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return _masked(crc32c(data)).to_bytes(4, "little")


def _too_long(length: int) -> str:
    return f"a record of {length:,} bytes is past the limit of {limits.MAX_RECORD_BYTES:,}"


def _records(append: Append, file: File, offset: int) -> Iterator[Piece]:
    rest, needed = np.empty(0, np.uint8), _HEADER
    while len(data := append(rest, needed - len(rest))) >= needed:
        bounds, damaged = _checked(data, _bounds(data))
        yield from _pieces(data, bounds, damaged, file, offset)
        used = int(bounds[-1])
        offset, rest = offset + used, data[used:]
        needed = _next_size(rest[:_HEADER].tobytes(), file, offset)
    if len(data):
        raise DataLossError(f"{file}, offset {offset}: the file ends inside a record")


def _bounds(data: np.ndarray) -> np.ndarray:
    """Where each whole frame at the start of `data` begins and the last ends, by lengths not yet checked."""
    view, length_at = data.data, _LENGTH.unpack_from
    position, last, bounds = 0, len(data) - _FRAMING, [0]
    while position <= last:
        position += length_at(view, position)[0] + _FRAMING
        bounds.append(position)
    return np.fromiter(bounds, np.int64, len(bounds) - (position > len(data)))


def _checked(data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The bounds as far as the headers are sound, and which of those records fail their checksums."""
    if len(bounds) == 1 or _all_sound(data, bounds):
        return bounds, []
    view, damaged = data.data, list[int]()
    for index, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if not _is_sound(view[start : start + _HEADER]) or stop - start - _FRAMING > limits.MAX_RECORD_BYTES:
            return bounds[: index + 1], damaged
        if not _is_sound(view[start + _HEADER : stop]):
            damaged.append(index)
    return bounds, damaged


def _is_sound(data: Any) -> bool:
    """Whether the last four bytes are the checksum of the others."""
    return _checksum(data[:-4]) == data[-4:]


def _all_sound(data: np.ndarray, bounds: np.ndarray) -> bool:
    """Verifies all the checksums in one call, instead of two calls for each record.

    Without this, an epoch of 700-byte Examples, parsed in batches, takes 1.7 times the CPU time.

    Any bytes followed by `their CRC ^ _ZERO_CRC` have a CRC of 0, which is also what a CRC starts from. So
    with each stored checksum rewritten in that form for a moment, the CRC of all the frames together is 0.
    """
    words = np.ndarray(len(data) - 3, "<u4", data, strides=1)
    places = np.concatenate([bounds[:-1] + _LENGTH.size, bounds[1:] - 4])
    stored = words[places]
    rotated = stored - np.uint32(_MASK_DELTA)
    words[places] = (rotated << 15 | rotated >> 17) ^ np.uint32(_ZERO_CRC)
    sound = crc32c(data[: bounds[-1]].data) == 0
    words[places] = stored
    return sound and (bounds[1:] - bounds[:-1]).max() - _FRAMING <= limits.MAX_RECORD_BYTES


def _pieces(
    data: np.ndarray, bounds: np.ndarray, damaged: list[int], file: File, offset: int
) -> Iterator[Piece]:
    """Yields the records of `data`, which begins at `offset`, with an error in place of each damaged one."""
    records, sizes = Records(data, bounds[:-1] + _HEADER, bounds[1:] - 4), bounds[1:] - bounds[:-1]
    first = 0
    for index in [*damaged, len(records)]:
        start = offset + int(bounds[index])
        if first < index:
            yield Piece(records.slice(first, index), sizes[first:index], start)
        if index < len(records):
            error = DataLossError(f"{file}, offset {start}: a record fails its checksum")
            yield Piece.failed(error, sizes[index], offset + int(bounds[index + 1]))
        first = index + 1


def _next_size(header: bytes, file: File, offset: int) -> int:
    """How many bytes must be at hand to get further with the record that begins like this."""
    if len(header) < _HEADER:
        return _HEADER
    if _is_sound(header):
        (length,) = _LENGTH.unpack_from(header)
        if length <= limits.MAX_RECORD_BYTES:
            return length + _FRAMING
        cause = _too_long(length)
    elif offset:
        cause = "a record's length fails its checksum, so the rest of the file cannot be read"
    elif compression := compression_shown_by(header):
        cause = f"the file is compressed; pass compression_type={compression!r}"
    elif header.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        cause = "the file looks compressed; pass compression_type='ZLIB'"
    else:
        cause = "the first record's length fails its checksum; this is not a TFRecord file, or it is damaged"
    raise DataLossError(f"{file}, offset {offset}: {cause}")
