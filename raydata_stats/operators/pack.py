"""`pack`."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.operators.held import Held, reread
from raydata_stats.operators.padding import filled, part_of, record_padding
from raydata_stats.operators.stacking import element_array
from raydata_stats.stats.origins import Origin, Origins

_TOKENS, _SEGMENT_IDS, _POSITIONS = "tokens", "segment_ids", "positions"
_AT_ONCE = 256  # elements between two yields


class _Sequence(NamedTuple):
    anchor: Position
    """A position of the input at or before it."""
    number: int
    parts: dict[Any, np.ndarray]
    length: int
    members: tuple[Origin, ...]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pack(Operator):
    checks_replay = True

    length: int
    padding_values: Any
    drop_remainder: bool
    split: bool

    @property
    def detail(self) -> str:
        return str(self.length)

    @property
    def identity(self) -> str:
        return f"Pack({self.length}, split={self.split}, drop_remainder={self.drop_remainder})"

    def spec(self) -> Any:
        return None

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, anchor, numbers, done = saved or (None, None, [], 0)
        source, found = yield from reread(context, anchor, position, numbers)
        waiting = _Waiting(done)
        for number in numbers:
            waiting.add(self._sequence(Position(*anchor or START), number, found.pop(number), waiting))
        context.saves(lambda: (source.position(), *waiting.saved()))
        yield from self._full_rows(context, waiting)
        for block in context.blocks(source, lambda: _AT_ONCE):
            start = source.position()
            elements = map(Held, block.rows(), source.members(start.used, len(block)))
            for number, element in enumerate(elements, start.used):
                try:
                    waiting.add(self._sequence(start, number, element, waiting))
                except (InvalidArgumentError, DataLossError) as error:
                    context.replaced(source, number + 1 - source.count, context.failure(error))
                if waiting.tokens >= self.length:
                    context.replaced(source, number + 1 - source.count)
                    yield from self._full_rows(context, waiting)
            context.replaced(source, start.used + len(block) - source.count)
            yield
        if waiting.tokens and not self.drop_remainder:
            self._emit(context, waiting)

    def _sequence(self, anchor: Position, number: int, held: Held, waiting: "_Waiting") -> _Sequence:
        element, members = held
        given = element if isinstance(element, Mapping) else {_TOKENS: element}
        parts = {key: _token_array(key, value) for key, value in given.items()}
        lengths = {key: len(array) for key, array in parts.items()}
        if len(set(lengths.values())) != 1:
            raise InvalidArgumentError(f"pack needs parts of one length, but they have {lengths}")
        for key in parts.keys() & {_SEGMENT_IDS, _POSITIONS}:
            raise InvalidArgumentError(f"pack adds the key {key!r} itself, so an element cannot have it")
        if waiting.sequences and (keys := waiting.sequences[0].parts.keys()) != parts.keys():
            raise InvalidArgumentError(f"cannot pack elements with different keys: {[*keys]} and {[*parts]}")
        length = max(lengths.values())
        if length > self.length and not self.split:
            raise DataLossError(f"a sequence of {length} tokens does not fit a row of {self.length} unsplit")
        return _Sequence(anchor, number, parts, length, members)

    def _full_rows(self, context: Context, waiting: "_Waiting") -> StageLoop:
        while waiting.tokens >= self.length:
            self._emit(context, waiting)
            yield

    def _emit(self, context: Context, waiting: "_Waiting") -> None:
        segments, members = waiting.take(self.length, self.split)
        origins = Origins.of([members])
        try:
            row = {key: self._joined(key, [segment[key] for segment in segments]) for key in segments[0]}
        except (InvalidArgumentError, TypeError, ValueError) as error:
            context.emit(context.failure(error), origins)
            return
        lengths = np.array([len(next(iter(segment.values()))) for segment in segments])
        tokens = int(lengths.sum())
        row[_SEGMENT_IDS], row[_POSITIONS] = (np.zeros(self.length, np.int64) for _ in range(2))
        row[_SEGMENT_IDS][:tokens] = np.arange(1, len(lengths) + 1).repeat(lengths)
        row[_POSITIONS][:tokens] = np.arange(tokens) - (lengths.cumsum() - lengths).repeat(lengths)
        record_padding(context.emit(Objects([row]), origins), tokens, self.length - tokens)

    def _joined(self, key: Any, arrays: list[np.ndarray]) -> np.ndarray:
        value = part_of(self.padding_values, key, "padding_values")
        row: np.ndarray = filled(arrays, (self.length, *arrays[0].shape[1:]), value)
        np.concatenate(arrays, out=row[: sum(map(len, arrays))], casting="unsafe")
        return row


def _token_array(key: Any, value: Any) -> np.ndarray:
    array = element_array(np.asanyarray(value) if hasattr(value, "__array__") else value)
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidArgumentError(f"{key!r} cannot be packed without losing its mask; use its filled(value)")
    if not array.ndim or array.dtype.kind not in "biuf":
        raise InvalidArgumentError(
            f"pack takes a list or array of numbers, or a dict of them, but {key!r} is a "
            f"{type(value).__name__}. Keep only the token sequences, in a map before it"
        )
    return array


class _Waiting:
    """The sequences that are not yet in a row."""

    def __init__(self, done: int) -> None:
        self.sequences: deque[_Sequence] = deque()
        self.tokens = -done
        self._done = done  # tokens of the first sequence that are in earlier rows

    def saved(self) -> tuple[Position | None, list[int], int]:
        anchor = self.sequences[0].anchor if self.sequences else None
        return anchor, [sequence.number for sequence in self.sequences], self._done

    def add(self, sequence: _Sequence) -> None:
        if sequence.length:
            self.sequences.append(sequence)
            self.tokens += sequence.length

    def take(self, room: int, split: bool) -> tuple[list[dict[Any, np.ndarray]], list[Origin]]:
        """The segments of the next row, and their origins."""
        segments, members = [], list[Origin]()
        while room and self.sequences and (split or self.sequences[0].length <= room):
            first, start = self.sequences[0], self._done
            count = min(room, first.length - start)
            segments.append({key: array[start : start + count] for key, array in first.parts.items()})
            members += first.members
            room, self.tokens, self._done = room - count, self.tokens - count, (start + count) % first.length
            if not self._done:
                self.sequences.popleft()
        return segments, members
