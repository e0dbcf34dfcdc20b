"""The contract between a file format and the source that runs it."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from raydata_stats.engine.data.blocks import Block
from raydata_stats.formats.file import File
from raydata_stats.stats.run_length import Numbers


class Piece(NamedTuple):
    """Consecutive records of a file (up to a few MB, or one large record), or one error in their place."""

    records: Block | Exception
    sizes: np.ndarray
    """Bytes read for each record, or for the error, as int64. The same wherever reading resumed."""
    cursor: Any
    """JSON-like data from which `read` gives what follows this piece. Checkpoints store it."""
    names: Numbers | None = None
    """What messages call the records, if not by their numbers: each one's line number, or its key."""
    numbers: range | None = None
    """The records' numbers in the file, or those that an error has lost, if the format knows them."""

    @classmethod
    def failed(cls, error: Exception, size: int, cursor: Any, numbers: range | None = None) -> Self:
        return cls(error, np.array([size], np.int64), cursor, numbers=numbers)


class Format(Protocol):
    """A frozen dataclass of reading options."""

    kind: ClassVar[str]

    @property
    def identity(self) -> str:
        """The format and its options. Checkpoints store this text and are refused if it differs.

        So the text never changes for existing options, and a new option shows only when not at its default.
        """

    @property
    def spec(self) -> Any:
        """The element spec of a record, or None if only the file knows."""

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        """Streams one file. Reading goes on after an error piece; an error raised ends the file."""
