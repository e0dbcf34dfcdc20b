"""Times the five workloads on every system, in turns, and compares the rates with the targets.

Each system has a process of its own. Its first pass is checked against the yardstick's, and is not timed.
The yardstick is the system "plain": pyarrow alone on `parquet`, NumPy indexing on `arrays`, else a bare loop.
"""

from contextlib import ExitStack
from functools import cache, partial
from statistics import median
from typing import NamedTuple

import click
import numpy as np

from benchmarks import delivery, ours, peers, sketches, yardsticks
from benchmarks.figures import machine, spread, table, target
from benchmarks.isolation import Isolated
from benchmarks.rounds import ROUNDS, Pass, drain, heading, in_turns, mean_pass, ratios
from benchmarks.workloads import WORKLOADS, Pipeline, Workload

SYSTEMS = (*peers.PEERS, "plain", *ours.PLACEMENTS)
SKETCHES = {f"{placement}-sketch": placement for placement in ours.PLACEMENTS}
"""They run `image`, and only when asked for with -s."""
SHORTENED = {
    "tiny": {"tf.data": 0.02, "ray-data": 0.25, "grain": 0.1},
    "image": {"plain": 0.2, "dataloader-0": 0.2},
    "table": {"plain": 0.1, "ray-data": 0.01, "grain": 0.1, "dataloader": 0.2, "dataloader-0": 0.1},
    "parquet": {"grain": 0.02, "dataloader": 0.1, "dataloader-0": 0.05},
    "arrays": {"tf.data": 0.25, "grain": 0.1, "dataloader": 0.2, "dataloader-0": 0.2},
}
"""The share of the input that a slow system gets."""


class Comparison(NamedTuple):
    against: str
    systems: tuple[str, ...]
    """The fastest of these counts."""
    least: dict[str, float]


COMPARISONS = {
    "tiny": Comparison("the tuned DataLoader with two workers", ("dataloader",), {"actors": 1}),
    "image": Comparison(
        "the fastest peer",
        ("ray-data", "tf.data", "dataloader", "grain"),
        {"actors": 0.85, "fused": 0.9, "local": 0.95},
    ),
    "table": Comparison("tf.data", ("tf.data",), {"actors": 1.2, "fused": 1.5}),
    "parquet": Comparison("pyarrow alone", ("plain",), {"actors": 0.5, "fused": 0.6, "local": 0.7}),
    "arrays": Comparison("NumPy indexing", ("plain",), {"actors": 0.2, "fused": 0.25, "local": 0.4}),
}
AHEAD_OF_EVERY_PEER = ("table", "parquet", "arrays")

Rates = dict[str, list[float]]
"""Each system's input elements a second, in each round."""


@cache
def _pipeline(system: str, workload: Workload) -> Pipeline:
    if system in ours.PLACEMENTS:
        return ours.pipeline(workload, system)
    if system in SKETCHES:
        return sketches.image(workload, SKETCHES[system])
    return peers.PEERS.get(system, yardsticks.plain)(workload)


def _delivered(system: str, workload: Workload) -> np.ndarray:
    return delivery.digest(workload, _pipeline(system, workload)())


def _timed(system: str, workload: Workload) -> Pass:
    """An untimed pass first wakes whatever timed out during the freeze, and takes its buffers again."""
    drain(_pipeline(system, workload)())
    return mean_pass(_pipeline(system, workload))


def _systems(name: str, chosen: tuple[str, ...], brief: bool) -> list[str]:
    """In the order of their turns, which puts ours next to what they are compared with."""
    rivals = COMPARISONS[name].systems
    systems = [*(each for each in SYSTEMS if each not in (*rivals, *ours.PLACEMENTS)), *rivals]
    if brief:
        chosen = (*rivals, *(chosen or ours.PLACEMENTS))
    systems += SKETCHES if name == "image" else ()
    return [each for each in (*systems, *ours.PLACEMENTS) if each in (chosen or SYSTEMS)]


def _measure(workload: Workload, processes: dict[str, Isolated], rounds: int) -> Rates:
    given = {system: workload.scaled(SHORTENED[workload.name].get(system, 1)) for system in processes}
    expected = {each: _delivered("plain", each) for each in set(given.values())}
    for system, each in given.items():
        if not delivery.same(system, each, processes[system].call(_delivered, system, each), expected[each]):
            raise click.ClickException(f"on {workload.name}, {system} delivered other data than a plain loop")
    turns = {system: partial(processes[system].call, _timed, system, each) for system, each in given.items()}
    rates, rows = {}, []
    for system, passes in in_turns(turns, rounds).items():
        size = given[system].size
        rates[system] = [size / each.seconds for each in passes]
        cpu = [1e6 * each.cpu / size for each in passes]
        rows.append([system, f"{size:,}", spread(rates[system]), spread(cpu)])
    print(f"\n{table([workload.name, 'Input', 'Elements a second', 'CPU µs an element'], *rows)}", flush=True)
    return rates


def _compare(name: str, rates: Rates) -> None:
    """Prints the comparisons for which both sides were run."""

    def fastest(systems: tuple[str, ...]) -> str:
        return max((each for each in systems if each in rates), key=lambda s: median(rates[s]), default="")

    def show(claim: str, placement: str, rival: str, least: float | None) -> None:
        found = ratios(rates[placement], rates[rival])
        text = f"{spread(found)} x {rival}"
        if least is None:
            print(f"{'':8}{name}, {claim}: {text}", flush=True)
        else:
            target(f"{name}, {claim}, at least {least:g}x", text, median(found) >= least)

    against, rivals, least = COMPARISONS[name]
    for placement in (*ours.PLACEMENTS, *SKETCHES):
        if placement in rates and (rival := fastest(rivals)):
            show(f"{placement} against {against}", placement, rival, least.get(placement))
    for peer in peers.PEERS:
        if peer in rates and (best := fastest(ours.PLACEMENTS)):
            show(f"best placement ({best})", best, peer, 1 if name in AHEAD_OF_EVERY_PEER else None)


@click.command(help=__doc__)
@click.option("-w", "--workload", "names", multiple=True, type=click.Choice(WORKLOADS), help="Default: all.")
@click.option(
    "-s",
    "--system",
    "chosen",
    multiple=True,
    type=click.Choice([*SYSTEMS, *SKETCHES]),
    help="Default: all but the sketches.",
)
@click.option("-b", "--brief", is_flag=True, help="Run ours, or those of -s, and each workload's main rival.")
@click.option("-r", "--rounds", type=click.IntRange(1), default=ROUNDS, show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the input.")
def main(names: tuple[str, ...], chosen: tuple[str, ...], brief: bool, rounds: int, scale: float) -> None:
    print(f"{machine()}\n{heading(rounds)}\nSlow systems get part of the input: see the column Input.")
    with ExitStack() as stack:
        process_of = cache(lambda _: stack.enter_context(Isolated()))
        for name in names or WORKLOADS:
            processes = {}
            for system in _systems(name, chosen, brief):
                if reason := peers.CANNOT_RUN.get((name, system)):
                    print(f"\n{system} is left out of {name}: {reason}.")
                else:
                    processes[system] = process_of(system)
            _compare(name, _measure(WORKLOADS[name].scaled(scale), processes, rounds))
    print("\nEvery system delivered the same data.")


if __name__ == "__main__":
    main()
