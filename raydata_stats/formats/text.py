"""Text files, a line at a time."""

import codecs
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raydata_stats.engine.data.blocks import Block, Objects, Records
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.compression import compression_of
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.lines import CR, LF, LineFormat
from raydata_stats.tensors import TensorSpec

_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)


@dataclass(frozen=True)
class TextLineFormat(LineFormat):
    """Yields every line without its line end: bytes, or a string if `encoding` is given."""

    kind: ClassVar[str] = "TextLine"

    encoding: str | None = None
    newline: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.newline not in (None, "\n", "\r\n", "\r"):
            raise InvalidArgumentError(rf"newline must be '\n', '\r\n', '\r' or None, not {self.newline!r}")

    @property
    def identity(self) -> str:
        newline = f", newline={self.newline!r}" if self.newline else ""
        return f"TextLineFormat({self._line_identity}{newline})"

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((), bytes if self.encoding is None else str)

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        newline = self.newline.encode() if self.newline else None
        for rows in self._rows(file, cursor, newline=newline):
            lines = _without_ends(rows.texts, newline)
            yield from rows.pieces(lines, {}) if self.encoding is None else rows.pieces(*self._decoded(lines))

    def read_small(self, file: File, size: int) -> tuple[Block, list[int]] | None:
        """The lines that `read` gives, and their sizes, without NumPy's fixed costs. None if options forbid.

        Without this, interleaving files of ten lines takes 1.6 times the CPU time.
        """
        if self.newline or self.skip_rows or self.encoding not in (None, "utf-8"):
            return None
        if compression_of(file, self.compression_type):
            return None
        descriptor = os.open(file.path, _READ_BYTES)  # `open` would ask for the file's status once more
        try:
            content = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
        if len(content) != size or content.startswith(codecs.BOM_UTF8):
            return None
        self._check_start(file, content)
        lines: list[Any] = content.splitlines()
        sizes = list(map(len, content.splitlines(keepends=True)))
        return Objects(list(map(bytes.decode, lines)) if self.encoding else lines), sizes


def _without_ends(lines: Records, newline: bytes | None) -> Records:
    data, starts, stops = lines.data, lines.starts, lines.stops
    if newline:
        ended = np.full(len(lines), True)
        ended[-1] = data[starts[-1] : stops[-1]][-2:].tobytes().endswith(newline)
        return Records(data, starts, stops - len(newline) * ended)
    stops = stops - (data[stops - 1] == LF)
    stops -= (data[stops - 1] == CR) & (stops > starts)
    return Records(data, starts, stops)
