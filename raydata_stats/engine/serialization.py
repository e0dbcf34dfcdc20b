"""Packing chunks to cross between processes. What comes out equals what went in, type for type."""

import pickle
from dataclasses import replace
from typing import Any, NamedTuple

from raydata_stats.engine.blocks import Block, Sealed, packed
from raydata_stats.engine.chunk import Chunk, Part
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.output import merged
from raydata_stats.engine.pickling import Deferred
from raydata_stats.errors import InvalidArgumentError

_SEPARATE_BYTES = 4 << 10  # larger arrays travel beside the pickle, uncopied


class SerializedChunk(NamedTuple):
    """A pickle, then its large buffers."""

    buffers: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return SerializedChunk, (
            [part if type(part) is bytes else pickle.PickleBuffer(part) for part in self.buffers],
        )


def serialize(chunk: Chunk, stage: str) -> SerializedChunk:
    """An element that cannot be pickled becomes a failure in its place."""
    buffers: list[Any] = []

    def in_line(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SEPARATE_BYTES:
            return True
        buffers.append(buffer)
        return False

    parts = [each for part in chunk.parts for each in _packed(part, stage)]
    # The ledger is held for longer than the elements, and must not keep the memory that they came in alive.
    ledger: Any = Deferred(pickle.loads, pickle.dumps(chunk.ledger, 5))
    data = pickle.dumps(replace(chunk, parts=parts, ledger=ledger), 5, buffer_callback=in_line)
    return SerializedChunk(
        [data if len(data) < 16 * _SEPARATE_BYTES else pickle.PickleBuffer(data), *buffers]
    )


def deserialize(serialized: SerializedChunk) -> Chunk:
    data, *buffers = serialized.buffers
    chunk: Chunk = pickle.loads(data, buffers=buffers)
    return chunk


def _packed(part: Part, stage: str) -> list[Part]:
    if not isinstance(part, Block):
        return [part]
    try:
        return [packed(part)]
    except Exception:
        return merged([_sealed(element, stage) for element in part.rows()])


def _sealed(element: Any, stage: str) -> Part:
    try:
        return Sealed.of([element])
    except Exception as error:
        reason = f"an element cannot be pickled, so it cannot pass to another process: {error}"
        return Failure(InvalidArgumentError(reason), stage)
