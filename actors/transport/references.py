"""Results that stay in Ray's object store, on the machine that made them, until a stage looks at them.

A worker returns its large blocks as a second result of its task. So the map's stage owns that object, and the
object outlasts the worker, though not the worker's machine. Ray counts only the references that pass through
its own calls. A chunk's pickle therefore holds only the ids of objects, and the references go beside it.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ray.exceptions import ObjectLostError

from raydata_stats.actors.cluster.start import held_session
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import Chunk, Part
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.serialization import SerializedChunk, deserialize, sendable, serialize
from raydata_stats.engine.streams.stream import StreamAborted

LARGE_BYTES = 256 << 10
"""Results smaller than this cost less to pass on than a reference to them would."""


class Reference(NamedTuple):
    object_ref: Any
    stage: str
    """The stage whose worker made the object."""

    @property
    def id(self) -> bytes:
        return bytes(self.object_ref.binary())


class Stored(Block):
    """Some rows of one block of a stored object. It can be counted and sliced, and has no rows to give."""

    __slots__ = ("id", "index", "places", "reference", "row_bytes")

    def __init__(
        self, id: bytes, index: int, places: range, row_bytes: int, reference: Reference | None = None
    ) -> None:
        self.id, self.index, self.places, self.row_bytes = id, index, places, row_bytes
        self.reference = reference

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.id, self.index, self.places, self.row_bytes)

    def __len__(self) -> int:
        return len(self.places)

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.id, self.index, self.places[start:stop], self.row_bytes, self.reference)

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    @property
    def layout(self) -> Hashable:
        return id(self)  # a stored block cannot be joined to any other

    def opened(self, value: SerializedChunk) -> Block:
        """The elements, given the stored object's value."""
        block: Any = deserialize(value).parts[self.index]
        return block.slice(self.places.start, self.places.stop)


def set_aside(results: Chunk, stage: str) -> SerializedChunk | None:
    """If the results are large, takes their blocks out and returns those, to be stored."""
    if sum([part.nbytes for part in results.parts if isinstance(part, Block)]) < LARGE_BYTES:
        return None
    parts = [each for part in results.parts for each in sendable(part, stage)]
    results.parts = [
        Stored(b"", index, range(len(part)), part.nbytes // max(len(part), 1))
        if isinstance(part, Block)
        else part
        for index, part in enumerate(parts)
    ]
    return serialize(Chunk(parts), stage)


def stored_in(parts: Iterable[Part]) -> list[Stored]:
    return [part for part in parts if type(part) is Stored]


def references_in(parts: Iterable[Part]) -> list[Reference]:
    return list({block.id: block.reference for block in stored_in(parts) if block.reference}.values())


def attach(chunk: Chunk, references: Sequence[Reference], values: Mapping[bytes, SerializedChunk]) -> None:
    """Gives the stored blocks of a chunk that has arrived their references, or with `values` opens them."""
    by_id = {reference.id: reference for reference in references}
    for place, part in enumerate(chunk.parts):
        if type(part) is Stored:
            part.reference = by_id[part.id]
            chunk.parts[place] = part.opened(values[part.id]) if values else part


def fetched(references: Sequence[Reference]) -> dict[bytes, SerializedChunk]:
    """Brings the objects to this machine, all at once. Raises `StreamAborted` if one cannot be had."""
    with held_session() as session:
        if not session:
            raise StreamAborted(lost=references[0].stage)
        coming = [reference.object_ref.future() for reference in references]
    for reference, future in zip(references, coming, strict=True):
        if (error := future.exception()) is not None:
            lost = is_lost(error)
            raise StreamAborted(reference.stage * lost, None if lost else Failure(error, reference.stage))
    return {reference.id: future.result() for reference, future in zip(references, coming, strict=True)}


def is_lost(error: BaseException) -> bool:
    """Whether an object is gone with its machine or its owner. The error of a task may wrap such an error."""
    return isinstance(error, ObjectLostError) or isinstance(getattr(error, "cause", None), ObjectLostError)
