"""The CPU time that an aggregator and a latency probe on every edge add.

Single passes with and without them take turns on the same actors. Two sets of processes would differ by more
than is being measured. The aggregator's process counts only towards the passes that use it.
"""

import time
from statistics import median

from benchmarks import ours
from benchmarks.figures import figure, spread, target
from benchmarks.isolation import Isolated, family
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import drain, in_turns
from benchmarks.workloads import WORKLOADS, Pipeline, Workload

NAMES = ("image", "table", "parquet", "arrays")
_JUDGED = ("image", "table")
_ROUND_SECONDS = 6.0
_SETTLING_SECONDS = 0.01  # for the actors to end their leases


def _cpu_of_a_pass(pipeline: Pipeline, pids: list[int]) -> float:
    def cpu() -> float:
        """psutil counts in steps of 10 ms. These are the ids of Linux's exact clocks."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    before = cpu()
    drain(pipeline())
    time.sleep(_SETTLING_SECONDS)
    return cpu() - before


def _pairs(workload: Workload, placement: str, rounds: int) -> list[tuple[float, float]]:
    """For each round, the CPU time of a mean pass without statistics and with them."""
    bare, measured = (ours.pipeline(workload, placement, on) for on in (False, True))
    for pipeline in (bare, measured) * 2:
        began = time.perf_counter()
        drain(pipeline())
    passes = 2 * max(round(_ROUND_SECONDS / 4 / (time.perf_counter() - began)), 1)
    processes = family()
    everyone = [process.pid for process in processes]
    others = [process.pid for process in processes if "ray::Aggregator" not in "".join(process.cmdline())]
    turns = {False: lambda: _cpu_of_a_pass(bare, others), True: lambda: _cpu_of_a_pass(measured, everyone)}
    results = [in_turns(turns, passes) for _ in range(rounds)]
    return [(sum(each[False]) / passes, sum(each[True]) / passes) for each in results]


def run(settings: Settings) -> None:
    for name in settings.chosen(*NAMES):
        with Isolated() as process:
            workload = WORKLOADS[name].scaled(settings.scale)
            pairs = process.call(_pairs, workload, settings.placement, settings.rounds)
        extra = [100 * (on / off - 1) for off, on in pairs]
        added, whole = median(on - off for off, on in pairs), median(off for off, _ in pairs)
        found = f"{spread(extra)} percent; {figure(1000 * added)} ms on a pass of {figure(1000 * whole)} ms"
        if name in _JUDGED:
            target(
                f"{name}, {settings.placement}, statistics cost at most 3% of CPU time",
                found,
                median(extra) <= 3,
            )
        else:
            print(f"{'':8}{name}, {settings.placement}, statistics cost {found}", flush=True)
