"""Twenty pairs of runs of one pipeline, and twenty in which the second takes a quarter longer."""

import random
import time
from collections.abc import Callable

import raydata_stats as rs
from benchmarks.figures import target
from benchmarks.truth.lines import python_loop
from raydata_stats.diagnosis.comparison import compared
from raydata_stats.diagnosis.job import Job
from raydata_stats.diagnosis.verdict import Verdict

_PAIRS = 20


def _requests(scale: float) -> None:
    time.sleep(scale * random.uniform(0.002, 0.012))


def _computing(scale: float) -> None:
    """Its runs take seconds, since in any one second a shared machine may be 15% slower than in the next."""
    for _ in range(round(80 * scale)):
        python_loop("")


def _judged(work: Callable[[float], None], scale: float) -> list[Verdict]:
    options = rs.Options()
    options.placement, options.experimental_stats.aggregator = (
        "local",
        (stats := rs.StatsAggregator(in_process=True)),
    )
    list(rs.Dataset.range(256).map(lambda _: work(scale)).batch(4).with_options(options))
    return Job(stats.snapshot()).verdicts


def run() -> None:
    for work in (_requests, _computing):
        same = slower = 0
        for _ in range(_PAIRS):
            again, before, slow = _judged(work, 1), _judged(work, 1), _judged(work, 1.25)
            same += compared(before, again)[0].fails(0.1)
            slower += compared(before, slow)[0].fails(0.1)
        name = work.__name__.strip("_")
        target(f"{name}: the same pipeline fails at most once in 20", f"{same} of {_PAIRS}", same <= 1)
        target(f"{name}: one that is 25% slower fails 19 times", f"{slower} of {_PAIRS}", slower >= 19)
