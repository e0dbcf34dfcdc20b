"""Committed statistics, under the names that the Summary shows."""

from dataclasses import dataclass, field
from typing import Any

from raydata_stats.stats.histogram import Histogram


@dataclass
class Totals:
    histograms: dict[str, Histogram] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    counters: dict[str, dict[str, float]] = field(default_factory=dict)
    tallies: set[str] = field(default_factory=set)
    """The scalars that are running counts, and so add across ranks."""

    def histogram(self, name: str) -> Histogram:
        if name not in self.histograms:
            self.histograms[name] = Histogram()
        return self.histograms[name]

    def increment(self, name: str, label: str, value: float) -> None:
        labels = self.counters.setdefault(name, {})
        total = labels.get(label, 0) + value
        labels[label] = int(total) if float(total).is_integer() else total

    def merge(self, later: "Totals") -> None:
        """Adds histograms and counters; the scalars of `later` win."""
        for name, histogram in later.histograms.items():
            self.histogram(name).merge(histogram)
        for name, labels in later.counters.items():
            for label, value in labels.items():
                self.increment(name, label, value)
        self.scalars.update(later.scalars)
        self.tallies |= later.tallies

    def __len__(self) -> int:
        """The number of statistics: histograms, scalars and counter labels."""
        return len(self.histograms) + len(self.scalars) + sum(map(len, self.counters.values()))

    def to_plain(self) -> dict[str, Any]:
        return {
            "histograms": {name: histogram.to_plain() for name, histogram in self.histograms.items()},
            "scalars": dict(self.scalars),
            "counters": {name: dict(labels) for name, labels in self.counters.items()},
            "tallies": sorted(self.tallies),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Totals":
        return cls(
            {name: Histogram.from_plain(histogram) for name, histogram in plain["histograms"].items()},
            dict(plain["scalars"]),
            {name: dict(labels) for name, labels in plain["counters"].items()},
            set(plain["tallies"]),
        )


def tagged(tag: str, name: str, delimiter: str = "_") -> str:
    return f"{tag}{delimiter}{name}" if tag else name


def counter_name(counter_prefix: str, tagged_name: str) -> str:
    return f"{counter_prefix or '/tensorflow'}/{tagged_name}"
