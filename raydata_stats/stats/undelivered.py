"""Ledger entries from which the loop knows the records that have been read, but not yet delivered.

A record is known by two numbers: its *reading*, which holds the source and the pass, and its *code*, which
holds the part of that pass and the record's number there. An entry of held records is those two numbers for
each, with the first negative where a stage lets go of the record. Many records of one reading and
part are just their numbers, as the origins have them, and the key's label says the rest.

An inner dataset's items count as the records of its `interleave`, with the dataset's number as their part.
Where a stage takes or lets go of only some tokens of a record, it adds an entry of *cuts* that says which.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raydata_stats.stats.origins import RECORD_BITS, SPAN_BITS, Origin, Origins, Reading
from raydata_stats.stats.run_length import Numbers, as_array, running_total

_OP_BITS = 12
_WORTH_A_KEY = 512  # records
_RECORD_MASK = (1 << RECORD_BITS) - 1
_PART_BITS = 62 - RECORD_BITS
_PASS_BITS = 44  # of a reading. Above them are those of the part's bits for which the code has no room
_PART_MASK, _PASS_MASK = (1 << _PART_BITS) - 1, (1 << _PASS_BITS) - 1
COUNT_BITS = 35
"""An entry of an inner dataset is its number, above so many bits that count its items used."""
ENDED = (1 << COUNT_BITS) - 1
NUMBER_MASK = (1 << 62 - COUNT_BITS) - 1


class Record(NamedTuple):
    op: int
    """The id of its source, or of the `interleave` or `flat_map` whose inner dataset read it."""
    repeat: int
    """The pass of the `repeat` after that op."""
    part: int
    number: int

    @classmethod
    def of(cls, origin: Origin) -> "Record":
        reading, code = _numbers(origin.reading)
        return cls.decoded(reading, code | origin.record)

    @classmethod
    def decoded(cls, reading: int, code: int) -> "Record":
        repeat, op = divmod(reading - 1 & _PASS_MASK, 1 << _OP_BITS)
        return cls(op, repeat, reading >> _PASS_BITS << _PART_BITS | code >> RECORD_BITS, code & _RECORD_MASK)


def parts_by_pass(rows: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """By op and pass, the parts of the records whose two numbers begin these rows."""
    readings, found = np.abs(rows[:, 0]), {}
    parts, passes = readings >> _PASS_BITS << _PART_BITS | rows[:, 1] >> RECORD_BITS, readings & _PASS_MASK
    order = passes.argsort(kind="stable")
    for some in np.split(order, np.diff(passes[order]).nonzero()[0] + 1) if len(order) else ():
        found[Record.decoded(int(passes[some[0]]), 0)[:2]] = parts[some]
    return found


def repeat_in(path: tuple[int, ...]) -> int:
    return path[1] if len(path) > 1 else 0


def _numbers(reading: Reading) -> tuple[int, int]:
    if reading.inner:
        op, repeat, part = reading.inner
    else:
        source, inner, _ = reading.source.partition("/")
        path, part = (reading.path[:-1], reading.path[-1]) if inner else (reading.path, reading.file)
        op, repeat = int(source), repeat_in(path)
    return (part >> _PART_BITS << _PASS_BITS | repeat << _OP_BITS | op) + 1, (
        part & _PART_MASK
    ) << RECORD_BITS


def entries_of(origins: Origins, sign: int = 1) -> np.ndarray:
    """A row of two numbers for each member."""
    codes, table = as_array(origins.codes), np.array(list(map(_numbers, origins.readings)))
    table[:, 0] *= sign
    rows = np.empty((len(codes), 2), np.int64)
    if len(table) == 1:
        rows[:, 0] = table[0, 0]
        np.add(codes, table[0, 1], out=rows[:, 1])
    else:
        table.take(codes >> RECORD_BITS, 0, out=rows)
        rows[:, 1] += codes & _RECORD_MASK
    return rows


def held_entry(origins: Origins, sign: int) -> tuple[str, Numbers, np.ndarray | None]:
    """A label, values and offsets which say that a stage takes (1) or lets go of (-1) each item's members."""
    if len(origins.readings) > 1 or len(origins.codes) < _WORTH_A_KEY:
        return f"{sign}", entries_of(origins, sign).ravel(), origins.bounds() * 2
    reading, part = _numbers(origins.readings[0])
    return f"{sign} {reading} {part}", origins.codes, origins.offsets


def cut_entry(origins: Origins, spans: np.ndarray, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and offsets: for each member that is split, its two numbers and its span."""
    is_split = spans != 0
    rows = np.column_stack([entries_of(origins, sign), spans])[is_split]
    return rows.ravel(), running_total(is_split)[origins.bounds()] * 3


def with_cuts(cuts: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adds entries to `cuts`. Also returns the entries of held records that go with them.

    A row of `cuts` is a record's two numbers, a token, and by how much the stages that hold the record
    become more from that token on. So a record counts as held only where its first token is.
    """
    signed, codes, spans = entries.reshape(-1, 3).T
    (starts, stops), signs = np.divmod(spans, 1 << SPAN_BITS), np.sign(signed)
    sides = [np.stack([signed * signs, codes, *side], 1) for side in ((starts, signs), (stops, -signs))]
    rows = np.concatenate([cuts, *sides])
    rows = rows[rows[:, 2] > 0]
    rows = rows[np.lexsort(rows[:, 2::-1].T)]
    kept, nets = _nets(np.count_nonzero(np.diff(rows[:, :3], axis=0), 1) > 0, rows[:, 3])
    return np.column_stack([rows[kept, :3], nets]), np.stack([-signed, codes], 1)[starts > 0].ravel()


def still_held(entries: Iterable[tuple[str, Numbers]]) -> np.ndarray:
    """What labels and values add up to, as two numbers for each record, sorted."""
    rows, by_part = list[np.ndarray](), dict[tuple[int, ...], tuple[list[np.ndarray], ...]]()
    for label, values in entries:
        sign, *place = map(int, label.split())
        (by_part.setdefault(tuple(place), ([], []))[sign < 0] if place else rows).append(as_array(values))
    for (reading, part), sides in by_part.items():
        taken, released = (np.concatenate([np.zeros(0, np.int64), *side]) for side in sides)
        if len(taken) and len(released):
            low, high = min(taken.min(), released.min()), max(taken.max(), released.max()) + 1
            if high - low < 4 * (len(taken) + len(released)):  # counting is quicker than sorting
                nets = np.bincount(taken - low, minlength=high - low)
                nets -= np.bincount(released - low, minlength=high - low)
                more, fewer = (nets > 0).nonzero()[0], (nets < 0).nonzero()[0]
                taken, released = more.repeat(nets[more]) + low, fewer.repeat(-nets[fewer]) + low
        for signed, records in (reading, taken), (-reading, released):
            rows.append(np.stack([np.full(len(records), signed), records + part], 1).ravel())
    return _cancelled(np.concatenate(rows))


def _cancelled(entries: Numbers) -> np.ndarray:
    """The entries of held records, sorted, without the pairs that take and let go of one record."""
    signed, codes = as_array(entries).reshape(-1, 2).T
    if not len(codes):
        return np.zeros(0, np.int64)
    columns = [np.abs(signed), codes >> RECORD_BITS, codes & _RECORD_MASK]
    lows = [int(column.min()) for column in columns]
    widths = [(int(column.max()) - low).bit_length() for column, low in zip(columns, lows, strict=True)]
    if sum(widths) < 63:  # sorting numbers is many times quicker than finding their order
        keys = np.zeros(len(codes), np.int64)
        for column, low, width in zip(columns, lows, widths, strict=True):
            if width:
                keys <<= width
                keys += column
                keys -= low
        keys <<= 1
        keys += signed > 0
        keys.sort()
        signs, keys = (keys & 1) * 2 - 1, keys >> 1
        kept, nets = _nets(keys[1:] != keys[:-1], signs)
        keys = keys[kept]
        for index in 2, 1, 0:
            columns[index], keys = (keys & (1 << widths[index]) - 1) + lows[index], keys >> widths[index]
        readings, codes = columns[0], columns[1] << RECORD_BITS | columns[2]
    else:
        order = np.lexsort([codes, columns[0]])
        readings, codes = columns[0][order], codes[order]
        kept, nets = _nets((np.diff(readings) != 0) | (np.diff(codes) != 0), np.sign(signed[order]))
        readings, codes = readings[kept], codes[kept]
    return np.stack([readings * np.sign(nets), codes], 1).repeat(np.abs(nets), 0).ravel()


def _nets(differs: np.ndarray, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal records ends whose signs do not add up to 0, and what they add up to."""
    (ends,) = np.append(differs, True).nonzero()
    nets = np.diff(signs.cumsum()[ends], prepend=0)
    (kept,) = nets.nonzero()
    return ends[kept], nets[kept]


def furthest(entries: Numbers) -> np.ndarray:
    """Of the entries of inner datasets, each dataset's last."""
    values = np.sort(as_array(entries))
    return values[np.append(np.diff(values >> COUNT_BITS) != 0, True)]
