"""The records that stages have read and not delivered, known from the entries that the loop took."""

import base64
import zlib
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.stats.ledger import CUT, HELD, OPENED, TAKEN, Key, Ledger
from raydata_stats.stats.run_length import Numbers, as_array
from raydata_stats.stats.undelivered import (
    COUNT_BITS,
    ENDED,
    NUMBER_MASK,
    Record,
    furthest,
    parts_by_pass,
    still_held,
    with_cuts,
)

_WORTH_ADDING_UP = 1 << 21  # numbers, with `_SMALL` more for each piece
_SMALL = 1024
_KINDS = HELD, CUT, OPENED, TAKEN

_Entries = list[tuple[Key, Numbers]]


class Undelivered(NamedTuple):
    held: np.ndarray = np.zeros(0, np.int64)
    """The entries of the records in shuffle buffers, buckets and unfinished rows."""
    cuts: np.ndarray = np.zeros((0, 4), np.int64)
    """Where the held tokens of split records begin and end: see `with_cuts`."""
    inner: Mapping[tuple[int, int], np.ndarray] = {}
    """By op and pass, the inner datasets that are open, or of which something is undelivered.

    A row has the dataset's number, its items used or `ENDED`, and the two numbers of a record behind it.
    """

    def plus(self, entries: _Entries) -> "Undelivered":
        held: list[tuple[str, Numbers]] = [("1", self.held)]
        others = defaultdict[Key, list[np.ndarray]](list)
        for key, values in entries:
            if key.kind == HELD:
                held.append((key.label, values))
            else:
                others[key].append(as_array(values))
        cuts, inner = self.cuts, dict(self.inner)
        for key in sorted(others, key=lambda key: key.kind == TAKEN):
            values = np.concatenate(others[key])
            if key.kind == CUT:
                cuts, corrections = with_cuts(cuts, values)
                held.append(("1", corrections))
            elif key.kind == OPENED:
                place = int(key.name), int(key.label)
                rows = np.insert(values.reshape(-1, 3), 1, 0, 1)
                inner[place] = np.concatenate([inner[place], rows]) if place in inner else rows
            elif (place := (int(key.name), int(key.label))) in inner:
                inner[place] = _used_up_to(inner[place], furthest(values))
        records = still_held(held) if len(held) > 1 else self.held
        return Undelivered(records, cuts, _still_needed(inner, [records.reshape(-1, 2), cuts[:, :2]]))

    def held_records(self) -> list[Record]:
        return [Record.decoded(*row) for row in self.held.reshape(-1, 2).tolist() if row[0] > 0]

    def to_plain(self) -> dict[str, Any]:
        inner = [np.insert(rows, [0, 0], place, 1) for place, rows in self.inner.items()]
        return {
            "held": _packed(self.held.reshape(-1, 2)),
            "cuts": _packed(self.cuts),
            "inner": _packed(np.concatenate([np.zeros((0, 6), np.int64), *inner])),
        }

    @classmethod
    def from_plain(cls, plain: Any) -> "Undelivered":
        passes = groupby(_unpacked(plain["inner"], 6).tolist(), lambda row: (row[0], row[1]))
        inner = {place: np.array(list(rows))[:, 2:] for place, rows in passes}
        return cls(_unpacked(plain["held"], 2).ravel(), _unpacked(plain["cuts"], 4), inner)


def _used_up_to(rows: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """The rows of inner datasets, with the counts that these sorted entries give."""
    numbers = rows[:, 0] & NUMBER_MASK
    latest = taken.take((taken >> COUNT_BITS).searchsorted(numbers), mode="clip")
    rows = rows.copy()
    np.copyto(rows[:, 1], latest & ENDED, where=latest >> COUNT_BITS == numbers)
    return rows


def _still_needed(
    inner: Mapping[tuple[int, int], np.ndarray], undelivered: list[np.ndarray]
) -> dict[tuple[int, int], np.ndarray]:
    kept, needed = {}, defaultdict[tuple[int, int], list[np.ndarray]](list)
    for place in sorted(inner, reverse=True):  # a later op's datasets may be made of an earlier op's items
        while undelivered:
            for other, parts in parts_by_pass(undelivered.pop()).items():
                needed[other].append(parts)
        rows = inner[place]
        is_needed = np.isin(rows[:, 0], np.concatenate(needed[place])) if place in needed else False
        if len(rows := rows[is_needed | (rows[:, 1] != ENDED)]):
            kept[place], undelivered = rows, [rows[:, 2:]]
    return kept


def _packed(rows: np.ndarray) -> str:
    """The rows are mostly sorted, so their differences are small, and the high bytes of those are alike."""
    differences = np.diff(rows.T, prepend=0).ravel()
    unsigned = (differences << 1 ^ differences >> 63).astype("<i8")
    return base64.b64encode(zlib.compress(unsigned.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)).decode()


def _unpacked(text: str, columns: int) -> np.ndarray:
    try:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    except zlib.error as error:
        raise ValueError(error) from None
    unsigned = np.frombuffer(planes.T.tobytes(), "<u8")
    differences = (unsigned >> 1).astype(np.int64) ^ -(unsigned & 1).astype(np.int64)
    return differences.reshape(columns, -1).cumsum(1).T


class UndeliveredLog:
    """A signal handler may raise at any call here, so the log's state changes in single statements."""

    def __init__(self, start: Undelivered) -> None:
        self._state: tuple[Undelivered, tuple[_Entries, ...], int] = start, (), 0
        """What has been added up, the entries since, and their size."""
        self._latest: tuple[int, Ledger] = -1, Ledger.blank(0)

    def add(self, ledger: Ledger, first: int) -> None:
        """Adds the entries of the items from `first` on. A second call with that number replaces them."""
        number, earlier = self._latest
        known, pending, size = self._state
        if number != first and (entries := _entries_in(earlier)):
            pending, size = (*pending, entries), size + sum([len(each) + _SMALL for _, each in entries])
            if size > _WORTH_ADDING_UP + 4 * len(known.held):
                known, pending, size = known.plus([each for some in pending for each in some]), (), 0
        self._state, self._latest = (known, pending, size), (first, ledger)

    def now(self, unused: int) -> Undelivered | None:
        """The state before the last `unused` items. None if their entries have been added up since."""
        known, pending, _ = self._state
        if unused > len(latest := self._latest[1]):
            return None
        known = known.plus([each for some in pending for each in some])
        self._state = known, (), 0
        return known.plus(_entries_in(latest.slice(0, len(latest) - unused)))


def _entries_in(ledger: Ledger) -> _Entries:
    return [(key, values) for key, (values, _) in ledger.series.items() if key.kind in _KINDS]
