"""JSON Lines files: one object on each line."""

import json
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from raydata_stats.engine.blocks import Objects
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.format import Piece
from raydata_stats.formats.lines import LineFormat
from raydata_stats.formats.tables import checked_names


@dataclass(frozen=True)
class JsonLinesFormat(LineFormat):
    """Yields each object as it is written, or with exactly the keys in `columns`.

    Each line is parsed on its own. A reader that fits rows to a schema, as pyarrow's does, rounds large
    integers, turns some strings into dates, and fails on keys or types that appear late.
    """

    kind: ClassVar[str] = "JsonLines"

    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", checked_names("columns", self.columns))

    @property
    def identity(self) -> str:
        return f"JsonLinesFormat({self._line_identity}, columns={self.columns!r})"

    @property
    def spec(self) -> None:
        return None

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        at_start = cursor is None
        for rows in self._rows(path, cursor, blank=string.whitespace.encode()):
            decoded, faults = self._decoded(rows.texts)
            lines = decoded.rows()
            if at_start and lines[0].strip() in ("[", "{"):
                raise InvalidArgumentError(
                    f"{rows.place(0)}: this is one JSON document over many lines, not an object on each line"
                )
            at_start = False
            records: list[Any] = [None] * len(lines)
            for index, line in enumerate(lines):
                try:
                    records[index] = self._record(line)
                except (ValueError, RecursionError) as error:
                    cause = (
                        f"{error.msg}, column {error.colno}"
                        if isinstance(error, json.JSONDecodeError)
                        else error
                    )
                    faults.setdefault(
                        index, f"the line is not a JSON object ({cause}): {line.strip()[:60]!r}"
                    )
            yield from rows.pieces(Objects(records), faults)

    def _record(self, line: str) -> dict[str, Any]:
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError(f"it is a {type(record).__name__}")
        return record if self.columns is None else {name: record.get(name) for name in self.columns}
