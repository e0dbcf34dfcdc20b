"""Measures what statistics cost, how soon the first element comes, and how time and memory follow the input.

It needs Linux. CPU time and memory are those of the consumer and of all of its Ray's processes.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil
from ray._private import state

import raydata_stats as rs
from benchmarks import ours, peers
from benchmarks.figures import machine, spread, target
from benchmarks.isolation import Isolated, family
from benchmarks.workloads import WORKLOADS, Workload, eight_megabytes, even, triple
from raydata_stats.diagnosis.words import duration, size

_FIRST_INPUT = 10_000
_SHORT_INPUT = {"8-byte": 1_000_000, "8 MB": 60}
_pipeline = cache(ours.pipeline)


def _drain(elements: Any) -> float:
    began = time.perf_counter()
    for _ in elements:
        pass
    return time.perf_counter() - began


def _cpu_seconds() -> float:
    total = 0.0
    for process in family():
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # with that of its children that have ended
    return total


def _cpu_of_a_pass(workload: Workload, placement: str, statistics: bool) -> float:
    _drain(_pipeline(workload.scaled(0.02), placement, statistics)())
    pipeline, before = _pipeline(workload, placement, statistics), _cpu_seconds()
    _drain(pipeline())
    return _cpu_seconds() - before


def cost(placement: str, repeats: int, scale: float) -> None:
    with Isolated() as bare, Isolated() as measured:
        for name in ("image", "table"):
            workload = WORKLOADS[name].scaled(scale)
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for turn in range(repeats + 1):
                for on in (True, False) if turn % 2 else (False, True):
                    seconds[on].append(
                        (measured if on else bare).call(_cpu_of_a_pass, workload, placement, on)
                    )
            without, with_them = seconds[False][1:], seconds[True][1:]
            extra = [100 * (on / off - 1) for on, off in zip(with_them, without, strict=True)]
            found = f"{spread(extra)} percent; {median(with_them):.2f} s against {median(without):.2f} s"
            target(f"{name}, {placement}, statistics cost at most 3% of CPU time", found, median(extra) <= 3)


@cache
def _five_nodes(placement: str) -> rs.Dataset:
    return ours.finished(rs.Dataset.range(_FIRST_INPUT).map(triple).filter(even).batch(32), placement)


def _first_element(system: str) -> float:
    if system == "ray-data":
        data = peers.quiet_ray_data().range(_FIRST_INPUT).map(lambda row: {"id": triple(row["id"])})
        batches = data.filter(lambda row: even(row["id"])).iter_batches(batch_size=32, prefetch_batches=2)
    else:
        batches = _five_nodes(system)
    _drain(batches)
    began = time.perf_counter()
    iterator = iter(batches)
    next(iterator)
    seconds = time.perf_counter() - began
    _drain(iterator)
    return seconds


def _actors_after_an_epoch(placement: str) -> set[str]:
    """Every actor that this Ray has had."""
    _drain(_five_nodes(placement))
    return set(state.actors())


def first(placement: str, repeats: int, scale: float) -> None:
    with Isolated() as here, Isolated() as peer:
        before, after = (here.call(_actors_after_an_epoch, placement) for _ in range(2))
        found = f"{len(after - before)} new, after {len(before)} in the first"
        target(f"{placement}, a second epoch starts no actor", found, after == before)
        pairs = [
            (here.call(_first_element, placement), peer.call(_first_element, "ray-data"))
            for _ in range(repeats)
        ]
    mine, theirs = ([1e3 * seconds for seconds in each] for each in zip(*pairs, strict=True))
    ratio = median(theirs) / median(mine)
    found = f"{ratio:.1f}x; {spread(mine)} ms against {spread(theirs)} ms"
    target(f"{placement}, the first element 5x sooner than from Ray Data", found, ratio >= 5)


def _seconds_of_a_pass(element: str, count: int, placement: str) -> float:
    dataset = rs.Dataset.range(count)
    dataset = dataset.map(triple).batch(256) if element == "8-byte" else dataset.map(eight_megabytes)
    return _drain(ours.finished(dataset, placement))


def _memory(processes: list[psutil.Process]) -> int:
    """The processes' private memory, and the pages that the object store has ever touched."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess, OSError):
            memory = process.memory_info()
            total += memory.rss - memory.shared
            if process.name() == "raylet":
                total += _object_store(process.pid)
    return total


def _object_store(raylet: int) -> int:
    files = {}
    for link in Path(f"/proc/{raylet}/fd").iterdir():
        with suppress(OSError):
            if os.path.basename(name := os.readlink(link)).startswith("plasma"):
                files[name] = link.stat().st_blocks * 512
    return sum(files.values())


def _time_and_peak(process: Isolated, *arguments: Any) -> tuple[float, int]:
    processes, samples = process.processes(), [0]
    seconds = process.call(
        _seconds_of_a_pass, *arguments, meanwhile=lambda: samples.append(_memory(processes))
    )
    return seconds, max(*samples, _memory(process.processes()))


def growth(placement: str, repeats: int, scale: float) -> None:
    for element, count in _SHORT_INPUT.items():
        count = max(round(count * scale), 1)
        with Isolated() as process:
            process.call(_seconds_of_a_pass, element, max(count // 10, 1), placement)
            # Memory is seldom given back, so all the short passes come before the long ones.
            short = [_time_and_peak(process, element, count, placement) for _ in range(repeats)]
            long = [_time_and_peak(process, element, 10 * count, placement) for _ in range(repeats // 2 + 1)]
        claim = f"{element} elements, {placement}, {10 * count:,} against {count:,}"
        few, many = (median(seconds for seconds, _ in passes) for passes in (short, long))
        found = f"{many / few:.1f}x; {duration(many)} against {duration(few)}"
        target(f"{claim}, at most 11x the time", found, many <= 11 * few)
        few, many = short[0][1], long[0][1]
        found = f"{many / few:.2f}x; {size(many)} against {size(few)}"
        target(f"{claim}, at most 1.1x the peak memory", found, many <= 1.1 * few)


PARTS: dict[str, Callable[[str, int, float], None]] = {"cost": cost, "first": first, "growth": growth}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "-p", "--placement", "placements", multiple=True, type=click.Choice(ours.PLACEMENTS), default=["actors"]
)
@click.option("-r", "--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the input.")
def main(parts: tuple[str, ...], placements: tuple[str, ...], repeats: int, scale: float) -> None:
    print(f"{machine()}\nMedian (lowest to highest) of {repeats} warm passes.")
    for part in parts or PARTS:
        for placement in placements:
            PARTS[part](placement, repeats, scale)


if __name__ == "__main__":
    main()
