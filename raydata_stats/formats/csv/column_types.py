"""The type of a CSV column, and its cells as values of that type."""

import re
from typing import Any

import numpy as np

from raydata_stats.engine.blocks import Block, Objects
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.arrow_columns import column_block
from raydata_stats.formats.tables import arrow

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]
_BOOL, _SPECIAL, _EXPONENT = "true|false", "nan|inf|infinity", r"(e[+-]?\d+)?"

# An inferred type takes only cells that it holds without loss: no leading zeros, and among floats no
# integer too long to be exact. A declared type takes whatever can be read as it.
_INFERRED = {
    "bool": _BOOL,
    "int": r"[+-]?(0|[1-9]\d*)",
    "float": rf"[+-]?((0|[1-9]\d{{0,14}}|(0|[1-9]\d*)\.\d*|\.\d+){_EXPONENT}|{_SPECIAL})",
}
_DECLARED = {
    "bool": f"{_BOOL}|0|1",
    "int": r"[+-]?\d+",
    "float": rf"[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|{_SPECIAL})",
}
# Numbers as spreadsheets show them: grouped digits, a decimal comma, and other ways to write a minus.
_DIGITS = r"(\d{1,3}([,.'\x{a0}\x{202f} ]\d{3})+|\d+)([.,]\d+)?"
_FORMATTED = rf"[+\x{{2212}}-]?{_DIGITS}|{_DIGITS}-|\({_DIGITS}\)|{_DECLARED['float']}"
_NAMES = {"bool": "bool", "int": "int", "uint": "int", "float": "float", "double": "float"}
_NAMES |= {"str": "str", "string": "str"}
_MAX_DIGITS = 4000  # Python refuses to convert many more.


def type_name(column: str, declared: Any) -> str:
    """Reduces a Python, NumPy or pyarrow type, or its name, to bool, int, float or str."""
    name = re.sub(r"[\d_]+$", "", getattr(declared, "__name__", str(declared)))
    if name not in _NAMES:
        raise InvalidArgumentError(
            f"column_types[{column!r}] must be int, float, bool or str, not {declared!r}"
        )
    return _NAMES[name]


def infer_type(cells: Any) -> str | None:
    """The type that these cells are meant to have, or None if they are all empty.

    That is the narrowest that holds them all. But a few stray cells, or numbers in a spreadsheet's format,
    do not turn a column of numbers into text: they are errors, as they would be further down the file.
    """
    if first_filled(cells) is None:
        return None
    values = _trimmed(cells).drop_null()
    if not len(values):  # It says that values are missing, which text columns seldom do.
        return "float"
    misfits = {name: len(_misfits(values, pattern)) for name, pattern in _INFERRED.items()}
    best = min(misfits, key=misfits.__getitem__)
    if not misfits[best]:
        return best
    if len(_misfits(values, _DECLARED["float"])) < misfits["float"]:  # codes, such as 007
        return "str"
    if misfits[best] <= max(1, len(values) // 10) and 2 * misfits[best] < len(values):
        return best
    if len(_misfits(values, _FORMATTED)):
        return "str"
    return "int" if best == "int" else "float"


def first_filled(cells: Any) -> int | None:
    compute = arrow("pyarrow.compute")
    index = compute.index(compute.not_equal(compute.ascii_trim_whitespace(cells), ""), True).as_py()
    return None if index < 0 else index


def convert(cells: Any, name: str | None, declared: bool) -> tuple[Block, list[int]]:
    """The cells as values of the named type, and the indices of those that are not of that type."""
    compute = arrow("pyarrow.compute")
    if name in (None, "str"):
        empty = compute.equal(compute.ascii_trim_whitespace(cells), "")
        return column_block(compute.if_else(empty, None, cells)), []
    cells = _trimmed(cells)
    misfits = _misfits(cells, (_DECLARED if declared else _INFERRED)[str(name)])
    if len(misfits):
        cells = compute.if_else(np.isin(np.arange(len(cells)), misfits), None, cells)
    try:
        values = column_block(cells.cast({"bool": "bool", "int": "int64", "float": "float64"}[str(name)]))
    except arrow().ArrowInvalid:  # an integer with a plus sign, or beyond 64 bits
        values = Objects([cell and int(cell) for cell in cells.to_pylist()])
    return values, misfits.tolist()


def _trimmed(cells: Any) -> Any:
    """The cells without surrounding space, and null where they say that a value is missing."""
    compute = arrow("pyarrow.compute")
    cells = compute.ascii_trim_whitespace(cells)
    return compute.if_else(compute.is_in(cells, arrow().array(_MISSING)), None, cells)


def _misfits(cells: Any, pattern: str) -> np.ndarray:
    compute = arrow("pyarrow.compute")
    fits = compute.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)
    fits = compute.and_(fits, compute.less(compute.binary_length(cells), _MAX_DIGITS))
    return np.flatnonzero(~np.asarray(fits.fill_null(True)))
