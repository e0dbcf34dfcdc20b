"""CSV files, and their relatives with other delimiters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any, ClassVar

import numpy as np

from raydata_stats.engine.blocks import Block, Columns, Objects, Records
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.csv.column_types import convert, first_filled, infer_type, type_name
from raydata_stats.formats.csv.header import check_delimiter, choose_dialect, header_names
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
_NUMBERS: dict[str | None, type] = {"bool": bool, "int": int, "float": float, None: NoneType}


@dataclass(frozen=True)
class CsvFormat(LineFormat):
    """Yields a dict for each row.

    The cursor holds the place, the columns' names and types, and the delimiter if one had to be found.
    """

    kind: ClassVar[str] = "Csv"

    delimiter: str | None = None
    columns: Sequence[str] | None = None
    column_names: Sequence[str] | None = None
    column_types: Mapping[str, Any] | None = None
    quotechar: str | None = '"'
    fill_nulls: Any = None

    def __post_init__(self) -> None:
        arrow()
        super().__post_init__()
        _check_character("delimiter", self.delimiter, '"', "a quote")
        _check_character("quotechar", self.quotechar, self.delimiter or ",", "the delimiter")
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
        return (
            f"CsvFormat({self._line_identity}, delimiter={self.delimiter or ','!r}, "
            f"columns={self.columns!r}, column_names={self.column_names!r}, "
            f"column_types={self.column_types!r}{quotechar}{fill_identity(self.fill_nulls)})"
        )

    @property
    def spec(self) -> None:
        return None

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        place, names, types, *found = cursor or self._start(file)
        dialect = Dialect(found[0] if found else self.delimiter or ",", self.quotechar)
        header, warned = place is None and self.column_names is None, False
        partition = filled_partition(self.fill_nulls, file)
        for rows in self._rows(file, place, dialect.blank, dialect.join, header):
            types = dict(types)  # Earlier cursors keep theirs.
            texts = rows.texts.rows()
            warned = warned or _warn_of_joined_rows(rows, texts, dialect, len(names))
            columns, faults = self._columns(texts, dialect, names, types)
            columns = {name: self._filled(file, name, types[name], columns[name], faults) for name in columns}
            if partition:
                columns = with_partition(columns, partition, self.columns, len(texts))
            for piece in rows.pieces(Columns.named(columns), faults):
                yield piece._replace(cursor=[piece.cursor, names, types, *found])

    def _start(self, file: File) -> list[Any]:
        """The cursor at the start of a file, found from its first rows."""
        dialect = given = Dialect(self.delimiter or ",", self.quotechar)
        sample, texts = self._sample(file, dialect)
        if texts and (self.column_names is None or len(self.column_names) > 1):
            if self.delimiter is None:
                width = len(self.column_names) if self.column_names else None
                dialect = choose_dialect(file, given, texts[:_LAYOUT_ROWS], width)
            if dialect is given:
                check_delimiter(file, dialect, texts[:_LAYOUT_ROWS])
            else:
                sample, texts = self._sample(file, dialect)
        found = [] if dialect is given else [dialect.delimiter]
        if not texts:
            return [None, [], {}, *found]
        if self.column_names is None:
            lines = [rows.line(index) for rows in sample for index in range(len(rows.texts))[:_LAYOUT_ROWS]]
            if self._decoded(Records.of(texts[:1]))[1]:
                raise InvalidArgumentError(f"{sample[0].place(0)}: {self._undecodable()}")
            names = header_names(file, dialect, texts[:_LAYOUT_ROWS], lines[:_LAYOUT_ROWS])
            del texts[0]
        else:
            names = list(self.column_names)
        declared = self.column_types or {}
        require_columns(file, [*(self.columns or ()), *declared, *named_columns(self.fill_nulls)], names)
        cells, _ = self._cells(texts[:_SAMPLE_ROWS], dialect, names)
        wanted = [name for name in self.columns or names if name in cells]
        return [None, names, {name: declared.get(name) or infer_type(cells[name]) for name in wanted}, *found]

    def _sample(self, file: File, dialect: Dialect) -> tuple[list[Rows], list[bytes]]:
        sample: list[Rows] = []
        try:
            for rows in self._rows(file, None, dialect.blank, dialect.join):
                sample.append(rows)
                if sum(len(rows.texts) for rows in sample) > _SAMPLE_ROWS or rows.ends[-1] > _SAMPLE_BYTES:
                    break
        except DataLossError:
            if not sample:  # Otherwise it comes again, after the rows before it.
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
        self, texts: list[bytes], dialect: Dialect, names: list[str], types: dict[str, str | None]
    ) -> tuple[dict[str, Block], dict[int, str]]:
        """Converts rows. A column that has been empty so far gets the type of its first value, in `types`."""
        cells, faults = self._cells(texts, dialect, names)
        columns = {}
        for name in types:
            column, declared = cells[name], name in (self.column_types or ())
            if types[name] is None and (first := first_filled(column)) is not None:
                types[name] = infer_type(column[first : first + 1])
            columns[name], misfits = convert(column, types[name], declared)
            for index in misfits:
                cell = column[index].as_py()
                fault = f"column {name!r} holds {cell[:60]!r}, which cannot be read as {types[name]}"
                if not declared:
                    fraction = (
                        types[name] == "int" and not convert(column[index : index + 1], "float", False)[1]
                    )
                    wider = "float" if fraction else "str"
                    fault += (
                        f", the type that its first rows suggest; pass column_types={{{name!r}: {wider}}}"
                    )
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


def _warn_of_joined_rows(rows: Rows, texts: list[bytes], dialect: Dialect, width: int) -> bool:
    """In a file that is not quoted, a cell that starts with a quote swallows rows up to one that ends so."""
    for index in np.flatnonzero(rows.last_lines - rows.lines_before > 1).tolist():
        if dialect.is_several_rows(texts[index], width):
            rows.file.warnings.append(
                f"{rows.place(index)}: a quoted cell runs on to line {rows.last_lines[index]}, so these "
                "lines are read as one row, though each looks like a whole row. If quotes are plain text in "
                "this file, pass quotechar=None."
            )
            return True
    return False
