"""How the time and the peak memory of a pass follow the size of its input."""

from functools import cache, partial
from statistics import median

import raydata_stats as rs
from benchmarks import inputs, ours
from benchmarks.figures import figure, megabytes, spread, target
from benchmarks.isolation import Isolated
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import drain, in_turns, mean_pass, ratios
from benchmarks.usage import peak_memory
from benchmarks.workloads import WORKLOADS, Pipeline, Workload, eight_megabytes, triple

SHORT_INPUT = {
    "8-byte": Workload("8-byte", 1_000_000, 256),
    "8-MB": Workload("8-MB", 60, 1),
    "parquet": WORKLOADS["parquet"],
    "arrays": WORKLOADS["arrays"],
}


@cache
def _pipeline(workload: Workload, placement: str) -> Pipeline:
    if workload.name in WORKLOADS:
        return ours.pipeline(workload, placement)
    numbers = rs.Dataset.range(workload.size)
    small = workload.name == "8-byte"
    dataset = numbers.map(triple).batch(workload.batch) if small else numbers.map(eight_megabytes)
    dataset = ours.finished(dataset, placement)
    return lambda: dataset


def _one_pass(workload: Workload, placement: str) -> None:
    drain(_pipeline(workload, placement)())


def _seconds_of_a_pass(workload: Workload, placement: str) -> float:
    return mean_pass(_pipeline(workload, placement)).seconds


def _bytes_of(workload: Workload) -> int:
    return sum(array.nbytes for array in inputs.arrays(workload).values())


def _compare(short: Workload, long: Workload, settings: Settings) -> None:
    placement, in_memory = settings.placement, short.name == "arrays"
    if short.name == "parquet":  # written here, so that writing does not count as a pass's memory
        for workload in (short, long):
            inputs.files(workload)
    with Isolated() as process:
        for _ in range(2):
            process.call(_one_pass, short, placement)
        # Memory is seldom given back, so the short pass is measured before any long one.
        peaks, own = [], 0
        for workload in (short, long):
            own += process.call(_bytes_of, workload) if in_memory else 0
            peaks.append(peak_memory(process, _one_pass, workload, placement) - own)
        turns = {each: partial(process.call, _seconds_of_a_pass, each, placement) for each in (short, long)}
        few, many = in_turns(turns, settings.rounds).values()
    claim = f"{short.name}, {placement}, {long.size:,} elements against {short.size:,}"
    found = f"{spread(ratios(many, few))}; {figure(median(many))} s against {figure(median(few))} s"
    target(f"{claim}, at most 11x the time", found, median(ratios(many, few)) <= 11)
    low, high = peaks
    found = f"{high / low:.2f}; {megabytes(high)} against {megabytes(low)}"
    if in_memory:
        print(f"{'':8}{claim}, whose shuffle holds them all, peak memory besides the user's arrays: {found}")
    else:
        target(f"{claim}, at most 1.1x the peak memory", found, high <= 1.1 * low)


def run(settings: Settings) -> None:
    for name in settings.chosen(*SHORT_INPUT):
        short = SHORT_INPUT[name].scaled(settings.scale)
        _compare(short, short.scaled(10), settings)
