"""Sets of a source's records, and sharing them out to ranks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from raydata_stats.engine.node import Shard
from raydata_stats.stats.origins import RECORD_BITS

OPEN = (1 << RECORD_BITS) - 1
"""The stop of a range that goes on to the end of its file, however long that is."""
_LISTED_SPREAD = 16


@dataclass(frozen=True)
class Part:
    """Some records of one file, or of one order of a source in memory. They are read in rising order."""

    unit: Any
    """The file's index among all the reader's files. In memory: what seeds the order, or else ()."""
    ranges: tuple[range, ...] = (range(OPEN),)
    listed: tuple[int, ...] = ()
    """Single records, sorted. A part has these or ranges."""

    def __bool__(self) -> bool:
        return bool(self.listed) or any(self.ranges)

    @property
    def is_open(self) -> bool:
        return any(each.stop == OPEN for each in self.ranges)

    @property
    def is_whole(self) -> bool:
        return self.ranges == (range(OPEN),)

    @property
    def spread(self) -> int:
        """About how many records have to be read for each of its own."""
        return max(self.ranges[0].step // len(self.ranges), 1) if self.ranges else _LISTED_SPREAD

    @property
    def size(self) -> int:
        return len(self.listed) + sum(map(len, self.ranges))

    @cached_property
    def _listed(self) -> np.ndarray:
        return np.array(self.listed, np.int64)

    def first_from(self, record: int) -> int:
        """The part's first record that is not before `record`, or `OPEN`."""
        place = int(self._listed.searchsorted(record))
        firsts = [each.start for whole in self.ranges if (each := _from(whole, record))]
        return min([*firsts, *self.listed[place : place + 1]], default=OPEN)

    def mask(self, first: int, count: int) -> np.ndarray:
        """Which of so many consecutive records are in the part."""
        mask = np.zeros(count, np.bool_)
        for whole in self.ranges:
            if each := _from(whole, first):
                mask[each.start - first : min(each.stop - first, count) : each.step] = True
        low, high = self._listed.searchsorted([first, first + count])
        mask[self._listed[low:high] - first] = True
        return mask

    def starting_at(self, record: int) -> "Part":
        ranges = tuple(filter(None, (_from(each, record) for each in self.ranges)))
        return Part(self.unit, ranges, self.listed[int(self._listed.searchsorted(record)) :])

    def after(self, count: int) -> "Part":
        """Without its first `count` records."""
        low, high = 0, OPEN
        while low < high:
            middle = (low + high) // 2
            is_short = self.size - self.starting_at(middle).size < count
            low, high = (middle + 1, high) if is_short else (low, middle)
        return self.starting_at(low)

    def within(self, length: int) -> "Part":
        """As part of a file of this length."""
        ranges = (range(each.start, min(each.stop, length), each.step) for each in self.ranges)
        return replace(self, ranges=tuple(filter(None, ranges)))

    def to_plain(self) -> list[Any]:
        ranges = [(each.start, each.stop, each.step) for each in self.ranges]
        return [self.unit, ranges, np.diff(self._listed, prepend=0).tolist()]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Part":
        unit, ranges, listed = plain
        unit = unit if isinstance(unit, int) else tuple(unit)
        return cls(unit, tuple(range(*each) for each in ranges), tuple(accumulate(listed)))


def _from(numbers: range, first: int) -> range:
    skipped = max(-((numbers.start - first) // numbers.step), 0)
    return range(numbers.start + skipped * numbers.step, numbers.stop, numbers.step)


def share_by_size(parts: Sequence[Part], shard: Shard, turn: int = 0) -> list[Part]:
    """Lays parts of known size end to end, and cuts out a shard. Shards differ by at most one record.

    The longer shards are those from index `turn` on, and round again.
    """
    (count, index), total = shard, sum(part.size for part in parts)
    sizes = [total // count + ((each - turn) % count < total % count) for each in range(count)]
    start, own = sum(sizes[:index]), list[Part]()
    stop = start + sizes[index]
    for part in parts:
        for numbers in part.ranges or [part.listed]:
            if cut := numbers[max(start, 0) : max(stop, 0)]:
                own.append(Part(part.unit, (cut,)) if isinstance(cut, range) else Part(part.unit, (), cut))
            start, stop = start - len(numbers), stop - len(numbers)
    return own


def share_by_count(parts: Sequence[Part], shard: Shard) -> list[Part]:
    """The same for parts of unknown size, which are taken to be equal.

    A shard gets whole parts, and at either end some of every so many records of one.
    """
    count, index = shard
    common = math.gcd(count, len(parts))
    slots, each = count // common, len(parts) // common  # in a part, and for a shard
    start, stop = index * each, (index + 1) * each
    return [
        interleaved(parts[at], slots, range(max(start - at * slots, 0), min(stop - at * slots, slots)))
        for at in range(start // slots, -(-stop // slots))
    ]


def interleaved(part: Part, every: int, places: Sequence[int]) -> Part:
    """Of each run of `every` records in the part's ranges, those at these places."""
    if len(places) == every:
        return part
    ranges = (range(r.start + at * r.step, r.stop, r.step * every) for r in part.ranges for at in places)
    return Part(part.unit, tuple(filter(None, ranges)))


def merged(parts: Iterable[Part]) -> list[Part]:
    """The same records, none of which may be there twice, with each file's open ranges joined up.

    Otherwise every change of the number of ranks would multiply the ranges. No part of the result has both
    open ranges and others.
    """
    result, by_unit = list[Part](), dict[Any, list[range]]()
    for part in parts:
        for each in part.ranges:
            if each.stop == OPEN:
                by_unit.setdefault(part.unit, []).append(each)
            else:
                result.append(Part(part.unit, (each,)))
        if part.listed:
            result.append(Part(part.unit, (), part.listed))
    for unit, ranges in by_unit.items():
        period = math.lcm(*(each.step for each in ranges))
        start = max(each.start - each.step + 1 for each in ranges)  # from here on, none has a gap
        start = max(start, min(each.start for each in ranges))
        result += [Part(unit, (range(r.start, start, r.step),)) for r in ranges if r.start < start]
        wanted = Part(unit, tuple(ranges)).mask(start, period)
        step = next(
            step
            for step in range(1, period + 1)
            if not period % step and (wanted[step:] == wanted[: period - step]).all()
        )
        firsts = wanted[:step].nonzero()[0].tolist()
        result.append(Part(unit, tuple(range(start + first, OPEN, step) for first in firsts)))
    return result
