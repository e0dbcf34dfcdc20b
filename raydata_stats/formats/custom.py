"""A format that is a user's function from a file to its records."""

import io
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from raydata_stats.engine.checksums.values import of_element
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.data.chunk import CHUNK_BYTES, CHUNK_SECONDS
from raydata_stats.engine.data.ownership import detached
from raydata_stats.engine.function import function_name
from raydata_stats.errors import DataLossError
from raydata_stats.formats.compression import check_compression
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.forward_reader import opened
from raydata_stats.locations import without_secrets

_MOST_RECORDS = 1024


class _CountedReader(io.BufferedReader):
    """Knows how far into the file the user's function has read, even once closed."""

    def __init__(self, raw: io.RawIOBase, name: str) -> None:
        super().__init__(raw)
        raw.name = name  # type: ignore[attr-defined]
        self._furthest = 0

    def furthest(self) -> int:
        if not self.closed:
            self._furthest = max(self._furthest, self.tell())
        return self._furthest


@dataclass(frozen=True)
class CustomFormat:
    """To resume, the function reads the file again.

    The cursor is the number of records and errors so far, alone or with the checksum of the last record.
    """

    kind: ClassVar[str] = "File"

    function: Callable[[Any], Iterable[Any]]
    compression_type: str | None = None
    spec: Any = None

    def __post_init__(self) -> None:
        check_compression(self.compression_type)

    @property
    def identity(self) -> str:
        return f"CustomFormat({function_name(self.function)}, compression_type={self.compression_type!r})"

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        done, checksum = cursor if isinstance(cursor, list | tuple) else (cursor or 0, None)
        with opened(file, self.compression_type) as raw:
            stream = _CountedReader(raw, without_secrets(file.path))
            items = iter(self.function(stream))
            last = list(islice(items, done - 1, done)) if done else [None]
            if not last or (checksum is not None and of_element(detached(last[0]), 0) != checksum):
                raise DataLossError(
                    f"{file} cannot be resumed after {done:,} records: read again, it gave fewer or other "
                    "records. Seed what the reading function draws, or move that to a shuffle or a random_map"
                )
            records, offsets, began = list[Any](), [stream.furthest() if done else 0], time.perf_counter()

            def gathered() -> Iterator[Piece]:
                nonlocal records, offsets, began
                if records:
                    yield Piece(Objects(records), np.diff(offsets), [done, of_element(records[-1], 0)])
                records, offsets, began = [], offsets[-1:], time.perf_counter()

            try:
                for item in items:
                    if isinstance(item, Exception):
                        yield from gathered()
                        done, offsets, size = done + 1, [stream.furthest()], stream.furthest() - offsets[0]
                        yield Piece.failed(_named(item, file), size, done)
                        continue
                    records.append(detached(item))
                    offsets.append(stream.furthest())
                    done += 1
                    full = len(records) >= min(done, _MOST_RECORDS) or offsets[-1] - offsets[0] >= CHUNK_BYTES
                    if full or time.perf_counter() - began > CHUNK_SECONDS:
                        yield from gathered()
            except Exception as error:
                yield from gathered()
                raise _named(error, file) from error.__cause__
            yield from gathered()


def _named(error: Exception, file: File) -> Exception:
    error.add_note(f"While reading {file}")
    return error
