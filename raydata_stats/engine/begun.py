"""What is left of the records that had been delivered in part, in an epoch that goes on from other ranks."""

import functools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from raydata_stats.engine.epoch import EpochContext, carried_fact, carried_name, carried_plain
from raydata_stats.stats.origins import RECORD_BITS, Origin
from raydata_stats.stats.undelivered import Record

TO_THE_END = (1 << RECORD_BITS) - 1
_BEGUN = "begun"


class Rest(NamedTuple):
    """Some of the pieces that a record is split into: tokens in `pack`, or an inner dataset's items."""

    pieces: tuple[range, ...] = (range(TO_THE_END),)
    inside: Mapping[int, "Rest"] = {}
    """The rests of the pieces that a later stage has split again, by their places among `pieces`."""

    @classmethod
    def of(cls, pieces: Iterable[range], inside: Mapping[int, "Rest"]) -> "Rest":
        """Joins neighbouring ranges, and leaves whole pieces out of `inside`."""
        joined = list[range]()
        for each in filter(None, pieces):
            start = joined.pop().start if joined and joined[-1].stop == each.start else each.start
            joined.append(range(start, each.stop))
        return cls(tuple(joined), {place: rest for place, rest in inside.items() if rest != WHOLE})

    def within(self, earlier: "Rest") -> "Rest":
        """The same rest, if its pieces were numbered among those that `earlier` had left."""
        firsts, places = _firsts(earlier.pieces), _firsts(self.pieces)
        starts, inside = [each.start for each in self.pieces], dict(self.inside)
        for number, rest in earlier.inside.items():
            if (at := bisect_right(starts, number) - 1) >= 0 and number in self.pieces[at]:
                place = places[at] + number - starts[at]
                inside[place] = inside.get(place, WHOLE).within(rest)

        def pieces() -> Iterator[range]:
            for own in self.pieces:
                for at in range(bisect_right(firsts, own.start) - 1, len(earlier.pieces)):
                    if firsts[at] >= own.stop:
                        break
                    yield earlier.pieces[at][max(own.start - firsts[at], 0) : own.stop - firsts[at]]

        return Rest.of(pieces(), inside)

    def to_plain(self) -> list[Any]:
        """The distances between the ranges' bounds, and then a pair for each rest inside."""
        bounds = [at for each in self.pieces for at in (each.start, each.stop) if at != TO_THE_END]
        return [*_differences(bounds), *([place, rest.to_plain()] for place, rest in self.inside.items())]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Rest":
        bounds = [*accumulate(each for each in plain if isinstance(each, int)), TO_THE_END]
        inside = {each[0]: cls.from_plain(each[1]) for each in plain if not isinstance(each, int)}
        return cls(tuple(map(range, bounds[::2], bounds[1::2])), inside)


WHOLE = Rest()


def _firsts(pieces: Sequence[range]) -> list[int]:
    return [0, *accumulate(map(len, pieces))]


def _differences(numbers: Sequence[int]) -> list[int]:
    return [number - before for number, before in zip(numbers, [0, *numbers], strict=False)]


def begun_fact(epoch: int, rests: Mapping[Record, Rest]) -> dict[str, str]:
    parts = [(place, list(records)) for place, records in groupby(sorted(rests), lambda record: record[:3])]
    plain = [
        (place, _differences([each.number for each in records]), [rests[each].to_plain() for each in records])
        for place, records in parts
    ]
    return carried_fact(_BEGUN, (epoch,), plain) if plain else {}


def begun_in(epoch_context: EpochContext) -> Mapping[Record, Rest]:
    """The reverse of `begun_fact`."""
    fact = epoch_context.facts.get(carried_name(_BEGUN, epoch_context.path[:1]))
    return _parsed(fact) if fact else {}


@functools.lru_cache(1)  # each pass of a `repeat` asks again
def _parsed(fact: str) -> Mapping[Record, Rest]:
    return {
        Record(op, repeat, part, number): Rest.from_plain(rest)
        for (op, repeat, part), numbers, rests in carried_plain(fact)
        for number, rest in zip(accumulate(numbers), rests, strict=True)
    }


def address_of(origin: Origin) -> tuple[int, ...]:
    """A record, followed by the place of a piece in each inner dataset on the way to this element."""
    return (*origin.reading.begun, origin.record) if origin.reading.begun else Record.of(origin)


def rest_of(members: Sequence[Origin], begun: Mapping[Record, Rest]) -> Rest:
    if not begun or not members:
        return WHOLE
    address = address_of(members[0])
    rest = begun.get(Record(*address[:4]), WHOLE)
    for place in address[4:]:
        rest = rest.inside.get(place, WHOLE)
    return rest
