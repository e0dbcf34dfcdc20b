"""Totals that can be merged in any order, because each scalar knows when it was written."""

import json
from dataclasses import dataclass, field

from raydata_stats.aggregation.protocol import to_text
from raydata_stats.limits import MAX_STATISTICS
from raydata_stats.stats.totals import Totals


@dataclass
class MergeableTotals:
    totals: Totals = field(default_factory=Totals)
    written: dict[str, int] = field(default_factory=dict)
    """When each scalar's value first reached the aggregator, by the aggregator's clock."""
    refused: int = 0
    """How many times a new statistic was left out, being past the limit."""

    def merge(self, other: "MergeableTotals", stamp: int = 0, limit: float = MAX_STATISTICS) -> None:
        """The scalars of `other` that are not in `other.written` count as written at `stamp`."""
        new = other.totals
        self.refused += other.refused
        if len(self.totals) + len(new) > limit:
            new = self._within_limit(new, limit - len(self.totals))
        scalars = {}
        for name, value in new.scalars.items():
            written = other.written.get(name, stamp)
            if written >= self.written.get(name, 0):
                scalars[name] = value
                if written:
                    self.written[name] = written
        self.totals.merge(Totals(new.histograms, scalars, new.counters, new.tallies))

    def _within_limit(self, new: Totals, room: float) -> Totals:
        def fits(known: bool) -> bool:
            nonlocal room
            if not known:
                room -= 1
                self.refused += room < 0
            return known or room >= 0

        own = self.totals
        kept = Totals(
            {name: value for name, value in new.histograms.items() if fits(name in own.histograms)},
            {name: value for name, value in new.scalars.items() if fits(name in own.scalars)},
        )
        kept.tallies = new.tallies & kept.scalars.keys()
        for name, labels in new.counters.items():
            for label, value in labels.items():
                if fits(label in own.counters.get(name, ())):
                    kept.increment(name, label, value)
        return kept

    def to_text(self) -> str:
        return to_text(self.totals.to_plain() | {"written": self.written, "refused": self.refused})

    @classmethod
    def from_text(cls, text: str) -> "MergeableTotals":
        plain = json.loads(text)
        return cls(Totals.from_plain(plain), plain["written"], plain["refused"])
