"""Text files as rows that know their place, for the formats made of lines.

Text in any encoding is first turned into UTF-8, and offsets count those bytes.
"""

import codecs
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from raydata_stats.errors import DataLossError, InvalidArgumentError, whole_number
from raydata_stats.sources.blocks import GZIP_MAGIC, check_compression, read_blocks, skip_bytes
from raydata_stats.sources.format import Piece

MAX_ROW_BYTES = 64 << 20  # Lower than for a record, whose length is known before it is read.

_OTHER_MAGICS = {b"\x28\xb5\x2f\xfd": "Zstandard", b"\xfd7zXZ\0": "XZ", b"PK\x03\x04": "ZIP or Excel"}


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a file, with their line ends. Skipped lines count towards the row after them."""

    path: str
    texts: list[bytes]
    sizes: np.ndarray
    ends: np.ndarray
    last_lines: np.ndarray

    def line(self, index: int) -> int:
        """The number, from 1, of the line on which a row begins."""
        return int(self.last_lines[index]) - len(self.texts[index].splitlines()) + 1

    def place(self, index: int) -> str:
        return f"{self.path}, line {self.line(index)} (offset {self.ends[index] - len(self.texts[index])})"

    def pieces(self, records: list[Any], faults: Mapping[int, str]) -> Iterator[Piece]:
        """Yields `records`, one for each row, with an error in place of those that have a fault."""
        first = 0
        for index in [*sorted(faults), len(records)]:
            if first < index:
                yield Piece(records[first:index], self.sizes[first:index].tolist(), self._cursor(index - 1))
            if index < len(records):
                error = DataLossError(f"{self.place(index)}: {faults[index]}")
                yield Piece(error, [int(self.sizes[index])], self._cursor(index))
            first = index + 1

    def _cursor(self, index: int) -> list[int]:
        return [int(self.ends[index]), int(self.last_lines[index])]


@dataclass(frozen=True)
class LineFormat:
    """The options that all text formats share, and reading by them."""

    compression_type: str | None = None
    encoding: str | None = "utf-8"
    skip_rows: int = 0

    def __post_init__(self) -> None:
        check_compression(self.compression_type)
        object.__setattr__(self, "skip_rows", whole_number("skip_rows", self.skip_rows, 0))
        try:
            "".encode(self._encoding)
        except (LookupError, TypeError):
            raise InvalidArgumentError(f"encoding {self.encoding!r} is not a known text encoding") from None

    @property
    def _encoding(self) -> str:
        return "utf-8" if self.encoding is None else self.encoding

    def _rows(
        self,
        path: str,
        cursor: Any,
        keep: Callable[[bytes], Any] | None = None,
        join: Callable[[list[bytes], bool], list[bytes]] | None = None,
        header: bool = False,
    ) -> Iterator[Rows]:
        """Streams the rows after `cursor` for which `keep` holds, without the first if that is a `header`.

        A row is a line, unless `join` makes rows of lines. It is told whether the file ends with them, and
        if not may leave out an unfinished last row.
        """
        offset, line = cursor or (0, 0)
        reported, held, size, retry_size = offset, list[bytes](), 0, 0
        blocks, final, ended = self._utf8_blocks(path, offset), False, False
        while not final:
            block = next(blocks, b"")
            final = not block
            if size > MAX_ROW_BYTES:
                raise DataLossError(
                    f"{path}, line {line + 1} (offset {offset}): "
                    f"a row is longer than the limit of {MAX_ROW_BYTES:,} bytes"
                )
            held.append(block)
            size += len(block)
            ended = ended or b"\n" in block or b"\r" in block
            if not final and (size < retry_size or not ended):
                continue
            data, start = b"".join(held), offset
            lines = data.splitlines(keepends=True)
            if not final and not data.endswith(b"\n"):
                lines.pop()
            if offset == 0 and lines:
                self._check_start(path, lines[0])
                if lines[0].startswith(codecs.BOM_UTF8):
                    lines[0], offset = lines[0][3:], 3
            skipped = lines[: max(0, self.skip_rows - line)]
            offset, line = offset + sum(map(len, skipped)), line + len(skipped)
            lines = list(filter(None, lines[len(skipped) :]))

            texts = join(lines, final) if join else lines
            ends = offset + np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
            heights = np.ones_like(ends) if texts == lines else [len(text.splitlines()) for text in texts]
            last_lines = line + np.cumsum(heights)
            if texts:
                offset, line = int(ends[-1]), int(last_lines[-1])
            held = [data[offset - start :]]
            size, ended = len(held[0]), False
            retry_size = 0 if texts else min(2 * size, MAX_ROW_BYTES)  # keeps long rows linear

            if keep and not all(map(keep, texts)):
                kept = [bool(keep(text)) for text in texts]
                texts, ends, last_lines = list(compress(texts, kept)), ends[kept], last_lines[kept]
            if texts and header:
                texts, ends, last_lines, header = texts[1:], ends[1:], last_lines[1:], False
            if texts:
                yield Rows(path, texts, np.diff(ends, prepend=reported), ends, last_lines)
                reported = int(ends[-1])

    def _decoded(self, texts: list[bytes]) -> tuple[list[str], dict[int, str]]:
        """The texts as strings, with an empty one and a fault for each that is not valid."""
        strings, faults = [], {}
        for index, text in enumerate(texts):
            try:
                strings.append(text.decode())
            except UnicodeDecodeError:
                strings.append("")
                faults[index] = self._undecodable()
        return strings, faults

    def _undecodable(self) -> str:
        return f"the text is not valid {self._encoding}; pass encoding, such as 'cp1252' or 'utf-16'"

    def _utf8_blocks(self, path: str, offset: int) -> Iterator[bytes]:
        if codecs.lookup(self._encoding).name in ("utf-8", "utf-8-sig"):
            yield from read_blocks(path, self.compression_type, offset)
            return
        # An undecodable byte stays invalid in the UTF-8, so that only its own row is lost.
        texts = codecs.iterdecode(read_blocks(path, self.compression_type), self._encoding, "surrogateescape")
        try:
            yield from skip_bytes((text.encode(errors="surrogatepass") for text in texts), offset)
        except UnicodeError as error:
            raise DataLossError(f"{path}: {self._undecodable()} ({error})") from None

    def _check_start(self, path: str, first: bytes) -> None:
        if first.startswith(GZIP_MAGIC):
            raise DataLossError(f"{path} is compressed; pass compression_type='GZIP'")
        for magic, name in _OTHER_MAGICS.items():
            if first.startswith(magic):
                raise DataLossError(f"{path} is in {name} format; only plain, GZIP and ZLIB text is read")
