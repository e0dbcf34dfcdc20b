"""Where CSV rows end, and whether their quotes are right. pyarrow tells neither."""

import re
from typing import Any

from raydata_stats.formats.tables import arrow

_LINE_END = rb"(?:\r\n?|\n|\Z)"


class Dialect:
    """Rows of cells with one delimiter, quoted as RFC 4180 says. Without a `quotechar`, nothing is quoted.

    If it is `padded`, spaces around a cell are no part of the cell, as in `1, Oslo, 0.5`.
    """

    def __init__(self, delimiter: str, quotechar: str | None, padded: bool = False) -> None:
        self.delimiter, self.quotechar, self.padded = delimiter, quotechar, padded
        self.blank = delimiter.encode() + b" \t\r\n"
        comma = re.escape(delimiter.encode())
        if quotechar:
            quote = re.escape(quotechar.encode())
            opened = rb"%b(?:[^%b]++|%b%b)*+" % (quote, quote, quote, quote)
        else:
            quote = opened = rb"(?!)"  # which matches nowhere
        space = rb" *+" if padded else b""
        cell = rb"%b(?:%b%b%b|(?!%b)[^%b\r\n]*+)" % (space, opened, quote, space, quote, comma)
        self._quote = ord(quotechar) if quotechar else None
        self._cells = re.compile(cell + comma)
        self._ended_cells = re.compile(rb"(%b)(%b|%b)" % (cell, comma, _LINE_END))
        leading = rb"(?:%b%b)*+" % (cell, comma)
        self._row = re.compile(leading + cell + _LINE_END)
        unfinished, line = leading + space + opened + rb"\Z", rb"[^\r\n]*+" + _LINE_END
        self._last_rows = re.compile(rb"%b|%b" % (self._row.pattern, line))
        self._rows = re.compile(rb"(?s)(?=%b).*|(%b)" % (unfinished, self._last_rows.pattern))

    def join(self, lines: bytes, final: bool) -> list[int] | None:
        """The lengths of the rows in lines that hold a quote. A line with wrong quotes is one row."""
        if not self.is_quoted(lines):
            return None
        return list(filter(None, map(len, (self._last_rows if final else self._rows).findall(lines))))

    def split(self, lines: bytes) -> list[bytes]:
        """The rows in these lines that are not blank."""
        return [row for row in self._last_rows.findall(lines) if row.strip(self.blank)]

    def written_cells(self, row: bytes) -> list[bytes]:
        """The cells of a row whose quotes are right, with their quotes and spaces."""
        return [cell for cell, _ in self._ended_cells.findall(row)][: self.width(row) or 0]

    def cells(self, row: bytes) -> list[str]:
        """The cells of a row without spaces around them. There are none if its quotes are wrong."""
        texts, quote = (
            [cell.decode(errors="replace").strip() for cell in self.written_cells(row)],
            self.quotechar,
        )
        if not quote:
            return texts
        return [
            text[1:-1].replace(2 * quote, quote).strip() if text[:1] == text[-1:] == quote else text
            for text in texts
        ]

    def empty_row(self, width: int) -> bytes:
        return (self.delimiter * (width - 1) or ("\t" if self.delimiter == " " else " ")).encode() + b"\n"

    def is_quoted(self, text: bytes) -> bool:
        return self._quote is not None and self._quote in text

    def quotes_are_right(self, row: bytes) -> bool:
        return self._quote is None or self._quote not in row or bool(self._row.fullmatch(row))

    def width(self, row: bytes) -> int | None:
        """The number of cells in a row, or None if its quotes are wrong."""
        if not self._row.fullmatch(row):
            return None
        if not self.is_quoted(row):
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
        if unpadded := self.padded and self.is_quoted(data):  # pyarrow sees no quote after a space.
            data = self._ended_cells.sub(lambda cell: cell[1].strip(b" ") + cell[2], data)
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=self.delimiter, quote_char=self.quotechar or False, newlines_in_values=True
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        columns = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
        if self.padded and not unpadded:
            return [arrow("pyarrow.compute").ascii_trim(column, " ") for column in columns]
        return columns
