"""Naming the samples that a stage is slow or stuck on."""

import time
from collections.abc import Callable

import numpy as np

from raydata_stats.engine.calls.caller import QUICK_CALL
from raydata_stats.engine.measuring.meter import Meter
from raydata_stats.stats.origins import Origins
from raydata_stats.stats.run_length import Numbers, RunLength
from raydata_stats.stats.telemetry import MOST_SLOW_CALLS, SlowCall

OriginsAt = Callable[[int, int], Origins | None]
"""Takes the position of a first call and a number of calls. Gives the origins of those calls' elements."""


def named(origins_at: OriginsAt, calls: range | None) -> str:
    """The sample of one of these calls."""
    origins = origins_at(calls.start, len(calls)) if calls else None
    return "one of " * (len(calls) > 1) + origins.described() if calls and origins else ""


def count_slow_calls(
    meter: Meter, cost: Numbers, first: int, origins_at: OriginsAt, in_bulk: bool, ended: float = 0.0
) -> None:
    """Notes the slowest of a task's calls. Quick calls are timed in runs, so any in a run may be slow.

    `ended` is when the task ended, in seconds since 1970, if that was not just now.
    """
    if isinstance(cost, RunLength):
        slow = [
            each * count
            for each, count in zip(cost.firsts, cost.lengths(), strict=True)
            if each >= QUICK_CALL
        ]
        if not slow or not meter.is_slow(max(slow)):  # as for most chunks, so this check does without NumPy
            return
        each, ends = np.array(cost.firsts), np.array(cost.ends)
    else:
        ends = np.concatenate([(cost[1:] != cost[:-1]).nonzero()[0] + 1, [len(cost)]])
        each = cost[ends - 1] if len(cost) else cost
    if not len(cost) or each.max() < QUICK_CALL:
        return
    counts = ends.copy()
    counts[1:] -= ends[:-1]
    taken = each * counts
    seconds = np.where(each < QUICK_CALL, 0.0, each if in_bulk else taken)
    for run in seconds.argsort()[: -MOST_SLOW_CALLS - 1 : -1].tolist():
        if not seconds[run] or not meter.is_slow(seconds[run]):
            return
        calls = range(first + ends[run] - counts[run], first + ends[run])
        stats = meter.stats
        is_warm_up = calls.start == 0 and not stats.chunks and (stats.workers or not stats.slowest)
        if not is_warm_up and (what := named(origins_at, calls)):
            since = seconds[run] if stats.workers == "coroutines" else taken[run:].sum()
            meter.count_slow_call(SlowCall(float(seconds[run]), (ended or time.time()) - float(since), what))
