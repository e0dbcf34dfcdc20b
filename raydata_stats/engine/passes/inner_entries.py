"""The entries and origins from which the loop knows which items of each inner dataset are delivered."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raydata_stats.engine.node import PlannedOp
from raydata_stats.stats.ledger import OPENED, TAKEN, Key, Ledger, Series
from raydata_stats.stats.origins import RECORD_BITS, Origin, Origins, Reading
from raydata_stats.stats.run_length import RunLength, as_array, constant, counting
from raydata_stats.stats.undelivered import COUNT_BITS, ENDED, NUMBER_MASK, entries_of, repeat_in


def taken_key(op: PlannedOp, path: tuple[int, ...]) -> Key:
    return Key(TAKEN, op.id, str(repeat_in(path)))


def inner_entry(number: Any, used: Any) -> Any:
    return (number & NUMBER_MASK) << COUNT_BITS | used


def note_opened(
    op: PlannedOp, path: tuple[int, ...], outer: Callable[[], Any], ledger: Ledger, count: int
) -> None:
    """Notes the records behind each outer item just used."""
    if not count:
        return
    source = outer()
    last = source.count - source.ended
    numbers, bounds = np.arange(last - count, last), np.minimum(np.arange(len(ledger) + 1), count)
    if (origins := ledger.origins) is None:
        rows = np.zeros((count, 3), np.int64)
        rows[:, 0] = numbers
    else:
        bounds = origins.bounds()[bounds]
        rows = np.empty((bounds[-1], 3), np.int64)
        rows[:, 0], rows[:, 1:] = (
            numbers.repeat(np.diff(bounds[: count + 1])),
            entries_of(origins)[: len(rows)],
        )
    ledger.add(Key(OPENED, op.id, str(repeat_in(path))), Series(rows.ravel(), bounds * 3))


def note_taken(key: Key, number: int, inner: Callable[[], Any], ledger: Ledger, count: int) -> None:
    """Notes how far an inner dataset has been used, after `count` more of its items."""
    source = inner()
    first = inner_entry(number, source.count - source.ended - count + 1)
    if not source.ended:
        ledger.add(key, Series(counting(first, count)))
    elif count:
        ledger.add(key, Series(RunLength([first, inner_entry(number, ENDED)], [count, count + 1], 1)))
    else:
        ledger.add(key, Series(counting(inner_entry(number, ENDED), 1)))


def own_or_outer(outer: Sequence[Origin], own: Origins | None, first: int, count: int) -> Origins | None:
    """The origins of an inner dataset's items, where the loop need not know their numbers."""
    return own or ((one := Origins.of([outer])) and one.repeated(count))


class ItemOrigins:
    """Gives each item of one inner dataset its number there. The item keeps its name for messages."""

    def __init__(
        self, op: PlannedOp, path: tuple[int, ...], outer: Sequence[Origin], begun: tuple[int, ...]
    ) -> None:
        """`path` is the dataset's, and `begun` is as in `Reading`. `outer` names the items of no file."""
        self._inner = int(op.id), repeat_in(path[:-1]), path[-1]
        self._path, self._outer, self._begun = path, outer, begun

    def __call__(self, own: Origins | None, first: int, count: int) -> Origins | None:
        if own is None and len(self._outer) == 1 and not self._outer[0].tokens:
            reading, _, name, *_ = self._numbered(self._outer[0], first)
            names = np.full(count, name, object) if isinstance(name, str) else constant(name, count)
            return Origins.consecutive(reading, first, count, names)
        if own is not None and self._is_the_file(own, first, count):
            return own
        if (own := own and own.slice(0, count)) is None or not np.diff(own.bounds()).all():
            items = enumerate(own.each() if own else [()] * count, first)
            return Origins.of(
                [[self._numbered(each, at) for each in some or self._outer] for at, some in items]
            )
        codes, numbers = as_array(own.codes), np.arange(first, first + count).repeat(np.diff(own.bounds()))
        records = codes & (1 << RECORD_BITS) - 1
        names = (
            ~records
            if own.names is None
            else np.where(as_array(own.names) == 0, ~records, as_array(own.names))
        )
        return Origins(
            list(map(self._reading, own.readings)),
            codes - records + numbers,
            names,
            own.offsets,
            None,
            None if own.spans is None else own.spans * (0, 1),
        )

    def _is_the_file(self, own: Origins, first: int, count: int) -> bool:
        """Whether the items are the records of one file, which have the right numbers as they are."""
        codes = own.codes
        return (
            isinstance(codes, RunLength)
            and (codes.firsts, codes.ends, codes.increment) == ([first], [count], 1)
            and own.offsets is None
            and not self._begun
            and own.readings[0].path == self._path
        )

    def _reading(self, reading: Reading) -> Reading:
        return Reading(*reading[:-2], self._inner, self._begun)

    def _numbered(self, origin: Origin, number: int) -> Origin:
        tokens = 0 if number and origin in self._outer else origin.tokens  # the outer element's count once
        return Origin(self._reading(origin.reading), number, origin.name or ~origin.record, 0, tokens)
