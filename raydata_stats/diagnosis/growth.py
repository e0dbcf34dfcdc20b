"""Finding the processes whose memory keeps growing."""

from typing import NamedTuple

import numpy as np

from raydata_stats.stats.telemetry import RunStats, StageStats
from raydata_stats.stats.traits import Trait

_SHORTEST_RUN = 3.0
_LEAST_BYTES, _LEAST_SHARE = 20e6, 0.1


class Growth(NamedTuple):
    stages: list[StageStats]
    """The stages that share the memory."""
    first: float
    last: float
    seconds: float


def growing(run: RunStats) -> list[Growth]:
    """Memory that rose in each of the run's last three quarters, with no cache or new workers to blame."""
    by_owner: dict[str, list[StageStats]] = {}
    for stage in run.stages:
        by_owner.setdefault(stage.memory_owner, []).append(stage)
    found = []
    for owner, stages in by_owner.items():
        points = [
            (each.wall, each.memory[owner])
            for each in run.points
            if each.delivered and each.memory.get(owner)
        ]
        is_meant = any(
            Trait.CACHES in stage.traits or (stage.autotuned and stage.workers) for stage in stages
        )
        working = [stage for stage in stages if not stage.prefetches]
        if is_meant or not working or len(points) < 4 or points[-1][0] - points[0][0] < _SHORTEST_RUN:
            continue
        times = np.linspace(points[0][0], points[-1][0], 5)[1:]
        sizes = np.interp(times, [wall for wall, _ in points], [size for _, size in points])
        grown = sizes[-1] - sizes[0]
        if grown >= max(_LEAST_BYTES, _LEAST_SHARE * sizes[0]) and (np.diff(sizes) > grown / 10).all():
            found.append(Growth(working, float(sizes[0]), float(sizes[-1]), float(times[-1] - times[0])))
    return found
