"""Telling a step from a far longer time between two batches, such as a checkpoint or compiling."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

STEP, STARTUP, OTHER = "stepping", "startup", "paused"
"""What the time between two batches was. The values are fields of `ConsumerStats`."""

_SHORTEST = 0.1  # seconds; anything shorter is a step
FAR_LONGER = 4  # times the neighbours' 90th percentile
_NEIGHBOURS = 512  # on each side, which spans several rounds of any gradient accumulation
_FIRST_FEW = 5  # steps, which may each compile


@dataclass
class Suspect:
    """A long time between two batches, which is judged for good once the steps after it are known."""

    index: int
    seconds: float
    earlier_seconds: float
    """The sum of all earlier steps."""
    samples: list[Any] = field(default_factory=list)
    batches: int = 1
    """The steps that the time holds, where only samples tell when a step ends."""


class LongSteps:
    """The latest steps that followed one loader's batches."""

    def __init__(self) -> None:
        self.suspects: list[Suspect] = []
        self._latest = np.empty(0)
        self._count, self._seconds = 0, 0.0

    def add(self, steps: np.ndarray) -> dict[int, Suspect]:
        """Returns the suspects among `steps`, by their place there. The others are ordinary steps."""
        known, found = len(self._latest), {}
        self._latest = np.concatenate([self._latest, steps])
        for place in np.flatnonzero(steps >= _SHORTEST).tolist():
            before = self._latest[max(known + place - _NEIGHBOURS, 0) : known + place]
            if not len(before) or _is_far_longer(steps[place], before):
                earlier = self._seconds + float(steps[:place].sum())
                found[place] = Suspect(self._count + place, steps.item(place), earlier)
        self._count, self._seconds = self._count + len(steps), self._seconds + float(steps.sum())
        self.suspects += found.values()
        return found

    def take_settled(self, asynchronous: bool) -> list[tuple[Suspect, str]]:
        """The suspects whose neighbours are all known, each with `STEP`, `STARTUP` or `OTHER`."""
        settled = [each for each in self.suspects if each.index + _NEIGHBOURS < self._count]
        judged = [(each, self.judged(each, asynchronous)) for each in settled]
        del self.suspects[: len(settled)]
        self._latest = self._latest[-2 * _NEIGHBOURS - 1 :].copy()
        return judged

    def judged(self, suspect: Suspect, asynchronous: bool) -> str:
        """`asynchronous` says that a device works on, so that a step may wait for many earlier steps."""
        place = suspect.index - (self._count - len(self._latest))
        before, after = self._latest[max(place - _NEIGHBOURS, 0) : place], self._latest[place + 1 :]
        others = np.concatenate([before, after[:_NEIGHBOURS]])
        if not len(others) or not _is_far_longer(suspect.seconds, others):
            return STEP
        is_first = suspect.earlier_seconds < 0.02 * suspect.seconds
        alike = others[others > suspect.seconds / (2 if is_first else 3)]
        if len(alike) >= 2 and (asynchronous or alike.sum() > 0.9 * others.sum()):
            return STEP  # the loop takes many batches, and then does the work of them all
        return STARTUP if is_first or suspect.index < _FIRST_FEW else OTHER


def _is_far_longer(seconds: float, neighbours: np.ndarray) -> bool:
    rank = int(0.9 * (len(neighbours) - 1))
    return bool(seconds > FAR_LONGER * np.partition(neighbours, rank)[rank])
