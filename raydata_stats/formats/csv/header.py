"""Finds a CSV file's delimiter, title and header, or says which argument is missing."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.csv.column_types import MISSING, is_number
from raydata_stats.formats.csv.rows import Dialect
from raydata_stats.formats.file import File
from raydata_stats.formats.tables import repeated

_DELIMITERS = ",;\t|"
_STATED_DELIMITER = re.compile(rb'("?)sep=([^"\r\n])\1[,;\t]*\s*', re.IGNORECASE)  # Excel's first line
_DIGITS = re.compile(r"\d+")
_EXTENSION = re.compile(r".+(\.[A-Za-z][A-Za-z0-9]{1,4})")
_MOST_TITLE_ROWS = 20
_EMPTY = f'{_DELIMITERS}" \r\n'.encode()


def stated_delimiter(row: bytes) -> str | None:
    """The delimiter in a line such as `sep=;`."""
    found = _STATED_DELIMITER.fullmatch(row)
    return found[2].decode() if found and found[2].isascii() else None


def possible_titles(rows: list[bytes], lines: list[int]) -> Iterator[tuple[list[bytes], int]]:
    """For each of the first rows that follows an empty row: the rows above that hold text, and its index.

    `rows` begin on these `lines`. A row of nothing but delimiters and quotes is empty, whichever they are.
    """
    above, following = list[bytes](), 0
    for index, (row, line) in enumerate(zip(rows[:_MOST_TITLE_ROWS], lines, strict=False)):
        if row.strip(_EMPTY):
            if line > following and (above or index):
                yield above, index
            above, following = [*above, row], line + len(row.splitlines())


def is_title_block(dialect: Dialect, above: list[bytes], rows: list[bytes]) -> bool:
    """Whether the rows `above` an empty row are a title, and the first of `rows` is the header."""
    usual, names = _usual_width(dialect, rows), dialect.cells(rows[0])
    if usual < 2 or len(names) != usual or _is_title(names):
        return False
    titles = list(map(dialect.cells, above))
    if any(len(cells) == usual and not _is_title(cells) for cells in titles):
        return False
    filled = [sum(map(bool, cells)) for cells in titles] or [0]
    # With more cells, the rows above could be a table of their own, or a header that lacks a name.
    is_one_text = filled[0] <= 1 or len(above) == 1
    return max(filled) <= 1 or (is_one_text and _names_numbers(names, _columns_below(dialect, names, rows)))


def with_padding(dialect: Dialect, rows: list[bytes], has_header: bool) -> Dialect:
    """The padded form of the dialect, if every delimiter below the header has a space after it."""
    if dialect.delimiter == " " or f"{dialect.delimiter} ".encode() not in b"".join(rows):
        return dialect
    padded = Dialect(dialect.delimiter, dialect.quotechar, padded=True)
    later_cells = [[cell for cell in padded.written_cells(row)[1:] if cell] for row in rows]
    is_spaced = [all(cell.startswith(b" ") for cell in cells) for cells in later_cells]
    if not any(later_cells[has_header:]) or not all(is_spaced[has_header:]):
        return dialect
    # Below a header without spaces, one column's texts may really begin with one, as a model's tokens do.
    return padded if is_spaced[0] or max(map(len, later_cells)) > 1 else dialect


def choose_dialect(file: File, comma: Dialect, rows: list[bytes], width: int | None) -> Dialect:
    """For a file whose delimiter was not given. `width` is the number of `column_names`, if there are any.

    The dialect stays `comma`, unless the file's name says tabs or only one other delimiter fits.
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


def header_names(
    file: File, dialect: Dialect, rows: list[bytes], lines: list[int], is_stated: bool
) -> list[str]:
    """The column names in the first of `rows`, which begin on these `lines`.

    `is_stated` tells that the user has said that there is a header.
    """
    place = f"{file}, line {lines[0]}"
    width, usual = dialect.width(rows[0]), _usual_width(dialect, rows)
    names = dialect.cells(rows[0])
    if (usual and width != usual) or _is_title(names):
        headers = (
            line
            for row, line in zip(rows[1:], lines[1:], strict=True)
            if dialect.width(row) == usual and not _is_title(dialect.cells(row))
        )
        if line := next(headers, None):
            raise InvalidArgumentError(
                f"{place} names {sum(map(bool, names))} of the {usual} columns below it. "
                f"If it is a title and the header is on line {line}, pass skip_rows={line - 1}"
            )
    if not names:
        raise InvalidArgumentError(f"{place}: a quote in the header is not closed where its cell ends")
    if not is_stated and (value := _value_among(names, _columns_below(dialect, names, rows))):
        raise InvalidArgumentError(
            f"{place} holds {value[:60]!r}, which looks like a value and not a column's name. "
            "If the file has no header, pass column_names; if this is its header, pass header=True"
        )
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if twice := repeated(names):
        raise InvalidArgumentError(
            f"{place} names column {twice[0]!r} twice; pass column_names, with skip_rows={lines[0]}"
        )
    return names


def _columns_below(dialect: Dialect, names: list[str], rows: list[bytes]) -> list[list[str]]:
    """For each name, the values in the rows after the first. A repeat of the header does not count."""
    below = [cells for cells in map(dialect.cells, rows[1:]) if len(cells) == len(names) and cells != names]
    return [[cells[index] for cells in below if cells[index] not in MISSING] for index in range(len(names))]


def _names_numbers(names: list[str], columns: list[list[str]]) -> bool:
    """Whether a word stands above a column of numbers, which shows that the word is a name."""
    return any(
        column and all(map(is_number, column))
        for name, column in zip(names, columns, strict=True)
        if any(map(str.isalpha, name)) and not (name in MISSING or is_number(name) or _DIGITS.search(name))
    )


def _value_among(names: list[str], columns: list[list[str]]) -> str | None:
    """A cell of the first row that suggests that the file has no header."""
    numbers = names[1:] if names[0] == "" else names  # pandas numbers its columns, after that of the index
    if numbers == list(map(str, range(len(numbers)))):
        could_be_row = len(names) <= 2 and names[0] and all(map(str.isdecimal, chain(*columns)))
        return names[0] if could_be_row else None
    if _names_numbers(names, columns):
        return None
    for name, column in zip(names, columns, strict=True):
        if (
            is_number(name)
            or column.count(name) > 1
            or (column and {_shape(name)} == set(map(_shape, column)))
        ):
            return name
    return None


def _shape(cell: str) -> str:
    """What the values of a column of file names, dates or numbered ids have in common."""
    return extension[1].lower() if (extension := _EXTENSION.fullmatch(cell)) else _DIGITS.sub("0", cell)


def _is_title(cells: list[str]) -> bool:
    """Spreadsheets pad a title with empty cells to the width of the table."""
    filled = sum(map(bool, cells))
    return len(cells) > 1 and not cells[-1] and (filled == 1 or 2 * filled < len(cells))


def _usual_width(dialect: Dialect, rows: list[bytes]) -> int:
    """The number of cells that most rows have, or 0 if they do not agree."""
    ((width, count),) = Counter(map(dialect.width, rows)).most_common(1)
    return (width or 0) if 2 * count > len(rows) else 0
