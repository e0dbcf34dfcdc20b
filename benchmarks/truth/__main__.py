"""Checks what the diagnosis says against what is known to be so. The parts, by default all:

\b
hotspots  60 seeded functions, each with one slow line
loops     the job's verdict and first advice on 100 seeded scripts; `benchmarks.truth.loops` has options
tuning    `tune` against a full sweep, on 20 seeded scripts
device    the waiting share against a device's idle share
watching  what measuring a DataLoader costs
gate      how often `compare --fail-if-slower 10%` fails
"""

import click

from benchmarks.figures import machine
from benchmarks.truth import device, gate, hotspots, loops, tuning, watching

PARTS = {
    "hotspots": hotspots.run,
    "loops": loops.run,
    "tuning": tuning.run,
    "device": device.run,
    "watching": watching.run,
    "gate": gate.run,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
def main(parts: tuple[str, ...]) -> None:
    print(machine())
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
