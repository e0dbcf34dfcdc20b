"""A loader's figures over time, for the charts and for the verdict on the last minute."""

import numpy as np

from raydata_stats.stats.telemetry import ConsumerStats, StageStats, TimelinePoint

MOST_POINTS = 100


class Points:
    """The points span the whole run, and lie further apart the older they are."""

    def __init__(self) -> None:
        self.points: list[TimelinePoint] = []
        self._filled: dict[str, tuple[float, int]] = {}
        self._memory: dict[str, int] = {}

    def add(self, wall: float, loop: ConsumerStats, open_wait: float, stages: list[StageStats]) -> None:
        """If the stages report no memory, the point repeats the memory of the point before."""
        if self.points and wall <= self.points[-1].wall:
            return
        self._memory = {stage.memory_owner: stage.memory for stage in stages if stage.memory} or self._memory
        point = TimelinePoint(wall, loop.delivered, loop.waiting, loop.stepping, {}, self._memory, open_wait)
        for stage in stages:
            fill, taken = self._filled.get(stage.name, (0.0, 0))
            if stage.capacity and stage.elements_out != taken:
                if stage.elements_out > taken:
                    point.fill[stage.name] = min(
                        max(stage.fill - fill, 0) / (stage.elements_out - taken), 1.0
                    )
                self._filled[stage.name] = stage.fill, stage.elements_out
        self.points.append(point)
        if len(self.points) > MOST_POINTS:
            walls = np.array([each.wall for each in self.points])
            hole_for_its_age = (walls[2:] - walls[:-2]) / (wall - walls[1:-1]) ** 0.75
            del self.points[1 + int(hole_for_its_age.argmin())]
