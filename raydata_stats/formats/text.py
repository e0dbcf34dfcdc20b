"""Text files, a line at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from raydata_stats.engine.blocks import Records
from raydata_stats.formats.format import Piece
from raydata_stats.formats.lines import CR, LF, LineFormat
from raydata_stats.tensors import TensorSpec


@dataclass(frozen=True)
class TextLineFormat(LineFormat):
    """Yields every line without its line end: bytes, or a string if `encoding` is given."""

    kind: ClassVar[str] = "TextLine"

    encoding: str | None = None

    @property
    def identity(self) -> str:
        return f"TextLineFormat({self._line_identity})"

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((), bytes if self.encoding is None else str)

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        for rows in self._rows(path, cursor):
            lines = _without_ends(rows.texts)
            yield from rows.pieces(lines, {}) if self.encoding is None else rows.pieces(*self._decoded(lines))


def _without_ends(lines: Records) -> Records:
    data, starts, stops = lines.data, lines.starts, lines.stops
    stops = stops - (data[stops - 1] == LF)
    stops -= (data[stops - 1] == CR) & (stops > starts)
    return Records(data, starts, stops)
