"""The contract between a file format and the source that runs it."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol


class Piece(NamedTuple):
    """Consecutive records of a file (up to about 1 MB, or one large record), or one error in their place."""

    records: list[Any] | Exception
    sizes: Sequence[int]
    """Bytes read for each record, or for the error. They do not depend on where reading was resumed."""
    cursor: Any
    """JSON-like data from which `read` gives what follows this piece. Checkpoints store it."""


class Format(Protocol):
    """A frozen dataclass of reading options. Its `repr` identifies it in a checkpoint."""

    kind: ClassVar[str]

    @property
    def spec(self) -> Any:
        """The element spec of a record, or None if only the file knows."""

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        """Streams one file. After an error piece it moves on if it can; an error raised ends the file."""
