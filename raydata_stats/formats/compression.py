"""Which compression a file has, and undoing it."""

import importlib
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.file import File
from raydata_stats.locations import split_url

WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_CODEC_MODULES = {"ZSTD": _ZSTD, "BZ2": "bz2", "XZ": "lzma"}
_EXTENSIONS = {"gz": "GZIP", "tgz": "GZIP", "zst": "ZSTD", "zstd": "ZSTD", "bz2": "BZ2", "xz": "XZ"}
_MAGIC = re.compile(
    rb"(?P<GZIP>\x1f\x8b\x08)|(?P<ZSTD>\x28\xb5\x2f\xfd|P\*M\x18\x04\0\0\0)"  # pzstd begins with a size
    rb"|(?P<BZ2>BZh[1-9]1AY&SY)|(?P<XZ>\xfd7zXZ\x00)"
)


def check_compression(compression_type: str | None) -> None:
    if compression_type not in (None, "", *WINDOW_BITS, *_CODEC_MODULES):
        names = ", ".join(map(repr, [*WINDOW_BITS, *_CODEC_MODULES]))
        raise InvalidArgumentError(f"compression_type must be {names}, '' or None, not {compression_type!r}")


def compression_of(file: File, compression_type: str | None) -> str:
    """The compression in force: `None` leaves it to the file's name."""
    if compression_type is not None:
        return compression_type
    _, dot, extension = split_url(file.path)[1].rpartition(".")
    return _EXTENSIONS.get(extension.lower(), "") if dot else ""


def compression_shown_by(start: bytes) -> str | None:
    """The compression of a file that begins with these bytes, if they tell."""
    return found.lastgroup if (found := _MAGIC.match(start)) else None


def compressor(compression: str) -> Any:
    """An object with `compress` and `flush`."""
    if compression in WINDOW_BITS:
        return zlib.compressobj(wbits=WINDOW_BITS[compression])
    name = {"ZSTD": "ZstdCompressor", "BZ2": "BZ2Compressor", "XZ": "LZMACompressor"}[compression]
    return getattr(importlib.import_module(_CODEC_MODULES[compression]), name)()


def _decompressor(compression: str) -> Any:
    if compression in WINDOW_BITS:
        return zlib.decompressobj(WINDOW_BITS[compression])
    module = importlib.import_module(_CODEC_MODULES[compression])
    if compression == "ZSTD":  # By default it refuses the large windows of `zstd --long`.
        window = module.DecompressionParameter.window_log_max
        return module.ZstdDecompressor(options={window: window.bounds()[1]})
    return module.BZ2Decompressor() if compression == "BZ2" else module.LZMADecompressor()


def decompressed(stream: IO[bytes], file: File, compression: str, size: int) -> Iterator[bytes]:
    """Yields the content, at most `size` bytes at a time. All that precedes a cut is handed over.

    A file may hold several compressed streams, with zeros between them. `lzma.open` and `bz2.open` would
    take those zeros, or a damaged stream, for the end of the file.
    """
    decoder, offset, is_empty = _decompressor(compression), 0, True
    while data := stream.read(size):
        is_empty = False
        while True:
            if decoder.eof:
                if not (data := data.lstrip(b"\0")):
                    break
                decoder = _decompressor(compression)
            try:
                content = decoder.decompress(data, size)
            except MemoryError:
                raise
            except Exception as error:  # Each codec has a class of its own.
                raise _damaged(file, offset, compression, error) from None
            offset += len(content)
            yield content
            # Only zlib hands back the input that it has not used yet. The other codecs keep it.
            data = decoder.unused_data if decoder.eof else getattr(decoder, "unconsumed_tail", b"")
            if not data and not content:
                break
    if not decoder.eof and not (is_empty and compression in WINDOW_BITS):  # TensorFlow reads an empty one too
        raise _damaged(file, offset, compression, None)


def _damaged(file: File, offset: int, compression: str, error: Exception | None) -> DataLossError:
    if error is None:
        return DataLossError(f"{file}, offset {offset}: the file is cut short inside its {compression} data")
    cause = "is damaged" if offset else "is damaged, or compression_type is wrong"
    return DataLossError(f"{file}, offset {offset}: {compression} data {cause} ({error})")
