"""Sequences of numbers that are mostly constants or running counts, and so need no array."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import mul, sub
from typing import Any

import numpy as np

_NOT_WORTH_JOINING = 8192


class RunLength:
    """Run i starts with `firsts[i]`, ends before index `ends[i]`, and rises by `increment` (0 or 1).

    RunLength([5, 9], [3, 4])      is 5, 5, 5, 9
    RunLength([5, 9], [3, 4], 1)   is 5, 6, 7, 9
    """

    __slots__ = ("ends", "firsts", "increment")

    def __init__(self, firsts: list[float], ends: list[int], increment: int = 0) -> None:
        self.firsts = firsts
        self.ends = ends
        self.increment = increment

    def __len__(self) -> int:
        return self.ends[-1]

    def __getitem__(self, span: slice) -> "RunLength":
        start, stop, _ = span.indices(self.ends[-1])
        if len(self.ends) == 1 or stop <= start:
            return RunLength(
                [self.firsts[0] + self.increment * start], [max(stop - start, 0)], self.increment
            )
        low, high = bisect_right(self.ends, start), bisect_left(self.ends, stop)
        firsts = self.firsts[low : high + 1]
        firsts[0] += self.increment * (start - (self.ends[low - 1] if low else 0))
        return RunLength(
            firsts, [*(end - start for end in self.ends[low:high]), stop - start], self.increment
        )

    def __mul__(self, factor: float) -> "RunLength":
        return RunLength([first * factor for first in self.firsts], self.ends)

    def __reduce__(self) -> tuple[type, tuple[list[float], list[int], int]]:
        return RunLength, (self.firsts, self.ends, self.increment)

    def lengths(self) -> list[int]:
        return list(map(sub, self.ends, [0, *self.ends]))


Numbers = np.ndarray | RunLength


def constant(value: float, count: int) -> RunLength:
    return RunLength([value], [count])


def counting(first: float, count: int) -> RunLength:
    return RunLength([first], [count], 1)


def as_array(numbers: Numbers) -> np.ndarray:
    if isinstance(numbers, np.ndarray):
        return numbers
    if len(numbers.ends) == 1:
        first, count = numbers.firsts[0], numbers.ends[0]
        return np.arange(first, first + count) if numbers.increment else np.array([first]).repeat(count)
    if not numbers.increment:
        return np.array(numbers.firsts).repeat(numbers.lengths())
    offsets = np.subtract(numbers.firsts, [0, *numbers.ends[:-1]])
    return offsets.repeat(numbers.lengths()) + np.arange(len(numbers))


def taken(numbers: Numbers, indices: np.ndarray) -> Numbers:
    if isinstance(numbers, RunLength) and len(numbers.ends) == 1:
        first = numbers.firsts[0]
        return indices + first if numbers.increment else constant(first, len(indices))
    return as_array(numbers).take(indices)


def weighted(parts: Sequence[Numbers]) -> Iterator[tuple[np.ndarray, np.ndarray | int]]:
    """The values of `parts` in any order, and how often each occurs, as `Histogram.add` takes them."""
    small, firsts, lengths = list[np.ndarray](), list[float](), list[int]()
    for part in parts:
        if isinstance(part, RunLength) and not part.increment:
            firsts += part.firsts
            lengths += part.lengths()
        elif len(part) > _NOT_WORTH_JOINING:
            yield as_array(part), 1
        else:
            small.append(as_array(part))
    if small:
        yield np.concatenate(small), 1
    if any(lengths):
        times = np.array(lengths)
        yield np.array(firsts)[times > 0], times[times > 0]


def total(numbers: Numbers) -> float:
    if isinstance(numbers, np.ndarray) or numbers.increment:
        return as_array(numbers).sum().item()
    return sum(map(mul, numbers.firsts, numbers.lengths()))


def value_at(numbers: Numbers, index: int) -> Any:
    if isinstance(numbers, np.ndarray):
        return numbers.item(index)
    run = bisect_right(numbers.ends, index)
    return numbers.firsts[run] + numbers.increment * (index - (numbers.ends[run - 1] if run else 0))


def last(numbers: Numbers) -> float:
    return float(value_at(numbers, len(numbers) - 1))


def added(left: Numbers, right: Numbers) -> Numbers:
    """The sum of two sequences of one length, neither of them a running count."""
    for one, other in (left, right), (right, left):
        if isinstance(one, RunLength) and len(one.ends) == 1:
            if not (value := one.firsts[0]):
                return other
            if isinstance(other, np.ndarray):
                return other + value
            return RunLength([first + value for first in other.firsts], other.ends)
    return as_array(left) + as_array(right)


def concatenated(parts: Sequence[Numbers]) -> Numbers:
    """As runs if that makes far fewer numbers, and else as an array."""
    if len(parts) == 1:
        return parts[0]
    increments, in_arrays, in_runs = set[int](), 0, 0
    for part in parts:
        if isinstance(part, RunLength):
            increments.add(part.increment)
            in_runs += part.ends[-1]
        else:
            in_arrays += part.size
    if len(increments) != 1 or 15 * in_arrays > in_runs:  # each number of an array would become a run
        return np.concatenate(list(map(as_array, parts))) if parts else constant(0.0, 0)
    increment, count, following = increments.pop(), 0, None
    firsts: list[float] = []
    ends: list[int] = []
    for part in parts:
        if isinstance(part, RunLength):
            its_firsts, its_ends = part.firsts, part.ends
        else:
            its_firsts, its_ends = part.tolist(), list(range(1, part.size + 1))
        if not its_ends or not its_ends[-1]:
            continue
        if its_firsts[0] == following:  # its first run goes on with the last one
            del ends[-1]
            firsts += its_firsts[1:]
        else:
            firsts += its_firsts
        for end in its_ends:
            ends.append(count + end)
        count = ends[-1]
        following = firsts[-1] + increment * (count - (ends[-2] if len(ends) > 1 else 0))
    return RunLength(firsts, ends, increment) if ends else RunLength([0.0], [0], increment)


def sums_between(numbers: Numbers, bounds: np.ndarray) -> Numbers:
    """The sum from each of `bounds` up to the next."""
    if isinstance(numbers, np.ndarray):
        sums = running_total(numbers, np.float64).take(bounds)
    elif numbers.firsts == [0]:
        return constant(0.0, len(bounds) - 1)
    else:
        at_ends = running_total(np.multiply(numbers.firsts, numbers.lengths()), np.float64)
        sums = np.interp(bounds, [0, *numbers.ends], at_ends)
    return sums[1:] - sums[:-1]


def running_total(counts: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """0, then the cumulative sums."""
    sums: np.ndarray = np.empty(len(counts) + 1, dtype)
    sums[0] = 0
    counts.cumsum(out=sums[1:])
    return sums


def ranges(firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`counts[i]` consecutive numbers from each `firsts[i]`, end to end, and where each range begins."""
    offsets = running_total(counts)
    return (firsts - offsets[:-1]).repeat(counts) + np.arange(offsets[-1]), offsets


def picked(offsets: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The indices of the values of these items, and their offsets, or None if each item has one value."""
    firsts = offsets.take(items)
    counts = offsets[1:].take(items) - firsts
    return (firsts, None) if (counts == 1).all() else ranges(firsts, counts)


def joined_offsets(pieces: Sequence[tuple[int, int, np.ndarray | None]], items: int) -> np.ndarray | None:
    """Where the values of each of `items` items begin, or None if value i is that of item i.

    Each piece is its first item, its number of values, and its own offsets in the same sense.
    """
    entries = 0
    for start, count, offsets in pieces:
        if offsets is not None or start != entries:
            break
        entries += count
    else:
        return None
    joined, done, entries = np.empty(items + 1, np.int64), 0, 0
    for start, count, offsets in pieces:
        firsts = np.arange(count) if offsets is None else offsets[:-1]
        joined[done:start] = entries
        done = start + len(firsts)
        np.add(firsts, entries, out=joined[start:done])
        entries += count
    joined[done:] = entries
    return joined
