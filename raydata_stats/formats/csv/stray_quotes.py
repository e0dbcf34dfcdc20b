"""Tells a quoted cell of several lines from rows that hold stray quotes.

In a file that is not quoted, a cell that starts with a quote swallows rows up to a cell that ends with one.
"""

import numpy as np

from raydata_stats.formats.csv.column_types import is_number
from raydata_stats.formats.csv.rows import Dialect
from raydata_stats.formats.lines import Rows


def shows_quoting(dialect: Dialect, texts: list[bytes], width: int) -> bool:
    """Whether one of these rows has `width` cells only thanks to its quotes."""
    quoted = filter(dialect.is_quoted, texts)
    return any(not _as_plain_rows(dialect, text, width) and dialect.width(text) == width for text in quoted)


def swallowed_rows(
    rows: Rows, texts: list[bytes], dialect: Dialect, width: int, numeric: list[int], is_quoted: bool
) -> dict[int, str]:
    """A fault for each row of several lines that are likely rows of their own.

    `numeric` are the indices of the columns of numbers. `is_quoted` is what `shows_quoting` said of the file.
    """
    faults = {}
    for index in np.flatnonzero(rows.last_lines - rows.lines_before > 1).tolist():
        if width < 2 or len(lines := _as_plain_rows(dialect, texts[index], width)) < 2:
            continue
        if numeric:
            likely = any(sum(is_number(cells[column].strip()) for cells in lines) > 1 for column in numeric)
        else:
            is_prose = dialect.delimiter in ",;" and f"{dialect.delimiter} ".encode() in texts[index]
            likely = not is_quoted and (dialect.padded or not is_prose)
        if likely:
            faults[index] = (
                f"a quoted cell runs on to line {rows.last_lines[index]}, though each of these lines looks "
                "like a whole row. If quotes are plain text, pass quotechar=None; if not, quotechar='\"'"
            )
    return faults


def _as_plain_rows(dialect: Dialect, text: bytes, width: int) -> list[list[str]]:
    """The cells of each line if quotes are plain text, provided that each line then has `width` cells."""
    lines = [
        line.decode(errors="replace").split(dialect.delimiter) for line in text.splitlines() if line.strip()
    ]
    return lines if all(len(cells) == width for cells in lines) else []
