"""Packing chunks to cross between processes. What comes out equals what went in, type for type."""

import pickle
from typing import Any, NamedTuple

from raydata_stats.engine.data.blocks import Block, Sealed, packed
from raydata_stats.engine.data.chunk import Chunk, Part, merged
from raydata_stats.engine.data.failure import Failure
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.stats import ledger_bytes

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
    parts = [each for part in chunk.parts for each in sendable(part, stage)]
    sent = parts, ledger_bytes.pack(chunk.ledger), chunk.before, chunk.skipped, chunk.after, chunk.ends
    buffers: list[memoryview] = []

    def stays_in(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _SEPARATE_BYTES:
            return True
        buffers.append(raw)
        return False

    data = pickle.dumps(sent, 5, buffer_callback=stays_in)
    return SerializedChunk(
        [data if len(data) < 16 * _SEPARATE_BYTES else pickle.PickleBuffer(data), *buffers]
    )


def deserialize(serialized: SerializedChunk) -> Chunk:
    data, *buffers = serialized.buffers
    parts, ledger, *others = pickle.loads(data, buffers=buffers)
    return Chunk(parts, ledger_bytes.unpack(*ledger), *others)


def sendable(part: Part, stage: str) -> list[Part]:
    """`part` packed, with a failure in the place of each element that cannot be pickled."""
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
        reason = f"an element cannot be pickled, so it cannot pass to another process or a cache: {error}"
        return Failure(InvalidArgumentError(reason), stage)
