"""Text files as rows that know their place, for the formats made of lines.

Text in any encoding is first turned into UTF-8, and offsets count those bytes.
"""

import codecs
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.data.blocks import Block, Records
from raydata_stats.errors import DataLossError, InvalidArgumentError, whole_number
from raydata_stats.formats.byte_stream import read_bytes, skip_bytes
from raydata_stats.formats.compression import check_compression, compression_shown_by
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.stats.run_length import Numbers, counting

MAX_ROW_BYTES = 64 << 20  # Lower than for a record, whose length is known before it is read.

CR, LF = b"\r\n"
_ZIP_MAGIC = b"PK\x03\x04"


class Rows(NamedTuple):
    """Consecutive rows of a file, with their line ends. Skipped lines count towards the row after them."""

    file: File
    texts: Records
    sizes: np.ndarray
    ends: np.ndarray
    """The offset in the file that follows each row."""
    lines_before: np.ndarray
    last_lines: np.ndarray

    def line(self, index: int) -> int:
        """The number, from 1, of the line on which a row begins."""
        return int(self.lines_before[index]) + 1

    def place(self, index: int) -> str:
        return f"{self.file}, line {self.line(index)} (offset {self.ends[index] - len(self._text(index))})"

    def pieces(self, records: Block, faults: Mapping[int, str]) -> Iterator[Piece]:
        """Yields `records`, one for each row, with an error in place of those that have a fault."""
        first, count = 0, len(self.ends)
        for index in [*sorted(faults), count]:
            if first < index:
                cursor, lines = self._cursor(index - 1), self._lines(first, index)
                yield Piece(records.slice(first, index), self.sizes[first:index], cursor, lines)
            if index < count:
                error = DataLossError(f"{self.place(index)}: {faults[index]}")
                yield Piece.failed(error, self.sizes[index], self._cursor(index))
            first = index + 1

    def _lines(self, start: int, stop: int) -> Numbers:
        if self.line(stop - 1) - self.line(start) == stop - 1 - start:
            return counting(self.line(start), stop - start)
        return self.lines_before[start:stop] + 1

    def _text(self, index: int) -> bytes:
        return self.texts.data[self.texts.starts[index] : self.texts.stops[index]].tobytes()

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
    def _line_identity(self) -> str:
        return (
            f"compression_type={self.compression_type!r}, encoding={self.encoding!r}, "
            f"skip_rows={self.skip_rows!r}"
        )

    @property
    def _encoding(self) -> str:
        return "utf-8" if self.encoding is None else self.encoding

    def _rows(
        self,
        file: File,
        cursor: Any,
        blank: bytes = b"",
        join: Callable[[bytes, bool], list[int] | None] | None = None,
        header: bool = False,
        newline: bytes | None = None,
    ) -> Iterator[Rows]:
        """Streams the rows after `cursor`, except those of nothing but `blank` characters, and a `header`.

        A row is a line, unless `join` gives the lengths of the rows in some lines. `join` is told whether the
        file ends there, and if not may leave out an unfinished last row. Without `newline`, any of LF,
        CRLF and CR ends a line.
        """
        offset, line = cursor or (0, 0)
        reported, held, size, retry_size = offset, list[bytes](), 0, 0
        buffers, final, ended = self._utf8_buffers(file, offset), False, False
        while not final:
            buffer = next(buffers, b"")
            final = not buffer
            if size > MAX_ROW_BYTES:
                raise DataLossError(
                    f"{file}, line {line + 1} (offset {offset}): "
                    f"a row is longer than the limit of {MAX_ROW_BYTES:,} bytes"
                )
            held.append(buffer)
            size += len(buffer)
            ended = ended or b"\n" in buffer or b"\r" in buffer
            if not size or (not final and (size < retry_size or not ended)):
                continue
            data = b"".join(held)
            bounds = _line_bounds(data, final, newline)
            if offset == 0 and len(bounds) > 1:
                self._check_start(file, data)
                if data.startswith(codecs.BOM_UTF8):
                    bounds = bounds[1:] if data == codecs.BOM_UTF8 else np.append(3, bounds[1:])
            skipped = min(max(0, self.skip_rows - line), len(bounds) - 1)
            bounds = bounds[skipped:]
            lines = np.arange(line + skipped, line + skipped + len(bounds))  # how many lie before each bound
            if join and (lengths := join(data[bounds[0] : bounds[-1]], final)) is not None:
                joined = np.cumsum([bounds[0], *lengths])
                bounds, lines = joined, lines[bounds.searchsorted(joined)]

            texts, ends = Records(data, bounds[:-1], bounds[1:]), offset + bounds[1:]
            before, last_lines = lines[:-1], lines[1:]
            used = int(bounds[-1])
            offset, line, held, size, ended = offset + used, int(lines[-1]), [data[used:]], size - used, False
            retry_size = 0 if len(ends) else min(2 * size, MAX_ROW_BYTES)  # keeps long rows linear

            if blank or header:
                kept = _filled(texts, blank)
                if header and len(kept):
                    kept, header = kept[1:], False
                texts, ends, before, last_lines = texts.take(kept), ends[kept], before[kept], last_lines[kept]
            if len(ends):
                sizes = ends - np.concatenate([[reported], ends[:-1]])
                yield Rows(file, texts, sizes, ends, before, last_lines)
                reported = int(ends[-1])

    def _decoded(self, texts: Records) -> tuple[Records, dict[int, str]]:
        """The texts, which lie in order, as strings. An invalid text is empty and has a fault."""
        stops, faults = texts.stops, {}
        if not _is_utf8(texts.data[texts.starts[0] : stops[-1]]):
            invalid = ~np.fromiter(map(_is_utf8, texts.rows()), bool, len(texts))
            stops = np.where(invalid, texts.starts, stops)
            faults = dict.fromkeys(np.flatnonzero(invalid).tolist(), self._undecodable())
        return Records(texts.data, texts.starts, stops, text=True), faults

    def _undecodable(self) -> str:
        return f"the text is not valid {self._encoding}; pass encoding, such as 'cp1252' or 'utf-16'"

    def _utf8_buffers(self, file: File, offset: int) -> Iterator[bytes]:
        if codecs.lookup(self._encoding).name in ("utf-8", "utf-8-sig"):
            yield from read_bytes(file, self.compression_type, offset)
            return
        # An undecodable byte stays invalid in the UTF-8, so that only its own row is lost.
        texts = codecs.iterdecode(read_bytes(file, self.compression_type), self._encoding, "surrogateescape")
        try:
            yield from skip_bytes((text.encode(errors="surrogatepass") for text in texts), offset)
        except UnicodeError as error:
            raise DataLossError(f"{file}: {self._undecodable()} ({error})") from None

    def _check_start(self, file: File, first: bytes) -> None:
        if compression := compression_shown_by(first):
            raise DataLossError(f"{file} is compressed; pass compression_type={compression!r}")
        if first.startswith(_ZIP_MAGIC):
            raise DataLossError(f"{file} is in ZIP or Excel format, not text")


def _line_bounds(data: bytes, final: bool, newline: bytes | None) -> np.ndarray:
    """0, and the position after each whole line. Unless `final`, a last CR may be half of a CRLF."""
    codes, is_bound = np.frombuffer(data, np.uint8), np.empty(len(data) + 1, bool)
    np.equal(codes, newline[-1] if newline else LF, out=is_bound[1:])
    if newline == b"\r\n":
        is_bound[1] = False
        is_bound[2:] &= codes[:-1] == CR
    elif not newline and CR in data:
        is_bound[1:-1] |= (codes[:-1] == CR) & ~is_bound[2:]
    is_bound[0] = True
    if final:
        is_bound[-1] = True
    return is_bound.nonzero()[0]


def _filled(texts: Records, blank: bytes) -> np.ndarray:
    """The indices of the texts that hold something besides these characters."""
    filled = ~np.isin(texts.data[texts.starts], list(blank))
    unsure = np.flatnonzero(~filled)
    filled[unsure] = [bool(text.lstrip(blank)) for text in texts.take(unsure).rows()]
    return np.flatnonzero(filled)


def _is_utf8(data: Any) -> bool:
    try:
        str(data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True
