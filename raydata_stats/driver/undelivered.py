"""The records that stages have read and not delivered, known from the entries that the loop took."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.stats.ledger import HELD, OPENED, TAKEN, Key, Ledger
from raydata_stats.stats.run_length import Numbers, as_array
from raydata_stats.stats.undelivered import COUNT_BITS, ENDED, Record, furthest, still_held

_WORTH_ADDING_UP = 1 << 21  # numbers, with `_SMALL` more for each piece
_SMALL = 1024

_Entries = list[tuple[Key, Numbers]]


class Undelivered(NamedTuple):
    held: np.ndarray = np.zeros(0, np.int64)
    """The entries of the records in shuffle buffers, buckets and unfinished rows."""
    inner: Mapping[tuple[int, int, int], tuple[int, int, int]] = {}
    """The open inner datasets, by op, pass and number: what each is made of, and its items used."""

    def plus(self, entries: _Entries) -> "Undelivered":
        held: list[tuple[str, Numbers]] = [("1", self.held)]
        inner, taken = dict(self.inner), dict[Key, list[np.ndarray]]()
        for key, values in entries:
            if key.kind == HELD:
                held.append((key.label, values))
            elif key.kind == TAKEN:
                taken.setdefault(key, []).append(as_array(values))
            else:
                op, repeat, rows = int(key.name), int(key.label), as_array(values).reshape(-1, 3).tolist()
                inner |= {(op, repeat, number): (reading, code, 0) for number, reading, code in rows}
        for key, parts in taken.items():
            op, repeat = int(key.name), int(key.label)
            for value in furthest(np.concatenate(parts)).tolist():
                place, count = (op, repeat, value >> COUNT_BITS), value & ENDED
                if (before := inner.pop(place, None)) and count != ENDED:
                    inner[place] = (*before[:2], count)
        return Undelivered(still_held(held) if len(held) > 1 else self.held, inner)

    def held_records(self) -> list[Record]:
        return [Record.decoded(*row) for row in self.held.reshape(-1, 2).tolist() if row[0] > 0]

    def to_plain(self) -> dict[str, Any]:
        """The records are sorted, so their differences are small."""
        differences = np.diff(self.held.reshape(-1, 2).T, prepend=0).astype("<i8")
        return {
            "held": base64.b64encode(zlib.compress(differences.tobytes(), 1)).decode(),
            "inner": [[*place, *value] for place, value in self.inner.items()],
        }

    @classmethod
    def from_plain(cls, plain: Any) -> "Undelivered":
        try:
            differences = np.frombuffer(zlib.decompress(base64.b64decode(plain["held"])), "<i8")
        except zlib.error as error:
            raise ValueError(error) from None
        rows: Iterable[list[int]] = (list(map(int, row)) for row in plain["inner"])
        inner = {(a, b, c): (d, e, f) for a, b, c, d, e, f in rows}
        return cls(differences.reshape(2, -1).cumsum(1).T.ravel(), inner)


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
    return [(key, values) for key, (values, _) in ledger.series.items() if key.kind in (HELD, OPENED, TAKEN)]
