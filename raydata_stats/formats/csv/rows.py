"""Where CSV rows end, and whether their quotes are right. pyarrow tells neither."""

import re
from typing import Any

from raydata_stats.formats.tables import arrow

_LINE_END = rb"(?:\r\n?|\n|\Z)"


class Dialect:
    """Rows of cells with one delimiter, quoted as RFC 4180 says. Without a `quotechar`, nothing is quoted."""

    def __init__(self, delimiter: str, quotechar: str | None) -> None:
        self.delimiter, self.quotechar = delimiter, quotechar
        self.blank = delimiter.encode() + b" \t\r\n"
        comma = re.escape(delimiter.encode())
        if quotechar:
            quote = re.escape(quotechar.encode())
            opened = rb"%b(?:[^%b]++|%b%b)*+" % (quote, quote, quote, quote)
        else:
            quote = opened = rb"(?!)"  # which matches nowhere
        cell = rb"(?:%b%b|(?!%b)[^%b\r\n]*+)" % (opened, quote, quote, comma)
        self._quote = ord(quotechar) if quotechar else None
        self._cells = re.compile(cell + comma)
        leading = rb"(?:%b%b)*+" % (cell, comma)
        self._row = re.compile(leading + cell + _LINE_END)
        unfinished, line = leading + opened + rb"\Z", rb"[^\r\n]*+" + _LINE_END
        self._last_rows = re.compile(rb"%b|%b" % (self._row.pattern, line))
        self._rows = re.compile(rb"(?s)(?=%b).*|(%b)" % (unfinished, self._last_rows.pattern))

    def join(self, lines: bytes, final: bool) -> list[int] | None:
        """The lengths of the rows in lines that hold a quote. A line with wrong quotes is one row."""
        if not self._is_quoted(lines):
            return None
        return list(filter(None, map(len, (self._last_rows if final else self._rows).findall(lines))))

    def split(self, lines: bytes) -> list[bytes]:
        """The rows in these lines that are not blank."""
        return [row for row in self._last_rows.findall(lines) if row.strip(self.blank)]

    def is_several_rows(self, row: bytes, width: int) -> bool:
        """Whether each of its lines would be a whole row if its quotes were plain text."""
        lines = [line for line in row.splitlines() if line.strip()]
        delimiter = self.delimiter.encode()
        return width > 1 < len(lines) and all(line.count(delimiter) == width - 1 for line in lines)

    def empty_row(self, width: int) -> bytes:
        return (self.delimiter * (width - 1) or ("\t" if self.delimiter == " " else " ")).encode() + b"\n"

    def _is_quoted(self, text: bytes) -> bool:
        return self._quote is not None and self._quote in text

    def quotes_are_right(self, row: bytes) -> bool:
        return self._quote is None or self._quote not in row or bool(self._row.fullmatch(row))

    def width(self, row: bytes) -> int | None:
        """The number of cells in a row, or None if its quotes are wrong."""
        if not self._row.fullmatch(row):
            return None
        if not self._is_quoted(row):
            return row.count(self.delimiter.encode()) + 1
        width, position = 1, 0
        while cell := self._cells.match(row, position):
            width, position = width + 1, cell.end()
        return width

    def faults(self, rows: list[bytes], width: int) -> dict[int, str]:
        """What is wrong with each row that is not `width` cells."""
        return {
            index: f"expected {width} cells, found {found}"
            if found
            else "a quote is not closed where its cell ends; if quotes are plain text, pass quotechar=None"
            for index, found in enumerate(map(self.width, rows))
            if found != width
        }

    def columns(self, rows: list[bytes], width: int) -> list[Any]:
        """Rows whose quotes are right, as an array of strings for each column.

        Raises `ArrowInvalid` if a row is not UTF-8, or has another width.
        """
        pa, csv = arrow(), arrow("pyarrow.csv")
        data, names = b"".join([b"\n", *rows, b"\n"]), list(map(str, range(width)))
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=self.delimiter, quote_char=self.quotechar or False, newlines_in_values=True
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
        ]
