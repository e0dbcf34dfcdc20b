"""Kills processes at random moments under random pipelines, and times recovering and resuming."""

import itertools
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil

import raydata_stats as rs
from benchmarks import ours
from benchmarks.figures import machine, target
from benchmarks.workloads import WORKLOADS

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))
from helpers import items, placed
from model import Model, build, exact, random_recipe

_HANG_SECONDS = 120


def _processes(kind: str) -> list[psutil.Process]:
    """This script's own actors of one class."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()[:1]).startswith(f"ray::{kind}"):
                found.append(process)
    return found


def _in_use() -> list[psutil.Process]:
    """The pipeline actors that have a caller: each has a socket beside the one that listens."""
    busy = []
    for process in _processes("PipelineActor"):
        with suppress(psutil.Error):
            if sum("raydata_stats" in each.laddr for each in process.net_connections("unix")) > 1:
                busy.append(process)
    return busy


class _Killer(threading.Thread):
    """Its pauses are often shorter than a recovery, so many kills land in one."""

    def __init__(self, kills: int, seed: int) -> None:
        super().__init__(daemon=True)
        self.done: Counter[str] = Counter()
        self.armed = threading.Event()
        self._kills, self._random = kills, random.Random(seed)

    def run(self) -> None:
        while self.done.total() < self._kills:
            time.sleep(self._random.expovariate(1 / 1.2))
            kind = "aggregator" if self._random.random() < 0.15 else "stages and workers"
            self.armed.wait()
            victims = _processes("Aggregator") if kind == "aggregator" else _in_use() or _processes("Pipe")
            with suppress(psutil.Error, IndexError):
                self._random.choice(victims).kill()
                self.done[kind] += 1


def kills(count: int, seed: int) -> None:
    stats, killer, chance = rs.StatsAggregator(), _Killer(count, seed), random.Random(seed)
    killer.start()
    pipelines = elements = restarts = wrong = 0
    recipes = (random_recipe(number) for number in itertools.count(seed * 10_000))
    for recipe in (recipe for recipe in recipes if 30 <= len(list(Model().run(recipe))) <= 400):
        model, found = Model(), list[Any]()
        expected = list(model.run(recipe))
        signal.alarm(_HANG_SECONDS)
        stats.reset()
        with iter(placed(build(recipe), chance.choice(["actors", "actors", "fused"]), 2)) as iterator:
            stats.subscribe(iterator)
            killer.armed.set()
            while len(found) < len(expected):
                found += items(iterator, 1) or ["ended early"]
                time.sleep(3 / len(expected))
            killer.armed.clear()  # without a path, an aggregator keeps finished runs only while it lives
            time.sleep(0.1)
            found += items(iterator)
        snapshot = stats.snapshot()
        wrong += found != expected or exact(snapshot) != model.recorded
        pipelines, elements = pipelines + 1, elements + len(found)
        restarts += sum(run.restarts for run in snapshot.runs)
        if not killer.is_alive():
            break
    signal.alarm(0)
    print(
        f"Killed {dict(killer.done)} under {pipelines} pipelines of {elements:,} items; {restarts} restarts."
    )
    target("no element or count wrong, and no hang", f"{wrong} pipelines wrong", not wrong)


def _unreliable(x: int) -> int:
    if random.SystemRandom().random() < 0.02:
        raise ConnectionError(x)
    return x


def errors(count: int, seed: int) -> None:
    """Kills under a map that fails at random, in other places each time that it is run."""
    stats, killer, chance = rs.StatsAggregator(), _Killer(count, seed), random.Random(seed)
    killer.start()
    size, pipelines, dropped, wrong = 3000, 0, 0, 0
    while killer.is_alive():
        dataset = rs.Dataset.range(size).map(_unreliable, chance.choice([None, 2]))
        dataset = dataset.ignore_errors(name="dropped").shuffle(300).batch(10)
        signal.alarm(_HANG_SECONDS)
        stats.reset()
        found = []
        with iter(placed(dataset, chance.choice(["actors", "fused"]), 16)) as iterator:
            stats.subscribe(iterator)
            killer.armed.set()
            for batch in itertools.islice(iterator, size // 12):
                found += batch.tolist()
                time.sleep(0.012)
            killer.armed.clear()
            time.sleep(0.1)
            found += [x for batch in iterator for x in batch.tolist()]
        counted = exact(stats.snapshot())["dropped", "ConnectionError"]
        wrong += len(set(found)) != len(found) or len(found) + counted != size
        pipelines, dropped = pipelines + 1, dropped + counted
    signal.alarm(0)
    print(f"Killed {dict(killer.done)} under {pipelines} pipelines that dropped {dropped:,.0f} errors.")
    target("each element delivered once or counted as dropped", f"{wrong} pipelines wrong", not wrong)


def _waits(x: int) -> int:
    time.sleep(0.002)
    return x


def timing(repeats: int) -> None:
    dataset = rs.Dataset.range(10**6).map(_waits, 2).filter(lambda x: x % 3).shuffle(50).batch(8).prefetch(2)
    next(iter(dataset))
    colds, recoveries = [], []
    for turn in range(repeats):
        for process in _processes("PipelineActor"):
            process.kill()
        time.sleep(2)
        began = time.perf_counter()
        with iter(placed(dataset, "actors", 16)) as iterator:
            next(iterator)
            colds.append(time.perf_counter() - began)
            items(iterator, 20)
            victims = _in_use()
            victims[turn % len(victims)].kill()
            waits = []
            for _ in range(150):
                began = time.perf_counter()
                next(iterator)
                waits.append(time.perf_counter() - began)
            recoveries.append(max(waits))
    ratio = median(recoveries) / median(colds)
    figures = f"{median(recoveries):.2f} s (at most {max(recoveries):.2f}) against {median(colds):.2f} s"
    target("the median recovery takes at most twice a cold start", f"{figures}, {ratio:.2f}x", ratio <= 2)


def resuming(repeats: int) -> None:
    workload = WORKLOADS["image"]
    dataset: Any = ours.pipeline(workload, "actors")()
    next(iter(dataset))
    ratios = []
    for _ in range(repeats):
        began = time.perf_counter()
        with iter(dataset) as iterator:
            for _ in range(round(0.9 * workload.size / workload.batch)):
                next(iterator)
            spent, state = time.perf_counter() - began, iterator.state_dict()
        began = time.perf_counter()
        with dataset.make_initializable_iterator() as iterator:
            iterator.load_state_dict(state)
            next(iterator)
            ratios.append((time.perf_counter() - began) / spent)
    target("resuming image at 90% takes under a tenth", f"{median(ratios):.3f}", median(ratios) < 0.1)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["kills", "errors", "timing", "resuming"]))
@click.option("--kills", "count", default=200, show_default=True)
@click.option("--repeats", default=7, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(parts: tuple[str, ...], count: int, repeats: int, seed: int) -> None:
    print(machine())
    warnings.filterwarnings("ignore", "The private aggregator|Cache")
    if "resuming" in parts or not parts:
        resuming(repeats)
    if "timing" in parts or not parts:
        timing(repeats)
    if "kills" in parts or not parts:
        kills(count, seed)
    if "errors" in parts or not parts:
        errors(count // 4, seed)


if __name__ == "__main__":
    main()
