"""Choosing which of a loader's waits, and of its stages' tasks, are kept for the trace."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np

from raydata_stats.stats.spans import Spans, Task, Wait
from raydata_stats.stats.telemetry import TO_DATE, StageStats

_AT_EACH_END = 64  # waits
_STALLS, _AROUND = 4, 8  # the longest waits that are kept, and the waits on each side of each
_MOST_TASKS = 300  # of one stage


class SpanKeeper:
    _names = ("batch", "batch", "iter", "end", "error")  # by `lane`'s kinds of wait

    def __init__(self) -> None:
        self._count = 0
        self._waits: dict[int, Wait] = {}
        self._stalls: list[tuple[float, int]] = []
        self._tasks: dict[str, set[Task]] = {}

    def add_waits(
        self, starts: np.ndarray, stops: np.ndarray, kinds: np.ndarray, may_stall: np.ndarray
    ) -> None:
        """Adds the waits that have ended since the last call, in order."""
        first, self._count = self._count, self._count + len(starts)
        seconds = (stops - starts) * may_stall
        for _ in range(min(_STALLS, len(starts))):
            if not seconds[place := int(seconds.argmax())]:
                break
            self._stalls.append((seconds.item(place), first + place))
            seconds[max(place - _AROUND, 0) : place + _AROUND] = 0
        self._stalls = sorted(self._stalls, reverse=True)[:_STALLS]
        wanted = {*range(_AT_EACH_END), *range(self._count - _AT_EACH_END, self._count)}
        wanted.update(*(range(number - _AROUND, number + _AROUND + 1) for _, number in self._stalls))
        self._waits = {number: wait for number, wait in self._waits.items() if number in wanted}
        for number in (each for each in wanted if first <= each < self._count):
            start, stop = starts.item(number - first) + TO_DATE, stops.item(number - first) + TO_DATE
            self._waits[number] = Wait(number, start, stop, self._names[kinds[number - first]])

    def add_tasks(self, stages: list[StageStats]) -> None:
        for stage in (each for each in stages if each.tasks):
            self._tasks.setdefault(stage.name, set()).update(map(tuple, stage.tasks))

    def spans(self) -> Spans:
        """Forgets the tasks that lie where the waits have been left out."""
        waits = sorted(self._waits.values())
        holes = [(one.stop, other.start) for one, other in pairwise(waits) if other.number > one.number + 1]
        ends = [stop for _, stop in holes]

        def is_in_hole(task: Task) -> bool:
            place = bisect_left(ends, task[0] + task[1])
            return place < len(holes) and task[0] > holes[place][0]

        for name, tasks in self._tasks.items():
            kept = sorted((task for task in tasks if not is_in_hole(task)), key=lambda task: -task[1])
            self._tasks[name] = set(kept[:_MOST_TASKS])
        stalls = [number for _, number in self._stalls]
        return Spans(waits, stalls, {name: sorted(tasks) for name, tasks in self._tasks.items()})
