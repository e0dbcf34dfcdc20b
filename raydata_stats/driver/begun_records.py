"""What is left of each record that one rank has read and not delivered, however its stages have split it."""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import groupby

from raydata_stats.driver.undelivered import Undelivered
from raydata_stats.engine.begun import TO_THE_END, WHOLE, Rest
from raydata_stats.stats.undelivered import ENDED, Record


def rests_of(undelivered: Undelivered, readers: Collection[int]) -> dict[Record, Rest]:
    """`readers` are the ops that read several files at once, whose inner items are records themselves."""
    counts = Counter(undelivered.held_records())
    rests = dict.fromkeys(counts, WHOLE)
    for (reading, code), cuts in groupby(undelivered.cuts.tolist(), lambda row: row[:2]):
        record = Record.decoded(reading, code)
        holders, start, tokens = counts[record], 0, []
        for *_, stop, change in [*cuts, (TO_THE_END, 0)]:
            tokens += [range(start, stop)] * (holders > 0)
            holders, start = holders + change, stop
        rests[record] = Rest.of(tokens, {})
    items = defaultdict[tuple[int, ...], set[Record]](set)  # by inner dataset
    for record in rests:
        items[record[:3]].add(record)
    for op, repeat in sorted(undelivered.inner, reverse=True):  # a later op splits an earlier op's items
        rows = [] if op in readers else undelivered.inner[op, repeat].tolist()
        for (number, used), members in groupby(rows, lambda row: row[:2]):
            held = sorted(items[op, repeat, number])
            pieces = [range(each.number, each.number + 1) for each in held]
            unread = range(0) if used == ENDED else range(used, TO_THE_END)
            rest = Rest.of([*pieces, unread], dict(enumerate(map(rests.pop, held))))
            for *_, reading, code in members:
                rests[outer := Record.decoded(reading, code)] = rest
                items[outer[:3]].add(outer)
    return rests
