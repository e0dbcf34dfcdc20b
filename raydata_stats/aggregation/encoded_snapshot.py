"""A snapshot on its way out of an aggregator. Whoever asked for it decodes the telemetry."""

import json
from dataclasses import dataclass
from typing import Any

from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats
from raydata_stats.stats.totals import Totals


@dataclass
class EncodedSnapshot:
    totals: Totals
    runs: list[str]
    """For each tag and rank, a list of `RunStats` as text."""
    tags: list[str]
    gaps: list[str]
    evicted_tags: int
    tag: str | None

    def snapshot(self, points: bool = True) -> Snapshot:
        """The runs' points in time take most of the decoding, so a reader that ignores them can say so."""
        left_out: dict[str, Any] = {} if points else {"points": []}
        return Snapshot(
            histograms=self.totals.histograms,
            scalars=self.totals.scalars,
            counters=self.totals.counters,
            runs=[RunStats.from_plain(run | left_out) for text in self.runs for run in json.loads(text)],
            tags=self.tags,
            gaps=self.gaps,
            evicted_tags=self.evicted_tags,
            tag=self.tag,
        )

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"totals": self.totals.to_plain()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "EncodedSnapshot":
        fields: dict[str, Any] = plain | {"totals": Totals.from_plain(plain["totals"])}
        return cls(**fields)
