"""One aggregator under load: exact totals, bounded memory, and the CPU time of many reporters.

python benchmarks/aggregator.py exact | memory | reporters      (--help lists each one's sizes)
"""

import multiprocessing
import os
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import click
import numpy as np
import psutil
import ray

import raydata_stats as rs
from raydata_stats.aggregation.mergeable_totals import MergeableTotals
from raydata_stats.aggregation.protocol import Report, ReportPart, to_text
from raydata_stats.driver import reporting
from raydata_stats.limits import MAX_TAGS
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import ConsumerStats, RunStats, StageStats, TimelinePoint
from raydata_stats.stats.totals import Totals

INTERVAL = 1.0  # seconds between an iterator's reports


@click.group(help=__doc__)
def main() -> None:
    pass


def process_of(stats: rs.StatsAggregator) -> psutil.Process:
    return psutil.Process(reporting.ask(stats._client, "describe")["pid"])


def other_processes(count: int) -> ProcessPoolExecutor:
    """Processes that join this one's Ray."""
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def run(stats: rs.StatsAggregator, tag: str, rank: int | None, length: int, step: float = 0.0) -> None:
    """Keeps a third of `length` numbers, of 8 bytes each."""
    options = rs.Options()
    options.placement = "local"
    dataset = rs.Dataset.range(length).filter(lambda x: x % 3 == 0).with_options(options)
    iterator = iter(dataset.apply(rs.bytes_produced_stats("bytes")).apply(rs.latency_stats("latency")))
    stats.subscribe(iterator, tag, rank)
    for _ in iterator:
        time.sleep(step)


def run_ranks(stats: rs.StatsAggregator, ranks: range, kept: int) -> None:
    with ThreadPoolExecutor(len(ranks)) as threads:
        list(threads.map(lambda rank: run(stats, "train", rank, 3 * (kept + rank), step=0.002), ranks))


@main.command()
@click.option("--iterators", default=32, show_default=True)
@click.option("--processes", default=4, show_default=True)
@click.option("--elements", default=5000, show_default=True, help="Rank r delivers this many, plus r.")
def exact(iterators: int, processes: int, elements: int) -> None:
    """Iterators in several processes report while a reader polls."""
    stats, seen = rs.StatsAggregator(), [0]
    with other_processes(processes) as pool:
        shares = [range(first, iterators, processes) for first in range(processes)]
        jobs = [pool.submit(run_ranks, stats, ranks, elements) for ranks in shares]
        while not all(job.done() for job in jobs):
            snapshot = stats.snapshot()
            if sizes := snapshot.histograms.get("train_bytes"):
                kept = snapshot.counters["/tensorflow/train_Filter"]["filtered_elements"]
                assert seen[-1] <= sizes.count == kept == sizes.sum / 8, "a reading was inconsistent"
                seen.append(sizes.count)
            time.sleep(0.02)
        for job in jobs:
            job.result()
    total = sum(elements + rank for rank in range(iterators))
    for rank, expected in [(None, total), *((rank, elements + rank) for rank in range(iterators))]:
        snapshot = stats.snapshot("train", rank)
        counts = {"filtered_elements": expected, "dropped_elements": 2 * expected}
        assert [histogram.count for histogram in snapshot.histograms.values()] == [expected] * 2
        assert snapshot.counters == {"/tensorflow/train_Filter": counts}
        assert snapshot.scalars == {f"train_Filter::{label}": count for label, count in counts.items()}
        assert not snapshot.gaps
    print(f"{iterators} iterators in {processes} processes, {total:,} elements: exact by rank and merged.")
    print(f"{len(seen) - 1:,} readings meanwhile saw {len(set(seen)) - 1} totals, consistent and rising.")


@main.command()
@click.option("--runs", default=5000, show_default=True)
def memory(runs: int) -> None:
    """Short runs, each under a tag of its own."""
    stats = rs.StatsAggregator()
    process = process_of(stats)
    print(f"{'Runs':>6}  Aggregator's private memory (the cap is {MAX_TAGS:,} tags)")
    for done in range(runs + 1):
        if done:
            run(stats, f"run{done}", None, 30)
        if done % max(runs // 10, 1) == 0:
            print(f"{done:>6,}  {process.memory_full_info().uss / 1e6:.1f} MB", flush=True)
    snapshot = stats.snapshot()
    assert len(snapshot.tags) + snapshot.evicted_tags == runs
    print(f"{len(snapshot.tags):,} tags kept, {snapshot.evicted_tags:,} evicted.")


def typical_report(rank: int) -> Report:
    """Five stages, 100 points in time, and two parts of totals with five histograms each."""
    random = np.random.default_rng(rank)

    def spread(count: int) -> Histogram:
        return Histogram(random.lognormal(-6, 1, count))

    def times(*names: str) -> dict[str, float]:
        return {name: random.uniform(1, 100) for name in names}

    kinds = ["TFRecord", "ParallelMap", "Filter", "Batch", "Prefetch"]
    stages = [
        StageStats.from_plain(
            {"name": kind, "kind": kind, "label": f"{kind}(function)", "location": "train.py:41"}
            | {"inputs": kinds[:place][-1:], "used": dict.fromkeys(kinds[:place][-1:], 10_000)}
            | {"process": kind, "node": "ip-10-0-0-1 0123abcd", "own_time": spread(10_000).to_plain()}
            | dict.fromkeys(("elements_in", "elements_out", "bytes_out", "chunks"), 10_000)
            | times("work", "cpu", "runnable", "starved", "blocked", "handoff", "process_cpu", "startup")
        )
        for place, kind in enumerate(kinds)
    ]
    loop = ConsumerStats.from_plain(times("startup", "waiting", "stepping", "cpu"))
    loop.delivered, loop.waits, loop.steps = 10_000, spread(10_000), spread(10_000)
    points = [
        TimelinePoint(n + x, 100 * n, n * x, n - x, {"Prefetch": x}) for n, x in enumerate(random.random(100))
    ]
    telemetry = RunStats(f"{rank:016x}", "train", rank, "actors", consumer=loop, stages=stages, points=points)
    parts = [
        MergeableTotals(Totals({f"train_{kind}": spread(count) for kind in kinds}, times(*kinds))).to_text()
        for count in (10_000, 100)
    ]
    numbered = [ReportPart(place, 0, text) for place, text in enumerate(parts)]
    return Report(telemetry.run, 0, "train", rank, numbered, run=to_text([telemetry.to_plain()]))


def simulate(stats: rs.StatsAggregator, ranks: range, seconds: int) -> None:
    """Each rank reports once an interval, in a call of its own. The texts are encoded beforehand."""
    client, reports = stats._connected(), [typical_report(rank) for rank in ranks]
    calls, began = deque(), time.monotonic()
    for sent in range(seconds * len(reports)):
        time.sleep(max(began + sent * INTERVAL / len(reports) - time.monotonic(), 0))
        turn, place = divmod(sent, len(reports))
        parts = [part._replace(sequence=turn + 1 + part.sequence) for part in reports[place].parts]
        report = reports[place]._replace(sequence=turn + 2, parts=parts, delivered=100 * (turn + 1))
        calls.append(client.submit("report", reports=[report]))
        if len(calls) >= len(reports):
            client.answer(calls.popleft(), 60)
    for call in calls:
        client.answer(call, 60)


@main.command()
@click.option("--count", default=1000, show_default=True)
@click.option("--processes", default=2, show_default=True)
@click.option("--seconds", default=30, show_default=True)
@click.option("--storage", is_flag=True, help="Also save the state and write event files.")
def reporters(count: int, processes: int, seconds: int, storage: bool) -> None:
    """Simulated ranks report at the normal interval."""
    with tempfile.TemporaryDirectory() as folder:
        stats = rs.StatsAggregator(path=folder if storage else None)
        if storage:
            stats.set_summary_writer(f"{folder}/logs")
        process = process_of(stats)
        with other_processes(processes) as pool:
            shares = [range(first, count, processes) for first in range(processes)]
            jobs = [pool.submit(simulate, stats, ranks, seconds) for ranks in shares]
            while not (stats.snapshot("none").tags or any(job.done() for job in jobs)):
                time.sleep(0.05)
            began, before = time.monotonic(), sum(process.cpu_times()[:2])
            for job in jobs:
                job.result()
            wall, cpu = time.monotonic() - began, sum(process.cpu_times()[:2]) - before
        example = typical_report(0)
        size = len(example.run or "") + sum(len(part.totals) for part in example.parts)
        print(f"{count:,} reporters, {count * seconds:,} reports of {size / 1e3:.0f} kB in {wall:.1f} s")
        print(f"Aggregator: {cpu:.1f} s of CPU time, {cpu / count / seconds * 1e6:.0f} µs a report,")
        print(f"  {cpu / seconds / INTERVAL:.2f} cores at one report every {INTERVAL:g} s from each,")
        print(f"  {process.memory_full_info().uss / 1e6:.0f} MB of private memory")
        for name, read in (("get_summary()", stats.get_summary), ("diagnose()", stats.diagnose)):
            before, own = sum(process.cpu_times()[:2]), time.process_time()
            read()
            cpu, own = sum(process.cpu_times()[:2]) - before, time.process_time() - own
            print(f"One {name}: {cpu:.2f} s of the aggregator's CPU time, {own:.2f} s of the reader's")
        assert len(stats.snapshot().runs) == count
        stats.delete()


if __name__ == "__main__":
    main()
