"""Times the three workloads on every system, in turns, and compares the rates with the targets.

Each system has a process of its own. Its first pass is checked against a plain loop's, and is not timed.
A timed pass runs from asking for an iterator to its end.
"""

import time
from contextlib import ExitStack
from functools import cache
from statistics import median

import click
import numpy as np

from benchmarks import peers
from benchmarks.figures import machine, spread, target
from benchmarks.isolation import Isolated
from benchmarks.workloads import WORKLOADS, Pipeline, Workload
from raydata_stats.diagnosis.tables import Table

OURS = ("actors", "fused", "local")
SYSTEMS = ("plain", *peers.PEERS, *OURS)
SHORTENED = {("tiny", "tf.data"): 0.1, ("tiny", "ray-data"): 0.5, ("tiny", "grain"): 0.25}
SHORTENED |= {(name, "dataloader-0"): 0.2 for name in ("image", "table")}
"""The share of the input that a slow peer gets."""
TARGETS = (
    # workload, against, with an actor per node, fused
    ("tiny", "the fastest peer", 2.0, 4.0),
    ("image", "the fastest peer", 0.65, 0.9),
    ("table", "tf.data", 1.0, 1.25),
    *((name, "ray-data", 2.0, 3.0) for name in WORKLOADS),
)
_LEAD_IN = 0.02  # an untimed pass over this share wakes whatever timed out while the system was frozen
_JPEG_TOLERANCE = 3.0  # an image's mean difference in levels of 255, between two decoders and resizers


@cache
def _pipeline(system: str, workload: Workload) -> Pipeline:
    if system in OURS:
        from benchmarks import ours  # keeps Ray out of the other systems' processes

        return ours.pipeline(workload, system)
    return peers.PEERS.get(system, peers.plain)(workload)


def _delivered(system: str, workload: Workload) -> np.ndarray:
    return np.concatenate([workload.rows(batch) for batch in _pipeline(system, workload)()])


def _timed(system: str, workload: Workload) -> tuple[float, int]:
    """Input elements a second, and the elements delivered."""
    for _ in _pipeline(system, workload.scaled(_LEAD_IN))():
        pass
    pipeline, began = _pipeline(system, workload), time.perf_counter()
    count = sum(map(workload.count, pipeline()))
    return workload.size / (time.perf_counter() - began), count


def _same(system: str, workload: Workload, rows: np.ndarray, expected: np.ndarray) -> bool:
    if rows.shape != expected.shape:
        return False
    if (system, workload.name) == ("tf.data", "image"):
        return bool(np.abs(rows.astype(np.int16) - expected).mean(axis=1).max() <= _JPEG_TOLERANCE)
    if system == "ray-data" or (system, workload.name) == (
        "dataloader",
        "tiny",
    ):  # they do not keep the order
        rows, expected = (each[np.lexsort(each.T)] for each in (rows, expected))
    return np.array_equal(rows, expected)


def _measure(workload: Workload, processes: dict[str, Isolated], repeats: int) -> dict[str, list[float]]:
    inputs = {system: workload.scaled(SHORTENED.get((workload.name, system), 1)) for system in processes}
    expected = {each: _delivered("plain", each) for each in set(inputs.values())}
    for system, each in inputs.items():
        if not _same(system, each, processes[system].call(_delivered, system, each), expected[each]):
            raise click.ClickException(f"on {workload.name}, {system} delivered other data than a plain loop")
    rates: dict[str, list[float]] = {system: [] for system in processes}
    for turn in range(repeats):
        for system in list(processes)[:: -1 if turn % 2 else 1]:
            rate, count = processes[system].call(_timed, system, inputs[system])
            if count != len(expected[inputs[system]]):
                raise click.ClickException(f"on {workload.name}, {system} delivered {count:,} elements")
            rates[system].append(rate)
    rows = [[system, f"{inputs[system].size:,}", spread(values)] for system, values in rates.items()]
    print(f"\n{Table([workload.name, 'Input', 'Elements a second'], rows)}", flush=True)
    return rates


def _judge(name: str, rates: dict[str, float]) -> None:
    """Prints the targets for which both sides were run."""
    fastest = max((peer for peer in peers.PEERS if peer in rates), key=rates.__getitem__, default="")
    for workload, against, *wanted in TARGETS:
        peer = against if against in peers.PEERS else fastest
        for placement, least in zip(OURS, wanted, strict=False):
            if workload == name and peer in rates and placement in rates:
                ratio = rates[placement] / rates[peer]
                claim = f"{name}, {placement}, at least {least:g}x {against}"
                target(claim, f"{ratio:.2f}x {peer}", ratio >= least)
    if fastest and (best := max(set(OURS) & set(rates), key=rates.__getitem__, default="")):
        ratio = rates[best] / rates[fastest]
        target(f"{name}, best placement ahead of every peer", f"{best} is {ratio:.2f}x {fastest}", ratio > 1)


@click.command(help=__doc__)
@click.option("-w", "--workload", "names", multiple=True, type=click.Choice(WORKLOADS), help="Default: all.")
@click.option("-s", "--system", "systems", multiple=True, type=click.Choice(SYSTEMS), help="Default: all.")
@click.option("-r", "--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the input.")
def main(names: tuple[str, ...], systems: tuple[str, ...], repeats: int, scale: float) -> None:
    print(f"{machine()}\nMedian (lowest to highest) of {repeats} warm passes.")
    medians = {}
    with ExitStack() as stack:
        processes = {system: stack.enter_context(Isolated()) for system in dict.fromkeys(systems or SYSTEMS)}
        for name in names or WORKLOADS:
            rates = _measure(WORKLOADS[name].scaled(scale), processes, repeats)
            medians[name] = {system: median(values) for system, values in rates.items()}
    print("\nEvery system delivered the same data.")
    for name, each in medians.items():
        _judge(name, each)


if __name__ == "__main__":
    main()
