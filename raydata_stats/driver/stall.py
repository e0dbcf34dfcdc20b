"""Saying why the loop gets no element."""

import time
from collections.abc import Callable

from raydata_stats.stats.telemetry import StageStats

WARN_SECONDS = 60.0
_STUCK_SECONDS = 1.0


class StallWatch:
    def __init__(
        self,
        stages: Callable[[bool], list[StageStats]],
        rebuilding: Callable[[], bool],
        timeout: float | None,
    ) -> None:
        self.since: float | None = None
        """When the loop's present wait began, or None if the loop is not waiting."""
        self._stages, self._rebuilding = stages, rebuilding
        self._limit = timeout or WARN_SECONDS
        self._warns = not timeout
        self._halfway: tuple[float, dict[str, int]] = (0.0, {})  # a wait's start, and each stage's outputs

    def tick(self) -> str | None:
        """Gives a warning the first time that a wait has lasted too long."""
        if (since := self.since) is None or (waited := time.monotonic() - since) < self._limit / 2:
            return None
        if self._halfway[0] != since:
            self._halfway = since, {stage.name: stage.elements_out for stage in self._stages(True)}
        elif self._warns and waited >= self._limit:
            message = self.describe()
            if self.since == since:
                self._warns = False
                return f"{message} To get an error instead of waiting, set options.timeout."
        return None

    def describe(self) -> str:
        since, before = self._halfway
        if self._rebuilding():
            cause = "its actors are being started again"
        else:
            cause = _cause(self._stages(True), before if since == self.since else {}, self._limit)
        return f"The pipeline has given no element for {self._limit:g} s: {cause}."


def _cause(stages: list[StageStats], before: dict[str, int], waited: float) -> str:
    """`before` has the stages' outputs in the middle of the wait. Each stage comes after its inputs."""
    causes = []
    if replaying := [stage for stage in stages if stage.replaying]:
        causes.append(f"{_located(replaying[-1])} is replaying its input to get back to its position")
    if stuck := [stage for stage in stages if stage.stuck >= min(_STUCK_SECONDS, waited / 2)]:
        parents = {stage.parent for stage in stuck}
        stage = max(stuck, key=lambda stage: (stage.name not in parents, stage.stuck))
        where = f", in {stage.stack[-1]}" if stage.stack else ""
        sample = f", on {stage.stuck_on}" if stage.stuck_on else ""
        causes.append(f"{_located(stage)} has been stuck for {stage.stuck:.1f} s{where}{sample}")
    if causes or not stages:
        return ", and ".join(causes) or "no stage answers"
    moving = {stage.name for stage in stages if stage.elements_out > before.get(stage.name, 0)}
    for stage in stages:
        if stage.name not in moving and moving.intersection([*stage.inputs, *stage.used]):
            return f"{_located(stage)} gets elements and gives none"
    return f"the busiest stage is {_located(max(stages, key=lambda stage: stage.work + stage.warmup))}"


def _located(stage: StageStats) -> str:
    place = [stage.location and f"at {stage.location}", stage.node and f"on {stage.node}"]
    return " ".join(filter(None, [stage.label, *place]))
