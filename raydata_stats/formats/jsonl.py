"""JSON Lines files: one object on each line."""

import copy
import json
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any, ClassVar

from raydata_stats.engine.data.blocks import Objects
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.lines import LineFormat, Rows
from raydata_stats.formats.nulls import (
    checked_fill,
    fill_identity,
    filled_partition,
    filler,
    named_columns,
)
from raydata_stats.formats.tables import checked_names

_BLANK = string.whitespace.encode()
_SAMPLE_ROWS = 1000  # from which `fill_nulls` learns which keys are of numbers


@dataclass(frozen=True)
class JsonLinesFormat(LineFormat):
    """Yields each object as it is written, or with exactly the keys in `columns`.

    Each line is parsed on its own. A reader that fits rows to a schema, as pyarrow's does, rounds large
    integers, turns some strings into dates, and fails on keys or types that appear late.
    """

    kind: ClassVar[str] = "JsonLines"

    columns: Sequence[str] | None = None
    fill_nulls: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", checked_names("columns", self.columns))
        object.__setattr__(self, "fill_nulls", checked_fill(self.fill_nulls))

    @property
    def identity(self) -> str:
        fill = fill_identity(self.fill_nulls)
        return f"JsonLinesFormat({self._line_identity}, columns={self.columns!r}{fill})"

    @property
    def spec(self) -> None:
        return None

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        at_start, partition = cursor is None, filled_partition(self.fill_nulls, file)
        numbers = {} if self.fill_nulls is None else _number_types(self._sample(file))
        nulls: set[str] = set()
        for rows in self._rows(file, cursor, _BLANK):
            records, faults = self._records(rows, partition, at_start)
            at_start = False
            sound = [record for record in records if record is not None] if faults else records
            if self.columns or self.fill_nulls is not None or b"null" in rows.texts.data.tobytes():
                gaps = [record for record in sound if None in record.values()]
                nulls.update(key for record in gaps for key, value in record.items() if value is None)
            if self.fill_nulls is None:  # the sample is all that has been read
                numbers = _number_types(sound[:1]) | numbers
                for key in nulls - numbers.keys():
                    numbers |= _number_types([{key: record.get(key)} for record in sound])
            self._fill(file, sound, nulls, numbers)
            yield from rows.pieces(Objects(records), faults)

    def _records(
        self, rows: Rows, partition: dict[str, Any], at_start: bool
    ) -> tuple[list[Any], dict[int, str]]:
        """A dict for each row, or None where it has a fault, and those faults."""
        decoded, faults = self._decoded(rows.texts)
        lines = decoded.rows()
        if at_start and lines[0].strip() in ("[", "{"):
            raise InvalidArgumentError(
                f"{rows.place(0)}: this is one JSON document over many lines, not an object on each line"
            )
        records: list[Any] = [None] * len(lines)
        for index, line in enumerate(lines):
            try:
                records[index] = self._record(line, partition)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                )
                faults.setdefault(index, f"the line is not a JSON object ({cause}): {line.strip()[:60]!r}")
        return records, faults

    def _record(self, line: str, partition: dict[str, Any]) -> dict[str, Any]:
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError(f"it is a {type(record).__name__}")
        if partition:
            record |= {name: value for name, value in partition.items() if name not in record}
        return record if self.columns is None else {name: record.get(name) for name in self.columns}

    def _sample(self, file: File) -> list[dict[str, Any]]:
        sample: list[Any] = []
        with suppress(DataLossError):  # The error comes again, after the rows before it.
            for rows in self._rows(file, None, _BLANK):
                sample += self._records(rows, {}, False)[0]
                if len(sample) >= _SAMPLE_ROWS:
                    break
        return [record for record in sample[:_SAMPLE_ROWS] if record is not None]

    def _fill(self, file: File, records: list[Any], nulls: set[str], numbers: dict[str, type | None]) -> None:
        """A key that `fill_nulls` names is also added where it is missing."""
        named = [key for key in named_columns(self.fill_nulls) if key in (self.columns or (key,))]
        for key in dict.fromkeys([*named, *sorted(nulls)]):
            if (value := filler(self.fill_nulls, file, key, numbers.get(key, NoneType))) is not None:
                for record in records:
                    if record.get(key, None if key in named else value) is None:
                        record[key] = copy.copy(value)


def _number_types(records: list[dict[str, Any]]) -> dict[str, type | None]:
    """For each key that has a value: bool, int or float if all its values are numbers, and otherwise None."""
    kinds: dict[str, set[type]] = {}
    for record in records:
        for key, value in record.items():
            if value is not None:
                kinds.setdefault(key, set()).add(type(value))
    widest = float, int, bool
    return {
        key: next(kind for kind in widest if kind in found) if found <= set(widest) else None
        for key, found in kinds.items()
    }
