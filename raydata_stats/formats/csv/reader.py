"""CSV files, and their relatives with other delimiters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydata_stats.engine.data.blocks import Block, Columns, Objects, Records
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.csv import header, stray_quotes
from raydata_stats.formats.csv.column_types import (
    common_type,
    convert,
    decimal_comma_columns,
    first_filled,
    infer_type,
    type_name,
    with_decimal_point,
)
from raydata_stats.formats.csv.rows import Dialect
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.lines import LineFormat, Rows
from raydata_stats.formats.nulls import (
    checked_fill,
    fill_identity,
    filled,
    filled_partition,
    filler,
    named_columns,
)
from raydata_stats.formats.partitions import with_partition
from raydata_stats.formats.tables import arrow, checked_names, require_columns

# Types are inferred from this much of a file, and its layout is checked on fewer rows.
_SAMPLE_ROWS, _SAMPLE_BYTES, _LAYOUT_ROWS = 10_000, 4 << 20, 100
_SAMPLE_FILES = 8
_NUMBERS: dict[str | None, type] = {"bool": bool, "int": int, "float": float, None: NoneType}


class _Unstated(str):
    """The default of an argument, as opposed to the same text from the user."""


class _Start(NamedTuple):
    """What the first rows of a file tell."""

    skip_rows: int
    dialect: Dialect
    names: list[str]
    decimal_commas: list[str]
    """The columns whose numbers have a decimal comma."""
    is_quoted: bool
    """Whether some row shows that quotes are not plain text."""
    cells: dict[str, Any]
    """The first cells of each wanted column, with decimal points."""


@dataclass(frozen=True)
class CsvFormat(LineFormat):
    """Yields a dict for each row.

    The cursor is the place, the columns' names and their types, and then what was found in the first rows:
    the delimiter, `padded`, `decimal_commas` and `is_quoted`.
    """

    kind: ClassVar[str] = "Csv"

    delimiter: str | None = None
    columns: Sequence[str] | None = None
    column_names: Sequence[str] | None = None
    column_types: Mapping[str, Any] | None = None
    quotechar: str | None = _Unstated('"')
    fill_nulls: Any = None
    header: bool | None = None
    decimal: str | None = None
    _inferred: dict[str, str] = field(default_factory=dict, repr=False, compare=False, kw_only=True)
    """The types of the undeclared columns. A type that is set holds for all of the dataset's files."""

    def __post_init__(self) -> None:
        arrow()
        super().__post_init__()
        _check_character("delimiter", self.delimiter, '"', "a quote")
        _check_character("quotechar", self.quotechar, self.delimiter or ",", "the delimiter")
        if not (self.header is None or isinstance(self.header, bool)):
            raise TypeError(f"header must be True, False or None, not {self.header!r}; skip_rows drops lines")
        if self.decimal not in (None, ".", ","):
            raise InvalidArgumentError(f"decimal must be '.', ',' or None, not {self.decimal!r}")
        object.__setattr__(self, "fill_nulls", checked_fill(self.fill_nulls))
        for argument in "columns", "column_names":
            object.__setattr__(self, argument, checked_names(argument, getattr(self, argument)))
        if self.column_types is not None:
            if not isinstance(self.column_types, Mapping):
                raise TypeError(f"column_types must be a dict of types by name, not {self.column_types!r}")
            types = {name: type_name(name, declared) for name, declared in self.column_types.items()}
            object.__setattr__(self, "column_types", types)

    @property
    def identity(self) -> str:
        quotechar = "" if self.quotechar == '"' else f", quotechar={self.quotechar!r}"
        stated = {"header": self.header, "decimal": self.decimal}
        options = "".join(f", {name}={value!r}" for name, value in stated.items() if value is not None)
        return (
            f"CsvFormat({self._line_identity}, delimiter={self.delimiter or ','!r}, "
            f"columns={self.columns!r}, column_names={self.column_names!r}, "
            f"column_types={self.column_types!r}{quotechar}{fill_identity(self.fill_nulls)}{options})"
        )

    @property
    def spec(self) -> None:
        return None

    @property
    def _has_header(self) -> bool:
        return self.column_names is None if self.header is None else self.header

    def typed_by(self, paths: Sequence[str], storage_options: Mapping[str, Any] | None) -> "CsvFormat":
        """A copy whose types hold the first rows of some of these files, spread evenly."""
        columns: dict[str, list[Any]] = {}
        # A file's own columns may lack those that these arguments name, which its folders can give.
        every_column = replace(self, columns=None, column_types=None, fill_nulls=None)
        for path in sampled(paths):
            with suppress(InvalidArgumentError, OSError):  # The error comes again when the file is read.
                for name, cells in every_column._start(File(path, storage_options)).cells.items():
                    columns.setdefault(name, []).append(cells)
        types = {name: common_type(columns[name]) for name in self.columns or columns if name in columns}
        return replace(self, _inferred={name: kind for name, kind in types.items() if kind})

    def take_types(self, other: "CsvFormat") -> None:
        """From now on the two formats have the same types. A type that only this one knows is kept."""
        other._inferred.update(self._inferred | other._inferred)
        object.__setattr__(self, "_inferred", other._inferred)

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        if cursor:
            place, names, types, *found = cursor
            delimiter, padded, commas, is_quoted = found
            dialect, lines = Dialect(delimiter or self.delimiter or ",", self.quotechar, padded), self
        else:
            skip_rows, dialect, names, commas, is_quoted, cells = self._start(file)
            place, lines = None, replace(self, skip_rows=skip_rows)
            types = {name: self._type(name, cells[name]) for name in cells}
            found = [dialect.delimiter, dialect.padded, commas, is_quoted]
        partition = filled_partition(self.fill_nulls, file)
        for rows in lines._rows(file, place, dialect.blank, dialect.join, not place and self._has_header):
            types = dict(types)  # Earlier cursors keep their types.
            texts = rows.texts.rows()
            columns, faults = self._columns(texts, dialect, names, types, commas)
            if isinstance(self.quotechar, _Unstated):
                numeric = [at for at, name in enumerate(names) if types.get(name) not in (None, "str")]
                faults |= stray_quotes.swallowed_rows(rows, texts, dialect, len(names), numeric, is_quoted)
            columns = {name: self._filled(file, name, types[name], columns[name], faults) for name in columns}
            if partition:
                columns = with_partition(columns, partition, self.columns, len(texts))
            for piece in rows.pieces(Columns.named(columns), faults):
                yield piece._replace(cursor=[piece.cursor, names, types, *found])

    def _type(self, name: str, cells: Any) -> str | None:
        """The column's declared type, or its type in the dataset's other files, or that of these cells."""
        known = (self.column_types or {}).get(name) or self._inferred.get(name)
        return known or ((kind := infer_type(cells)) and self._inferred.setdefault(name, kind))

    def _start(self, file: File) -> _Start:
        given = Dialect(self.delimiter or ",", self.quotechar)
        sample, texts = self._sample(file, given)
        if not texts:
            return _Start(self.skip_rows, given, [], [], False, {})
        lines = [rows.line(index) for rows in sample for index in range(len(rows.texts))[:_LAYOUT_ROWS]]
        first_rows = texts[:_LAYOUT_ROWS]
        if stated := header.stated_delimiter(texts[0]):
            return replace(self, skip_rows=lines[0], delimiter=self.delimiter or stated)._start(file)
        if self._has_header:
            for above, end in header.possible_titles(first_rows, lines):
                below = first_rows[end:]
                if header.is_title_block(self._dialect(file, given, below), above, below):
                    return replace(self, skip_rows=lines[end] - 1)._start(file)
        dialect = self._dialect(file, given, first_rows)
        if dialect is given and (self.column_names is None or len(self.column_names) > 1):
            header.check_delimiter(file, dialect, first_rows)
        dialect = header.with_padding(
            dialect, dialect.split(b"".join(first_rows)) or first_rows, self._has_header
        )
        if dialect is not given:
            sample, texts = self._sample(file, dialect)
        names = self._names(file, dialect, sample, texts)
        named = [*(self.columns or ()), *(self.column_types or ()), *named_columns(self.fill_nulls)]
        require_columns(file, named, names)
        cells, _ = self._cells(texts[self._has_header :][:_SAMPLE_ROWS], dialect, names)
        commas = names if self.decimal == "," else []
        if self.decimal is None and dialect.delimiter == ";":  # Elsewhere `3,7` may be a list.
            commas = decimal_comma_columns(cells)
        cells |= {name: with_decimal_point(cells[name]) for name in commas}
        wanted = {name: cells[name] for name in self.columns or names if name in cells}
        if self._has_header and not self.columns:  # A delimiter at the end of every row makes no column.
            for number in range(len(names), 1, -1):
                name = f"column_{number}"
                if names[number - 1] != name or name in named or first_filled(cells[name]) is not None:
                    break
                del wanted[name]
        is_quoted = stray_quotes.shows_quoting(dialect, texts[:_SAMPLE_ROWS], len(names))
        return _Start(self.skip_rows, dialect, names, commas, is_quoted, wanted)

    def _dialect(self, file: File, given: Dialect, rows: list[bytes]) -> Dialect:
        width = len(self.column_names) if self.column_names else None
        return given if self.delimiter or width == 1 else header.choose_dialect(file, given, rows, width)

    def _names(self, file: File, dialect: Dialect, sample: list[Rows], texts: list[bytes]) -> list[str]:
        if self.column_names or not texts:
            return list(self.column_names or ())
        if not self._has_header:
            return [f"column_{index + 1}" for index in range(dialect.width(texts[0]) or 1)]
        if self._decoded(Records.of(texts[:1]))[1]:
            raise InvalidArgumentError(f"{sample[0].place(0)}: {self._undecodable()}")
        lines = [rows.line(index) for rows in sample for index in range(len(rows.texts))[:_LAYOUT_ROWS]]
        return header.header_names(
            file, dialect, texts[:_LAYOUT_ROWS], lines[:_LAYOUT_ROWS], bool(self.header)
        )

    def _sample(self, file: File, dialect: Dialect) -> tuple[list[Rows], list[bytes]]:
        sample: list[Rows] = []
        try:
            for rows in self._rows(file, None, dialect.blank, dialect.join):
                sample.append(rows)
                if sum(len(rows.texts) for rows in sample) > _SAMPLE_ROWS or rows.ends[-1] > _SAMPLE_BYTES:
                    break
        except DataLossError:
            if not sample:  # Otherwise the error comes again, after the rows before it.
                raise
        return sample, [text for rows in sample for text in rows.texts.rows()]

    def _cells(
        self, texts: list[bytes], dialect: Dialect, names: list[str]
    ) -> tuple[dict[str, Any], dict[int, str]]:
        """The columns as arrays of strings, in which a row with a fault is empty, and those faults."""
        if all(map(dialect.quotes_are_right, texts)):
            with suppress(arrow().ArrowInvalid):
                return dict(zip(names, dialect.columns(texts, len(names)), strict=True)), {}
        faults = dialect.faults(texts, len(names)) | self._decoded(Records.of(texts))[1]
        empty = dialect.empty_row(len(names))
        sound = [empty if index in faults else text for index, text in enumerate(texts)]
        return dict(zip(names, dialect.columns(sound, len(names)), strict=True)), faults

    def _columns(
        self,
        texts: list[bytes],
        dialect: Dialect,
        names: list[str],
        types: dict[str, str | None],
        commas: list[str],
    ) -> tuple[dict[str, Block], dict[int, str]]:
        """Converts rows. A column that has been empty so far gets the type of its first value, in `types`."""
        cells, faults = self._cells(texts, dialect, names)
        for name in () if self.columns else names[len(types) :]:
            for index, cell in enumerate(cells[name].to_pylist()):
                if cell.strip():
                    advice = f"pass column_types={{{name!r}: str}} to keep that column"
                    faults.setdefault(index, f"{cell[:60]!r} lies beyond the last named column; {advice}")
        columns = {}
        for name in types:
            column, declared = cells[name], name in (self.column_types or ())
            numbers = with_decimal_point(column) if name in commas and types[name] != "str" else column
            if types[name] is None and (first := first_filled(column)) is not None:
                types[name] = self._type(name, numbers[first : first + 1])
            columns[name], misfits = convert(
                column if types[name] == "str" else numbers, types[name], declared
            )
            for index in misfits:
                cell, alone = column[index].as_py(), numbers[index : index + 1]
                fault = f"column {name!r} holds {cell[:60]!r}, which cannot be read as {types[name]}"
                if not declared:
                    wider = (
                        "float" if types[name] == "int" and not convert(alone, "float", False)[1] else "str"
                    )
                    fault += (
                        f", the type that its first rows suggest; pass column_types={{{name!r}: {wider}}}"
                    )
                if (
                    "," in cell
                    and not convert(with_decimal_point(alone), "float", False)[1]
                    and name not in commas
                ):
                    fault += "; if that is a decimal comma, pass decimal=','"
                faults.setdefault(index, fault)
        return columns, faults

    def _filled(
        self, file: File, name: str, kind: str | None, column: Block, faults: dict[int, str]
    ) -> Block:
        if not column.boxed:
            return column
        values = column.rows()
        if values.count(None) == sum(values[index] is None for index in faults):
            return column
        value = filler(self.fill_nulls, file, name, _NUMBERS.get(kind))
        return column if value is None else Objects(filled(values, value))


def _check_character(argument: str, value: Any, other: str, called: str) -> None:
    if value is not None and (
        not (isinstance(value, str) and len(value.encode()) == 1) or value in f"{other}\r\n\0"
    ):
        raise InvalidArgumentError(
            f"{argument} must be one ASCII character, not {called} or a line end: {value!r}"
        )


def sampled(paths: Any) -> list[Any]:
    """The few files whose first rows give the types, spread evenly over a list or an array."""
    picks = np.linspace(0, len(paths) - 1, min(len(paths), _SAMPLE_FILES)).round().astype(int)
    return [paths[index] for index in picks.tolist()]
