"""What an aggregator knew at one moment."""

from dataclasses import dataclass, field

from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import RunStats, StageStats


@dataclass
class Snapshot:
    """Exact totals under the Summary's names, and the telemetry of each loader on each rank."""

    histograms: dict[str, Histogram] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    counters: dict[str, dict[str, float]] = field(default_factory=dict)
    runs: list[RunStats] = field(default_factory=list)
    """In the order in which they began."""
    tags: list[str] = field(default_factory=list)
    """Every tag in the aggregator, also those that this snapshot leaves out."""
    gaps: list[str] = field(default_factory=list)
    """A sentence for each reason why these figures may be incomplete."""
    evicted_tags: int = 0
    tag: str | None = None
    """The tag that was asked for, if the snapshot holds only one."""

    @property
    def stages(self) -> list[StageStats]:
        return [stage for run in self.runs for stage in run.stages]
