"""The entries from which the loop knows how far each inner dataset of an `interleave` has been used."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_stats.engine.node import PlannedOp
from raydata_stats.stats.ledger import OPENED, TAKEN, Key, Ledger, Series
from raydata_stats.stats.run_length import RunLength, counting
from raydata_stats.stats.undelivered import COUNT_BITS, ENDED, NUMBER_MASK, entries_of, repeat_in


def taken_key(op: PlannedOp, path: tuple[int, ...]) -> Key:
    return Key(TAKEN, op.id, str(repeat_in(path)))


def inner_entry(number: Any, used: Any) -> Any:
    return (number & NUMBER_MASK) << COUNT_BITS | used


def note_opened(
    op: PlannedOp, path: tuple[int, ...], outer: Callable[[], Any], ledger: Ledger, count: int
) -> None:
    """Notes the record behind each outer item just used. An item of several records gets its first."""
    if not count:
        return
    rows, source = np.zeros((count, 3), np.int64), outer()
    last = source.count - source.ended
    rows[:, 0] = np.arange(last - count, last) & NUMBER_MASK
    if (origins := ledger.origins) is not None:
        members = entries_of(origins)
        rows[:, 1:] = members.take(origins.bounds()[:count], 0, mode="clip")
    bounds = np.minimum(np.arange(len(ledger) + 1), count) * 3
    ledger.add(Key(OPENED, op.id, str(repeat_in(path))), Series(rows.ravel(), bounds))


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
