"""CSV files, and their relatives with other delimiters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from raydata_stats.engine.blocks import Block, Columns, Records
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.csv.column_types import convert, first_filled, infer_type, type_name
from raydata_stats.formats.csv.header import check_delimiter, header_names
from raydata_stats.formats.csv.rows import Dialect
from raydata_stats.formats.format import Piece
from raydata_stats.formats.lines import LineFormat, Rows
from raydata_stats.formats.tables import arrow, checked_names, require_columns

# Types are inferred from this much of a file, and its layout is checked on fewer rows.
_SAMPLE_ROWS, _SAMPLE_BYTES, _LAYOUT_ROWS = 10_000, 4 << 20, 100


@dataclass(frozen=True)
class CsvFormat(LineFormat):
    """Yields a dict for each row. The cursor holds the place, and the columns' names and types."""

    kind: ClassVar[str] = "Csv"

    delimiter: str = ","
    columns: Sequence[str] | None = None
    column_names: Sequence[str] | None = None
    column_types: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        arrow()
        super().__post_init__()
        if (
            not (isinstance(self.delimiter, str) and len(self.delimiter.encode()) == 1)
            or self.delimiter in '"\r\n\0'
        ):
            raise InvalidArgumentError(
                f"delimiter must be one ASCII character, not a quote or a line end: {self.delimiter!r}"
            )
        for argument in "columns", "column_names":
            object.__setattr__(self, argument, checked_names(argument, getattr(self, argument)))
        if self.column_types is not None:
            if not isinstance(self.column_types, Mapping):
                raise TypeError(f"column_types must be a dict of types by name, not {self.column_types!r}")
            types = {name: type_name(name, declared) for name, declared in self.column_types.items()}
            object.__setattr__(self, "column_types", types)

    @property
    def identity(self) -> str:
        return (
            f"CsvFormat({self._line_identity}, delimiter={self.delimiter!r}, columns={self.columns!r}, "
            f"column_names={self.column_names!r}, column_types={self.column_types!r})"
        )

    @property
    def spec(self) -> None:
        return None

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        dialect = Dialect(self.delimiter)
        place, names, types = cursor or self._start(path, dialect)
        header = place is None and self.column_names is None
        for rows in self._rows(path, place, dialect.blank, dialect.join, header):
            types = dict(types)  # Earlier cursors keep theirs.
            for piece in rows.pieces(*self._records(rows.texts.rows(), dialect, names, types)):
                yield piece._replace(cursor=[piece.cursor, names, types])

    def _start(self, path: str, dialect: Dialect) -> tuple[None, list[str], dict[str, str | None]]:
        """The cursor at the start of a file, found from its first rows."""
        sample = self._sample(path, dialect)
        texts = [text for rows in sample for text in rows.texts.rows()]
        if not texts:
            return None, [], {}
        if self.column_names is None or len(self.column_names) > 1:
            check_delimiter(path, dialect, texts[:_LAYOUT_ROWS])
        if self.column_names is None:
            lines = [rows.line(index) for rows in sample for index in range(len(rows.texts))[:_LAYOUT_ROWS]]
            if self._decoded(Records.of(texts[:1]))[1]:
                raise InvalidArgumentError(f"{sample[0].place(0)}: {self._undecodable()}")
            names = header_names(path, dialect, texts[:_LAYOUT_ROWS], lines[:_LAYOUT_ROWS])
            del texts[0]
        else:
            names = list(self.column_names)
        declared = self.column_types or {}
        require_columns(path, [*(self.columns or ()), *declared], names)
        cells, _ = self._cells(texts[:_SAMPLE_ROWS], dialect, names)
        return (
            None,
            names,
            {name: declared.get(name) or infer_type(cells[name]) for name in self.columns or names},
        )

    def _sample(self, path: str, dialect: Dialect) -> list[Rows]:
        sample: list[Rows] = []
        try:
            for rows in self._rows(path, None, dialect.blank, dialect.join):
                sample.append(rows)
                if sum(len(rows.texts) for rows in sample) > _SAMPLE_ROWS or rows.ends[-1] > _SAMPLE_BYTES:
                    break
        except DataLossError:
            if not sample:  # Otherwise it comes again, after the rows before it.
                raise
        return sample

    def _cells(
        self, texts: list[bytes], dialect: Dialect, names: list[str]
    ) -> tuple[dict[str, Any], dict[int, str]]:
        """The columns as arrays of strings, in which a row with a fault is empty, and those faults."""
        if all(map(dialect.quotes_are_right, texts)):
            with suppress(arrow().ArrowInvalid):
                return dict(zip(names, dialect.columns(texts, len(names)), strict=True)), {}
        faults = dialect.faults(texts, len(names)) | self._decoded(Records.of(texts))[1]
        empty = self.delimiter.join(['""'] * len(names)).encode() + b"\n"
        sound = [empty if index in faults else text for index, text in enumerate(texts)]
        return dict(zip(names, dialect.columns(sound, len(names)), strict=True)), faults

    def _records(
        self, texts: list[bytes], dialect: Dialect, names: list[str], types: dict[str, str | None]
    ) -> tuple[Block, dict[int, str]]:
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
        return Columns.named(columns), faults
