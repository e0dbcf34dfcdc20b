"""The CPU time that an aggregator and a latency probe on every edge add."""

from functools import cache, partial
from statistics import median

from benchmarks import ours
from benchmarks.figures import figure, spread, target
from benchmarks.isolation import Isolated
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import LEAD_IN, drain, in_turns, mean_pass, ratios
from benchmarks.workloads import WORKLOADS, Workload

NAMES = ("image", "table", "parquet", "arrays")
_TURN_SECONDS = 1.5  # each process's CPU time is counted in steps of 10 ms
_pipeline = cache(ours.pipeline)


def _cpu_of_a_pass(workload: Workload, placement: str, statistics: bool) -> float:
    drain(_pipeline(workload.scaled(LEAD_IN), placement, statistics)())
    return mean_pass(_pipeline(workload, placement, statistics), _TURN_SECONDS).cpu


def run(settings: Settings) -> None:
    with Isolated() as bare, Isolated() as measured:
        bare.call(ours.start_ray)  # else, under "local", Ray's idle processes would count as statistics
        for name in settings.chosen(*NAMES):
            workload = WORKLOADS[name].scaled(settings.scale)
            turns = {
                on: partial(process.call, _cpu_of_a_pass, workload, settings.placement, on)
                for on, process in ((False, bare), (True, measured))
            }
            in_turns(turns, 1)  # to warm up
            without, with_them = in_turns(turns, settings.rounds).values()
            extra = [100 * (ratio - 1) for ratio in ratios(with_them, without)]
            times = f"{figure(median(with_them))} s against {figure(median(without))} s"
            claim = f"{name}, {settings.placement}, statistics cost at most 3% of CPU time"
            target(claim, f"{spread(extra)} percent; {times}", median(extra) <= 3)
