"""Measures what pipelines cost besides their throughput. It needs Linux.

CPU time and memory are those of the consumer and of all of its Ray's processes. The parts, by default all:

\b
cost    the CPU time that statistics add
growth  time and memory for ten times the input
first   the first element on warm actors, against Ray Data
cold    the first element in a new process, against bare Ray
source  the copies of a 400 MB source, and its first batch
files   the CPU time for each of many small files
"""

import click

from benchmarks.figures import machine
from benchmarks.ours import PLACEMENTS
from benchmarks.overheads import cold_start, growth, large_source, small_files, statistics_cost, warm_start
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import ROUNDS, heading

PARTS = {
    "cost": statistics_cost.run,
    "growth": growth.run,
    "first": warm_start.run,
    "cold": cold_start.run,
    "source": large_source.run,
    "files": small_files.run,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "-p", "--placement", "placements", multiple=True, type=click.Choice(PLACEMENTS), default=["actors"]
)
@click.option(
    "-w",
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice(sorted({*statistics_cost.NAMES, *growth.SHORT_INPUT})),
    help="For cost and growth. Default: all that each has.",
)
@click.option("-r", "--rounds", type=click.IntRange(1), default=ROUNDS, show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the input.")
def main(
    parts: tuple[str, ...],
    placements: tuple[str, ...],
    workloads: tuple[str, ...],
    rounds: int,
    scale: float,
) -> None:
    print(f"{machine()}\n{heading(rounds)}")
    for part in parts or PARTS:
        for placement in placements:
            PARTS[part](Settings(placement, rounds, scale, workloads))


if __name__ == "__main__":
    main()
