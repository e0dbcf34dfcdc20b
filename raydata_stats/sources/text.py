"""Text files, a line at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from raydata_stats.sources.format import Piece
from raydata_stats.sources.lines import LineFormat
from raydata_stats.tensors import TensorSpec


@dataclass(frozen=True)
class TextLineFormat(LineFormat):
    """Yields every line without its line end: bytes, or a string if `encoding` is given."""

    kind: ClassVar[str] = "TextLine"

    encoding: str | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((), bytes if self.encoding is None else str)

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        for rows in self._rows(path, cursor):
            lines = [text.rstrip(b"\r\n") for text in rows.texts]
            yield from rows.pieces(lines, {}) if self.encoding is None else rows.pieces(*self._decoded(lines))
