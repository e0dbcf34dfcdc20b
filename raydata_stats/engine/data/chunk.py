"""What a pull returns: items, their ledger, and the savepoints from which they can be made again."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from raydata_stats.engine.data.blocks import Block, Objects, Sealed
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.ownership import Immutable
from raydata_stats.stats.ledger import Ledger

_SMALL_BYTES = 64 << 10  # up to here, blocks cost more to handle apart than to copy together
CHUNK_SECONDS = 0.05
CHUNK_BYTES = 8 << 20
CHUNK_ELEMENTS = 65_536
INNER_CHUNK_ELEMENTS = 8192
"""For Python objects that stay in their process, which are quicker while they fit the processor's cache."""


class End(Immutable):
    """The last item of a stream."""

    def __len__(self) -> int:
        return 1

    def __reduce__(self) -> str:
        return "END"


END = End()


class Savepoint(NamedTuple):
    """All that is needed to restore a stage. A stored savepoint may lack the fields that have defaults."""

    state: Any
    """The operator's own state, with the positions of its inputs."""
    facts: Mapping[str, str]
    checksum: Any = None
    op: str = ""
    path: tuple[int, ...] = ()


class Position(NamedTuple):
    """A place in a stream. To get there, restore the stage from `savepoint` and drop its next `skip` items.

    A stage took a savepoint after item 100 and has made 200 by now. If the next stage has used 130 of them:

        Position(used=130, savepoint=<savepoint after item 100>, skip=30, ended=False)
    """

    used: int
    savepoint: Any
    """None is the stage's start."""
    skip: int
    ended: bool
    marks: Mapping[str, Any] = {}
    """How far the stages that made these items had got: see `history`."""


START = Position(0, None, 0, False)

Part = Block | Failure | End
"""Consecutive items: a block of elements, one failure, or the end."""


@dataclass(slots=True)
class Chunk:
    parts: list[Part] = field(default_factory=list)
    ledger: Ledger = field(default_factory=lambda: Ledger.blank(0))
    before: Any = None
    """A savepoint of the stage, `skipped` items before this chunk's first item."""
    skipped: int = 0
    after: Any = None
    """A savepoint after the last item, unless the stage then held entries for its next output."""
    ends: bool = False

    def __len__(self) -> int:
        return self.ledger.items

    def position(self, start: Position, in_chunk: int) -> Position:
        """The position once `in_chunk` (at least 1) of these items are used, if the chunk began at `start`.

        A savepoint does not store the ledger. So if a filter had dropped elements just before `after` and
        was holding their entries for its next output, resuming from there would lose them. `after` is then
        None, and the position starts from `before`, which makes those entries again.
        """
        used, marks = start.used + in_chunk, self.ledger.marks(in_chunk)
        known = {**start.marks, **marks} if marks else start.marks
        if in_chunk == self.ledger.items:
            if self.ends:
                return Position(used, None, 0, True, known)
            if self.after is not None:
                return Position(used, self.after, 0, False, known)
        return Position(used, self.before, self.skipped + in_chunk, False, known)


def sliced(parts: Iterable[Part], start: int, stop: int) -> list[Part]:
    """The items from `start` up to `stop`."""
    kept = []
    for part in parts:
        first, last = max(start, 0), min(stop, len(part))
        if first < last:
            kept.append(part.slice(first, last) if isinstance(part, Block) else part)
        start, stop = start - len(part), stop - len(part)
    return kept


def as_items(parts: Iterable[Part]) -> tuple[list[Any], list[int]]:
    """Every item on its own, and the indices of the items that are not elements."""
    items, breaks = list[Any](), list[int]()
    for part in parts:
        if isinstance(part, Block):
            items += part.rows()
        else:
            breaks.append(len(items))
            items.append(part)
    return items, breaks


def as_parts(items: list[Any], breaks: Iterable[int]) -> list[Part]:
    """The reverse of `as_items`."""
    parts, start = list[Part](), 0
    for index in breaks:
        if start < index:
            parts.append(Objects(items[start:index]))
        parts.append(items[index])
        start = index + 1
    if start < len(items):
        parts.append(Objects(items[start:] if start else items))
    return parts


def merged(parts: list[Part]) -> list[Part]:
    """The parts, with neighbouring blocks joined where that is cheap: lists, and small like blocks."""
    if len(parts) < 2 or (len(parts) == 2 and parts[1] is END):
        return parts
    fewer: list[Part] = []
    for layout, neighbours in groupby(parts, _layout_if_cheap):
        group: list[Any] = list(neighbours)
        fewer += group if layout is None or len(group) == 1 else [group[0].joined(group)]
    return fewer


def _layout_if_cheap(part: Part) -> Any:
    if isinstance(part, Objects | Sealed) or (isinstance(part, Block) and part.nbytes <= _SMALL_BYTES):
        return part.layout
    return None
