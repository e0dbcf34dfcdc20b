"""`pack`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from raydata_stats.engine.begun import WHOLE
from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.operators.held import Held, reread
from raydata_stats.operators.open_rows import BestFit, InOrder, TokenSequence, origins_of
from raydata_stats.operators.padding import filled, part_of, record_padding
from raydata_stats.operators.stacking import element_array
from raydata_stats.stats.origins import Origins

_TOKENS, _SEGMENT_IDS, _POSITIONS = "tokens", "segment_ids", "positions"
_AT_ONCE = 256  # elements between two yields

_Waiting = InOrder | BestFit


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pack(Operator):
    checks_replay = True
    holds_elements = measures_elements = True

    length: int
    padding_values: Any
    drop_remainder: bool
    split: bool
    open_rows: int = 1

    @property
    def detail(self) -> str:
        return str(self.length)

    @property
    def identity(self) -> str:
        rows = f", open_rows={self.open_rows}" if self.open_rows > 1 else ""
        return f"Pack({self.length}, split={self.split}, drop_remainder={self.drop_remainder}{rows})"

    def spec(self) -> Any:
        return None

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, anchor, numbers, layout = saved or (None, None, [], None)
        source, found = yield from reread(context, anchor, position, numbers)
        held = [self._sequence(context, Position(*anchor or START), n, found.pop(n), None) for n in numbers]
        waiting: _Waiting = (
            BestFit(self.length, self.open_rows, held, layout or (0, []))
            if self.open_rows > 1
            else InOrder(self.length, self.split, held, layout or 0)
        )
        context.saves(lambda: (source.position(), *waiting.saved()))
        yield from self._full_rows(context, waiting)
        for block in context.blocks(source, lambda: _AT_ONCE):
            start = source.position()
            elements = map(Held, block.rows(), source.members(start.used, len(block)))
            for number, element in enumerate(elements, start.used):
                try:
                    if (sequence := self._sequence(context, start, number, element, waiting.first)).length:
                        waiting.add(sequence)
                    else:
                        context.dropped(Origins.of([element.members]))
                except (InvalidArgumentError, DataLossError) as error:
                    context.replaced(source, number + 1 - source.count, context.failure(error))
                if waiting.has_row:
                    context.replaced(source, number + 1 - source.count)
                    yield from self._full_rows(context, waiting)
            context.replaced(source, start.used + len(block) - source.count)
            yield
        while waiting.rows > self.drop_remainder:
            self._emit(context, waiting)
            yield
        if waiting.rows:
            context.dropped(origins_of(waiting.take()))

    def _sequence(
        self, context: Context, anchor: Position, number: int, held: Held, like: TokenSequence | None
    ) -> TokenSequence:
        """`like` is another sequence, whose keys this one must have."""
        element, members = held
        given = element if isinstance(element, Mapping) else {_TOKENS: element}
        parts = {key: _token_array(key, value) for key, value in given.items()}
        lengths = {key: len(array) for key, array in parts.items()}
        if len(set(lengths.values())) != 1:
            raise InvalidArgumentError(f"pack needs parts of one length, but they have {lengths}")
        for key in parts.keys() & {_SEGMENT_IDS, _POSITIONS}:
            raise InvalidArgumentError(f"pack adds the key {key!r} itself, so an element cannot have it")
        if like is not None and (keys := like.parts.keys()) != parts.keys():
            raise InvalidArgumentError(f"cannot pack elements with different keys: {[*keys]} and {[*parts]}")
        length = max(lengths.values())
        if length > self.length and not self.split:
            raise DataLossError(f"a sequence of {length} tokens does not fit a row of {self.length} unsplit")
        if (rest := context.rest_of(members)) is WHOLE:
            return TokenSequence(anchor, number, parts, length, members, ())
        kept = [slice(each.start, each.stop) for each in rest.pieces]
        parts = {key: np.concatenate([array[each] for each in kept]) for key, array in parts.items()}
        *gaps, length = accumulate(len(range(length)[each]) for each in kept)
        return TokenSequence(anchor, number, parts, length, members, tuple(gaps))

    def _full_rows(self, context: Context, waiting: _Waiting) -> StageLoop:
        while waiting.has_row:
            self._emit(context, waiting)
            yield

    def _emit(self, context: Context, waiting: _Waiting) -> None:
        segments = waiting.take()
        origins = origins_of(segments)
        lengths = np.array([each.stop - each.start for each in segments])
        if any([each.sequence.gaps for each in segments]):
            lengths = np.concatenate([each.between_gaps() for each in segments])
        try:
            row = {
                key: self._joined(key, [each.parts[key][start:stop] for each, start, stop in segments])
                for key in segments[0].sequence.parts
            }
        except (InvalidArgumentError, TypeError, ValueError) as error:
            context.emit(context.failure(error), origins)
        else:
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
