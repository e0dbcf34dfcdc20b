"""Finds the statistics that a NAME on the command line stands for."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.api.aggregator import StatsAggregator
from raydata_stats.errors import NotFoundError
from raydata_stats.locations import shown
from raydata_stats.stats.snapshot import Snapshot


@dataclass
class SnapshotReader:
    """An aggregator on a running Ray, or the state that one saved."""

    name: str
    address: str | None = None
    tag: str | None = None
    rank: int | None = None

    @property
    def title(self) -> str:
        return shown(self.name)

    def latest(self) -> Snapshot:
        if "://" in self.name or os.path.isabs(self.name):
            return read_snapshot(self.name, self.tag, self.rank)
        if os.path.exists(self.name):
            with suppress(NotFoundError):  # a folder that merely shares an aggregator's name
                return read_snapshot(self.name, self.tag, self.rank)
        try:
            return self.aggregator().snapshot(self.tag, self.rank)
        except NotFoundError as error:
            if "/" in self.name or "." in self.name:
                raise NotFoundError(f"There is no saved state at {self.title}. {error}") from None
            raise

    def read_once(self) -> Snapshot:
        """The latest snapshot. A tag or rank that is not in it is an error, since nobody waits for it."""
        snapshot = self.latest()
        if self.tag is not None and self.tag not in snapshot.tags:
            known = ", ".join(map(repr, snapshot.tags)) or "none"
            raise NotFoundError(f"{self.title} has no tag {self.tag!r}. Its tags: {known}.")
        if self.rank is not None and not snapshot.runs:
            ranks = sorted(
                {run.rank for run in replace(self, rank=None).latest().runs if run.rank is not None}
            )
            known = ", ".join(map(str, ranks)) or "none"
            raise NotFoundError(f"{self.title} has no rank {self.rank}. Its ranks: {known}.")
        return snapshot

    def aggregator(self) -> StatsAggregator:
        from raydata_stats.actors.cluster.start import join_ray  # reading a file needs no Ray

        join_ray(self.address)
        return StatsAggregator._existing(self.name)
