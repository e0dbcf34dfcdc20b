"""Times maps whose calls wait: a slow tail, hundreds of threads, thousands of coroutines, and a hang.

Each system has a process of its own, and they take turns. A turn is one pass, whose elements are checked.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np

import raydata_stats as rs
from benchmarks import ours
from benchmarks.figures import machine, megabytes, spread, table, target
from benchmarks.isolation import Isolated
from benchmarks.rounds import ROUNDS, heading, in_turns, ratios
from benchmarks.usage import cpu_seconds, peak_memory

BATCH = 32
_SLOW = frozenset(np.random.default_rng(0).choice(8000, 80, replace=False).tolist())
_HANG_BUDGET = 200_000_000


def tail(number: int) -> int:
    time.sleep(1.0 if number in _SLOW else 0.01)
    return number


def waits(number: int) -> int:
    time.sleep(0.02)
    return number


async def awaits(number: int) -> int:
    await asyncio.sleep(0.02)
    return number


class Case(NamedTuple):
    system: str
    function: Callable[[int], Any]
    calls: int
    size: int

    def __str__(self) -> str:
        return f"{self.system} x{self.calls:,}"


def _ours(workers: str, case: Case) -> Iterable[Any]:
    dataset = rs.Dataset.range(case.size).map(case.function, case.calls, workers=workers)
    return ours.finished(dataset.batch(BATCH), "actors")


def _batches(numbers: Iterable[int]) -> Iterator[list[int]]:
    numbers = iter(numbers)
    return iter(lambda: list(itertools.islice(numbers, BATCH)), [])


def _thread_pool(case: Case) -> Iterator[Any]:
    with ThreadPoolExecutor(case.calls) as pool:
        yield from _batches(pool.map(case.function, range(case.size)))


def _plain_asyncio(case: Case) -> Iterator[Any]:
    results, numbers = [0] * case.size, iter(range(case.size))

    async def work() -> None:
        for number in numbers:
            results[number] = await case.function(number)

    async def gather() -> None:
        await asyncio.gather(*(work() for _ in range(case.calls)))

    asyncio.run(gather())
    return _batches(results)


def _spdl(case: Case) -> Iterator[Any]:
    """It delivers in the order in which calls finish."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(range(case.size)).pipe(case.function, concurrency=case.calls)
    threads = 1 if case.function is awaits else case.calls
    pipeline = builder.aggregate(BATCH).add_sink(2).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


SYSTEMS: dict[str, Callable[[Case], Iterable[Any]]] = {
    "threads": partial(_ours, "threads"),
    "actors": partial(_ours, "actors"),
    "coroutines": partial(_ours, "threads"),
    "SPDL": _spdl,
    "thread pool": _thread_pool,
    "plain asyncio": _plain_asyncio,
}
_OURS = ("threads", "actors", "coroutines")
WORKLOADS = {
    "tail": [Case("SPDL", tail, 32, 8000), Case("threads", tail, 32, 8000)],
    "tail-on-actors": [Case("SPDL", tail, 8, 2000), Case("actors", tail, 8, 2000)],
    "threads": [
        Case(system, waits, calls, (30 if system == "SPDL" and calls > 128 else 100) * calls)
        for calls in (32, 128, 512)
        for system in ("SPDL", "thread pool", "threads")
    ],
    "async": [
        Case("SPDL", awaits, 512, 10_000),
        *(Case(system, awaits, 512, 50_000) for system in ("plain asyncio", "coroutines")),
        *(Case(system, awaits, 4096, 200_000) for system in ("coroutines", "plain asyncio")),
        Case("SPDL", awaits, 4096, 10_000),
    ],
    "cpu": [Case("threads", waits, 16, 1600), Case("threads", waits, 512, 51_200)],
}
TARGETS = {
    "tail": [("threads x32", "SPDL x32", 0.95)],
    "tail-on-actors": [("actors x8", "SPDL x8", None)],
    "threads": [("threads x512", "thread pool x512", 0.7), ("threads x512", "SPDL x512", None)],
    "async": [
        ("coroutines x512", "SPDL x512", 3),
        ("coroutines x4,096", "coroutines x512", 2.5),
        ("coroutines x4,096", "plain asyncio x4,096", None),
    ],
}
"""One case, another, and the least ratio of their rates."""


class Turn(NamedTuple):
    rate: float
    cpu: float
    """Microseconds for each element, in all of the system's processes."""
    stage_cpu: float
    """The same in the map's actor alone, with its threads."""


def _turn(case: Case) -> Turn:
    cpu, began = cpu_seconds(), time.perf_counter()
    batches = list(SYSTEMS[case.system](case))
    seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu
    numbers = np.concatenate(batches)
    if not np.array_equal(np.sort(numbers) if case.system == "SPDL" else numbers, np.arange(case.size)):
        raise ValueError(f"{case} delivered other elements")
    stage_cpu = 0.0
    if case.system in _OURS:
        stats = ours.aggregator()
        stage_cpu = next(each for each in stats.snapshot().stages if each.workers).process_cpu
        stats.reset()
    return Turn(case.size / seconds, 1e6 * cpu / case.size, 1e6 * stage_cpu / case.size)


def _measure(name: str, process_of: Callable[[bool], Isolated], rounds: int, brief: bool) -> None:
    comparisons = [each for each in TARGETS.get(name, ()) if each[2] or not brief]
    compared = {key for each in comparisons for key in each[:2]}
    cases = {str(case): case for case in WORKLOADS[name] if not (brief and compared) or str(case) in compared}
    for case in cases.values():  # so that actors have started, and modules are imported
        process_of(case.system in _OURS).call(_turn, case._replace(size=2 * case.calls))
    turns = in_turns(
        {key: partial(process_of(case.system in _OURS).call, _turn, case) for key, case in cases.items()},
        rounds,
    )
    rates, cpu, stage_cpu = ({key: [turn[at] for turn in turns[key]] for key in turns} for at in range(3))
    rows = [[key, f"{cases[key].size:,}", spread(rates[key]), spread(cpu[key])] for key in cases]
    print(f"\n{table([name, 'Input', 'Elements a second', 'CPU µs an element'], *rows)}", flush=True)
    for case, rival, least in comparisons:
        found = ratios(rates[case], rates[rival])
        if least is None:
            print(f"{'':8}{case} against {rival}: {spread(found)}", flush=True)
        else:
            target(f"{case} against {rival}, at least {least:g}x", spread(found), median(found) >= least)
    if name == "cpu":
        few, many = stage_cpu.values()
        found = ratios(many, few)
        figures = f"{spread(found)}, from {spread(many)} and {spread(few)} µs"
        claim = "the stage's CPU time an element, at 512 threads at most 1.5x that at 16"
        target(claim, figures, median(found) <= 1.5)


def _hangs(seconds: float, large: bool, number: int) -> Any:
    time.sleep(seconds if number == 100 else 0.001)
    return np.ones(100_000, np.int8) if large else {"id": number, "tokens": [*range(300, 400)]}


def _hang(seconds: float, large: bool) -> None:
    """In this process and with no aggregator, so that no other process's memory comes and goes."""
    options = rs.Options()
    options.reorder_buffer_bytes = _HANG_BUDGET
    dataset = rs.Dataset.range(10**9).map(partial(_hangs, seconds, large), 32, workers="threads")
    for _ in ours.finished(dataset.take(1000).with_options(options), "local", statistics=False):
        pass


def _memory(seconds: float) -> None:
    print()
    for large, results in (True, "arrays of 100 kB"), (False, "dicts with 100 ints"):
        with Isolated() as process:
            process.call(_hang, 0.0, large)
            usual, held = (peak_memory(process, _hang, each, large) for each in (0.0, seconds))
        claim = f"{results}: a hang of {seconds:g} s adds at most the budget of {megabytes(_HANG_BUDGET)}"
        target(claim, megabytes(held - usual), held - usual <= _HANG_BUDGET)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([*WORKLOADS, "hang"]))
@click.option("-b", "--brief", is_flag=True, help="Run only what the targets compare.")
@click.option("-r", "--rounds", type=click.IntRange(1), default=ROUNDS, show_default=True)
@click.option("--hang", type=click.FloatRange(0), default=60.0, show_default=True, help="In seconds.")
def main(parts: tuple[str, ...], brief: bool, rounds: int, hang: float) -> None:
    print(f"{machine()}\n{heading(rounds)}")
    with ExitStack() as stack:
        process_of = cache(lambda _: stack.enter_context(Isolated()))
        for name in parts or (*WORKLOADS, "hang"):
            _memory(hang) if name == "hang" else _measure(name, process_of, rounds, brief)


if __name__ == "__main__":
    main()
