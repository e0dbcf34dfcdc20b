"""`bucket_by_sequence_length`."""

import operator
import sys
from bisect import bisect_right
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.data.chunk import Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.operator import StageLoop
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.held import Anchors, Held, reread
from raydata_stats.operators.map import Calling
from raydata_stats.operators.padding import Padder, padded_spec, record_padding
from raydata_stats.operators.stacking import batched_spec, stack
from raydata_stats.stats.origins import Origins
from raydata_stats.stats.traits import Trait

_AT_ONCE = 1024  # elements measured in one run, however few batches the chunk has room for


_Bucket = dict[int, Held]
"""The elements, by their numbers in the input."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BucketBySequenceLength(Calling):
    traits = frozenset({Trait.BATCHES})

    checks_replay = True
    holds_elements = measures_elements = True

    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    padded_shapes: Any
    padding_values: Any
    pad_to_boundary: bool
    no_padding: bool
    drop_remainder: bool
    input_spec: Any
    least_gap: int = sys.maxsize
    """From how many elements on it is quicker to open the input again than to read past them."""

    @property
    def identity(self) -> str:
        return (
            f"BucketBySequenceLength({self.detail}, {list(self.boundaries)}, {list(self.batch_sizes)}, "
            f"drop_remainder={self.drop_remainder})"
        )

    def spec(self) -> Any:
        if self.input_spec is None or self.no_padding:
            return batched_spec(self.input_spec, None)
        return batched_spec(padded_spec(self.input_spec, self.padded_shapes), None)

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, held, *gaps = saved or (None, [])
        given_anchors = (Position(*anchor) for _, anchor, _ in held if anchor)
        oldest = min(given_anchors, key=lambda anchor: anchor.used, default=None)
        numbers = [number for _, _, some in held for number in some]
        source, found = yield from reread(context, oldest, position, numbers, gaps)
        buckets = {index: {number: found.pop(number) for number in some} for index, _, some in held}
        anchors = Anchors(self.least_gap, oldest or position, gaps)

        def state() -> tuple[Any, ...]:
            anchor, skipped = anchors.saved(chain(*buckets.values()), now := source.position())
            listed = [(i, None if at else anchor, [*buckets[i]]) for at, i in enumerate(buckets)]
            return now, listed, *skipped

        context.saves(state)
        with closing(context.mapped(source, self.call(context.op), most=_AT_ONCE)) as results:
            for given, lengths in results:
                if isinstance(lengths, Failure):
                    context.one_each(source, lengths)
                elif given:
                    elements = map(Held, given.rows(), source.members(source.count, len(given)))
                    anchor, pairs = source.position(), zip(elements, lengths.rows(), strict=True)
                    anchors.add(anchor)
                    for number, (element, length) in enumerate(pairs, anchor.used):
                        if isinstance(index := self._index(context, length), Failure):
                            context.replaced(source, number + 1 - source.count, index)
                            continue
                        bucket = buckets.setdefault(index, {})
                        bucket[number] = element
                        if len(bucket) == self.batch_sizes[index]:
                            context.replaced(source, number + 1 - source.count)
                            self._emit(context, index, buckets.pop(index))
                            yield
                    context.replaced(source, anchor.used + len(given) - source.count)
                yield
        context.finish(source)
        for index in sorted(buckets):
            if self.drop_remainder:
                context.dropped(Origins.of([held.members for held in buckets.pop(index).values()]))
            else:
                self._emit(context, index, buckets.pop(index))
            yield

    def _index(self, context: Context, length: Any) -> int | Failure:
        try:
            index = bisect_right(self.boundaries, operator.index(length))
        except TypeError:
            reason = f"element_length_func must return a whole number, not a {type(length).__name__}"
            return context.failure(InvalidArgumentError(reason))
        if index == len(self.boundaries) and self.pad_to_boundary and not self.no_padding:
            reason = f"with pad_to_bucket_boundary, lengths must be below {self.boundaries[-1]}, not {length}"
            return context.failure(InvalidArgumentError(reason))
        return index

    def _emit(self, context: Context, index: int, bucket: _Bucket) -> None:
        elements, padder = [held.element for held in bucket.values()], Padder()
        origins = Origins.of([[origin for held in bucket.values() for origin in held.members]])
        try:
            if self.no_padding:
                batch = stack(elements)
            else:
                open_size = self.boundaries[index] - 1 if self.pad_to_boundary else None
                shapes = self.input_spec if self.padded_shapes is None else self.padded_shapes
                batch = padder.pad(elements, shapes, self.padding_values, open_size)
        except Exception as error:
            context.emit(context.failure(error), origins)
        else:
            record_padding(context.emit(Objects([batch]), origins), padder.values, padder.padding)
