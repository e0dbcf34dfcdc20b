"""Which compression a file has, and undoing it."""

import importlib
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from raydata_stats.errors import DataLossError, Error, InvalidArgumentError
from raydata_stats.formats.file import File

WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_CODEC_MODULES = {"ZSTD": _ZSTD, "BZ2": "bz2", "XZ": "lzma"}
_EXTENSIONS = {"gz": "GZIP", "tgz": "GZIP", "zst": "ZSTD", "zstd": "ZSTD", "bz2": "BZ2", "xz": "XZ"}
_MAGIC = re.compile(
    rb"(?P<GZIP>\x1f\x8b\x08)|(?P<ZSTD>\x28\xb5\x2f\xfd)|(?P<BZ2>BZh[1-9]1AY&SY)|(?P<XZ>\xfd7zXZ\x00)"
)


def check_compression(compression_type: str | None) -> None:
    if compression_type not in (None, "", *WINDOW_BITS, *_CODEC_MODULES):
        names = ", ".join(map(repr, [*WINDOW_BITS, *_CODEC_MODULES]))
        raise InvalidArgumentError(f"compression_type must be {names}, '' or None, not {compression_type!r}")


def compression_of(file: File, compression_type: str | None) -> str:
    """The compression in force: `None` leaves it to the file's name."""
    if compression_type is not None:
        return compression_type
    extensions = file.extensions
    return _EXTENSIONS.get(extensions[-1], "") if extensions else ""


def compression_shown_by(start: bytes) -> str | None:
    """The compression of a file that begins with these bytes, if they tell."""
    return found.lastgroup if (found := _MAGIC.match(start)) else None


def through_codec(stream: IO[bytes], compression: str, mode: str) -> Any:
    """Wraps `stream` in a file that undoes or applies the compression. Closing it leaves `stream` open."""
    return importlib.import_module(_CODEC_MODULES[compression]).open(stream, mode)


def decompressed(stream: IO[bytes], file: File, compression: str, size: int) -> Iterator[bytes]:
    """Yields the content, at most `size` bytes at a time. All that precedes a cut is handed over."""
    if compression in WINDOW_BITS:
        return _inflated(iter(lambda: stream.read(size), b""), file, compression, size)
    return _decoded(through_codec(stream, compression, "rb"), file, compression, size)


def _decoded(codec: Any, file: File, compression: str, size: int) -> Iterator[bytes]:
    offset, content = 0, bytearray()
    with codec:
        try:
            while part := codec.read1(size - len(content)):
                content += part
                offset += len(part)
                if len(content) == size:
                    yield bytes(content)
                    content.clear()
        except Exception as error:
            failed_read = isinstance(error, OSError) and (type(error) is not OSError or error.errno)
            if failed_read or isinstance(error, Error | ValueError):
                raise
            yield bytes(content)
            raise _damaged(
                file, offset, compression, None if isinstance(error, EOFError) else error
            ) from None
        yield bytes(content)


def _inflated(buffers: Iterable[bytes], file: File, compression: str, size: int) -> Iterator[bytes]:
    """Unlike `gzip.open`, reads ZLIB too."""
    inflater, offset = None, 0
    for data in buffers:
        while True:
            if inflater is None or inflater.eof:
                if not (data := data.lstrip(b"\0")):  # Streams may follow each other, or be padded.
                    break
                inflater = zlib.decompressobj(WINDOW_BITS[compression])
            try:
                content = inflater.decompress(data, size)
            except zlib.error as error:
                raise _damaged(file, offset, compression, error) from None
            offset += len(content)
            yield content
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not data and not content:
                break
    if inflater is not None and not inflater.eof:
        raise _damaged(file, offset, compression, None)


def _damaged(file: File, offset: int, compression: str, error: Exception | None) -> DataLossError:
    if error is None:
        return DataLossError(f"{file}, offset {offset}: the file is cut short inside its {compression} data")
    cause = "is damaged" if offset else "is damaged, or compression_type is wrong"
    return DataLossError(f"{file}, offset {offset}: {compression} data {cause} ({error})")
