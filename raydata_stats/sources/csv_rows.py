"""Where CSV rows end, and whether they are well formed. pyarrow tells neither, and lets bad quotes pass."""

import re
from typing import Any

from raydata_stats.sources.tables import arrow

_QUOTED = rb'"(?:[^"]++|"")*+'
_LINE_END = rb"(?:\r\n?|\n|\Z)"


class Dialect:
    """Rows of cells with one delimiter, quoted as RFC 4180 says."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        self._blank = delimiter.encode() + b" \t\r\n"
        self._comma = comma = re.escape(delimiter.encode())
        self._cell = cell = rb'(?:%b"|(?!")[^%b\r\n]*+)' % (_QUOTED, comma)
        self._cells = re.compile(cell + comma)
        leading = rb"(?:%b%b)*+" % (cell, comma)
        self._row = re.compile(leading + cell + _LINE_END)
        unfinished, line = leading + _QUOTED + rb"\Z", rb"[^\r\n]*+" + _LINE_END
        self._last_rows = re.compile(rb"%b|%b" % (self._row.pattern, line))
        self._rows = re.compile(rb"(?s)(?=%b).*|(%b)" % (unfinished, self._last_rows.pattern))

    def join(self, lines: list[bytes], final: bool) -> list[bytes]:
        """Joins lines that end inside quotes. A line whose quotes go wrong stays a row of its own."""
        data = b"".join(lines)
        if b'"' not in data:
            return lines
        return list(filter(None, (self._last_rows if final else self._rows).findall(data)))

    def has_content(self, row: bytes) -> bytes:
        return row.lstrip(self._blank)

    def width(self, row: bytes) -> int | None:
        """The number of cells in a row, or None if its quotes are wrong."""
        if not self._row.fullmatch(row):
            return None
        if b'"' not in row:
            return row.count(self.delimiter.encode()) + 1
        width, position = 1, 0
        while cell := self._cells.match(row, position):
            width, position = width + 1, cell.end()
        return width

    def faults(self, rows: list[bytes], width: int) -> dict[int, str]:
        """What is wrong with each row that is not `width` cells."""
        sound = re.compile(rb"(?:%b%b){%d}%b%b" % (self._cell, self._comma, width - 1, self._cell, _LINE_END))
        widths = {index: self.width(row) for index, row in enumerate(rows) if not sound.fullmatch(row)}
        return {
            index: f"expected {width} cells, found {found}"
            if found
            else "a quote is not closed where its cell ends"
            for index, found in widths.items()
        }

    def columns(self, rows: list[bytes], width: int) -> list[Any]:
        """Sound rows as pyarrow arrays of strings, one for each column."""
        pa, csv = arrow(), arrow("pyarrow.csv")
        data, names = b"".join([b"\n", *rows, b"\n"]), list(map(str, range(width)))
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ).columns
