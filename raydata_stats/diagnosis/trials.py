"""Which settings of a DataLoader `tune` tries, and which one it chooses."""

import math
from collections.abc import Generator
from typing import NamedTuple

NEAR_BEST = 0.95
_WORKERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_GAIN = 1.03  # that is more than noise
_CLEAR_GAIN = 1.25


class Setting(NamedTuple):
    """The least comes first in order."""

    num_workers: int
    prefetch_factor: int = 2
    persistent_workers: bool = False


class Trial(NamedTuple):
    setting: Setting
    rate: float
    """Batches a second, over a whole pass with its start."""
    memory: int
    start_share: float
    """The part of a pass that goes to waiting for its first batch."""


def chosen(trials: list[Trial]) -> Trial:
    """The least setting within 5% of the best."""
    best = max(trial.rate for trial in trials)
    return min(trial for trial in trials if trial.rate >= NEAR_BEST * best)


def settings(
    present: Setting, most_workers: int, top_rate: float, at_once: int
) -> Generator[Setting, Trial | None, None]:
    """Is sent each setting's trial, or None if that setting would not fit in memory.

    `top_rate` is the rate with no input cost, and `at_once` the batches that the loop takes for one step.
    """
    trials: dict[Setting, Trial | None] = {}

    def best() -> float:
        return max((trial.rate for trial in trials.values() if trial), default=0.0)

    def tried(setting: Setting) -> Generator[Setting, Trial | None, Trial | None]:
        if setting not in trials:
            trials[setting] = yield setting
        return trials[setting]

    yield from tried(present)
    yield from tried(Setting(0))
    stalled, reached = 0, trials[Setting(0)].rate if trials[Setting(0)] else 0.0  # type: ignore[union-attr]
    must_last = False  # more workers take still longer to start, and so do their trials
    for workers in (count for count in _WORKERS if count <= most_workers):
        if reached * _GAIN >= top_rate or stalled == 2:
            break
        usual = Setting(workers, persistent_workers=must_last)
        whole_step = usual._replace(prefetch_factor=max(math.ceil(at_once / workers), 2))  # if memory allows
        if not (trial := (yield from tried(whole_step)) or (yield from tried(usual))):
            break
        rate = trial.rate
        if trial.start_share > 1 - NEAR_BEST:
            lasting = yield from tried(trial.setting._replace(persistent_workers=True))
            rate = max(rate, lasting.rate if lasting else 0.0)
            must_last |= rate > _CLEAR_GAIN * trial.rate
        stalled, reached = stalled + 1 if rate < _GAIN * reached else 0, max(reached, rate)
    while (
        least := chosen(list(filter(None, trials.values()))).setting
    ).num_workers and best() < NEAR_BEST * top_rate:
        before = best()
        yield from tried(least._replace(prefetch_factor=4 * least.prefetch_factor))
        if best() < before / NEAR_BEST:
            break


def spelled(setting: Setting, present: Setting | None = None) -> str:
    """As arguments of a DataLoader: `num_workers`, and any other that is not its default or is to change."""
    usual = Setting(-1), present or Setting(-1)
    arguments = zip(Setting._fields, setting, *usual, strict=True)
    return ", ".join(f"{name}={value}" for name, value, *others in arguments if {*others} != {value})
