"""Finds a CSV file's delimiter and header, or says which argument is missing."""

import re
from collections import Counter

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.csv.rows import Dialect
from raydata_stats.formats.file import File
from raydata_stats.formats.tables import repeated

_DELIMITERS = ",;\t|"
_DECIMAL = re.compile(r"[+-]?\d*\.\d+")
_INTEGER = re.compile(r"[+-]?\d+")


def choose_dialect(file: File, comma: Dialect, rows: list[bytes], width: int | None) -> Dialect:
    """For a file whose delimiter was not given. `width` is the number of `column_names`, if there are any.

    It stays `comma`, unless the file's name says tabs or another delimiter is the only one that fits.
    """
    lines, tab = b"".join(rows), Dialect("\t", comma.quotechar)
    fitting = []
    for dialect in comma, *_others(comma):
        own = dialect.split(lines)
        if own and 1 < _usual_width(dialect, own) == (width or dialect.width(own[0])):
            fitting.append(dialect)
    delimiters = [dialect.delimiter for dialect in fitting]
    if "tsv" in file.extensions and ("\t" in delimiters or not (fitting or _better(tab, rows))):
        return tab
    return fitting[0] if len(fitting) == 1 else comma


def check_delimiter(file: File, dialect: Dialect, rows: list[bytes]) -> None:
    if other := _better(dialect, rows):
        raise InvalidArgumentError(
            f"{file}: cells are separated by {other.delimiter!r}, not {dialect.delimiter!r}; "
            f"pass delimiter={other.delimiter!r} (or column_names, if it is one column)"
        )


def _better(dialect: Dialect, rows: list[bytes]) -> Dialect | None:
    """Another delimiter that divides the rows better, from the first row on or below a title."""
    first, usual = dialect.width(rows[0]) or 0, _usual_width(dialect, rows)
    for other in _others(dialect):
        other_first, other_usual = other.width(rows[0]) or 0, _usual_width(other, rows)
        in_header = other_first > max(first, 1) and (first <= 1 or other_first == other_usual)
        if in_header or (first <= 1 and other_usual > max(usual, 1)):
            return other
    return None


def _others(dialect: Dialect) -> list[Dialect]:
    taken = dialect.delimiter, dialect.quotechar
    return [Dialect(delimiter, dialect.quotechar) for delimiter in _DELIMITERS if delimiter not in taken]


def header_names(file: File, dialect: Dialect, rows: list[bytes], lines: list[int]) -> list[str]:
    """The column names in the first of `rows`, which begin on these `lines`."""
    place = f"{file}, line {lines[0]}"
    width, usual = dialect.width(rows[0]), _usual_width(dialect, rows)
    names = _cells(dialect, rows[0])
    if (usual and width != usual) or _is_title(names):
        headers = (
            line
            for row, line in zip(rows[1:], lines[1:], strict=True)
            if dialect.width(row) == usual and not _is_title(_cells(dialect, row))
        )
        if line := next(headers, None):
            raise InvalidArgumentError(
                f"{place} names {sum(map(bool, names))} of the {usual} columns below it. "
                f"If it is a title and the header is on line {line}, pass skip_rows={line - 1}"
            )
    if not names:
        raise InvalidArgumentError(f"{place}: a quote in the header is not closed where its cell ends")
    numbered = names == [str(index) for index in range(len(names))]
    if not numbered and (all(map(_INTEGER.fullmatch, names)) or any(map(_DECIMAL.fullmatch, names))):
        raise InvalidArgumentError(
            f"{place} holds numbers, not column names; pass column_names, and skip_rows too if it is a header"
        )
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if twice := repeated(names):
        raise InvalidArgumentError(
            f"{place} names column {twice[0]!r} twice; pass column_names, with skip_rows={lines[0]}"
        )
    return names


def _cells(dialect: Dialect, row: bytes) -> list[str]:
    width = dialect.width(row)
    valid = row.decode(errors="replace").encode()
    return [column[0].as_py().strip() for column in dialect.columns([valid], width)] if width else []


def _is_title(cells: list[str]) -> bool:
    """Spreadsheets pad a title with empty cells to the width of the table."""
    filled = sum(map(bool, cells))
    return len(cells) > 1 and not cells[-1] and (filled == 1 or 2 * filled < len(cells))


def _usual_width(dialect: Dialect, rows: list[bytes]) -> int:
    """The number of cells that most rows have, or 0 if they do not agree."""
    ((width, count),) = Counter(map(dialect.width, rows)).most_common(1)
    return (width or 0) if 2 * count > len(rows) else 0
