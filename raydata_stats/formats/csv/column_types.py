"""The type of a CSV column, and its cells as values of that type."""

import re
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks import Block, Objects
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.arrow_columns import column_block
from raydata_stats.formats.tables import arrow

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]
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
_GROUP_MARK = "[. \xa0\u202f]"
_COMMA_FRACTION = rf"[+-]?(\d+|\d{{1,3}}({_GROUP_MARK}\d{{3}})+),\d+{_EXPONENT}"
_POINT_FRACTION = rf"[+-]?\d*\.\d+{_EXPONENT}"
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # 1,200 is a fraction in some countries, and 1200 in others.
_NUMBER = re.compile(rf"{_DECLARED['float']}|{_COMMA_FRACTION}|{_BOOL}", re.IGNORECASE)
_NAMES = {"bool": "bool", "int": "int", "uint": "int", "float": "float", "double": "float"}
_NAMES |= {"str": "str", "string": "str"}
_MAX_DIGITS = 4000  # Python refuses to convert many more.


def is_number(cell: str) -> bool:
    """Whether the cell is a number or a boolean, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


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
    if not len(values):  # The cells say that values are missing, which text columns seldom do.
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


def common_type(columns: list[Any]) -> str | None:
    """The type that holds one column's cells from each of several files."""
    filled = [cells for cells in columns if _trimmed(cells).null_count < len(cells)]
    names = set(map(infer_type, filled or columns)) - {None}
    return "float" if names == {"int", "float"} else "str" if len(names) > 1 else next(iter(names), None)


def decimal_comma_columns(columns: dict[str, Any]) -> list[str]:
    """The columns whose numbers have a decimal comma.

    If one column of numbers can mean nothing else, those are all but the columns that show a decimal point.
    """

    def shows(cells: Any, fraction: str) -> bool:
        cells = _trimmed(cells).drop_null()
        unambiguous = cells.take(_misfits(cells, _GROUPED))
        return len(_misfits(unambiguous, fraction)) < len(unambiguous)

    with_comma = {name for name, cells in columns.items() if shows(cells, _COMMA_FRACTION)}
    if not any(infer_type(with_decimal_point(columns[name])) == "float" for name in with_comma):
        return []
    return [
        name for name, cells in columns.items() if name in with_comma or not shows(cells, _POINT_FRACTION)
    ]


def with_decimal_point(cells: Any) -> Any:
    """`1.200,5` becomes `1200.5`. A lone point, as in `1.200`, becomes a comma, which no number has."""
    compute = arrow("pyarrow.compute")
    is_fraction = compute.match_substring_regex(cells, rf"^\s*{_COMMA_FRACTION}\s*$", ignore_case=True)
    fractions = compute.replace_substring(compute.replace_substring_regex(cells, _GROUP_MARK, ""), ",", ".")
    return compute.if_else(is_fraction, fractions, compute.replace_substring(cells, ".", ","))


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
    return compute.if_else(compute.is_in(cells, arrow().array(MISSING)), None, cells)


def _misfits(cells: Any, pattern: str) -> np.ndarray:
    compute = arrow("pyarrow.compute")
    fits = compute.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)
    fits = compute.and_(fits, compute.less(compute.binary_length(cells), _MAX_DIGITS))
    return np.flatnonzero(~np.asarray(fits.fill_null(True)))
