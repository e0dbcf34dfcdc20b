"""What measuring a DataLoader costs: CPU time over all its processes, and the start of a script."""

import json
import resource
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch

import raydata_stats as rs
from benchmarks.figures import spread, target
from benchmarks.isolation import Isolated
from benchmarks.rounds import drain, in_turns, ratios
from benchmarks.truth.lines import Work

_PROCESSES = 10  # the same work is a few percent quicker in one process than in another
_ROUNDS = {1600: 2, 12000: 1}
"""In each process, by the elements of a pass. A pass is sampled most often in its first seconds."""
_START = """
import json, time, psutil, torch
loader = torch.utils.data.DataLoader(range(64), 8)
list(loader)
began, before = time.perf_counter(), psutil.Process().memory_info().rss
import raydata_stats as rs
stats = rs.StatsAggregator(path="stats", in_process=True)
list(stats.watch(loader))
str(stats.diagnose())
print(json.dumps([time.perf_counter() - began, (psutil.Process().memory_info().rss - before) / 1e6]))
"""


def _cpu(loader: Any) -> float:
    def used() -> float:
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    before = used()
    drain(loader)
    return used() - before


def _rounds(length: int, workers: int) -> dict[str, list[float]]:
    stats, work = rs.StatsAggregator(in_process=True), {"pillow_decode": 1, "numpy_sort": 1}
    in_workers: Any = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    drain(stats.watch(torch.utils.data.DataLoader(Work(work, "", 64), 32, **in_workers)))
    loader = torch.utils.data.DataLoader(Work(work, "", length), 32, **in_workers)
    turns = {"plain": partial(_cpu, loader), "watched": partial(_cpu, stats.watch(loader))}
    return in_turns(turns, _ROUNDS[length])


def run() -> None:
    for length, workers in product(_ROUNDS, (0, 2)):
        plain, watched = list[float](), list[float]()
        for _ in range(_PROCESSES):
            with Isolated() as process:
                cpu = process.call(_rounds, length, workers)
            plain, watched = plain + cpu["plain"], watched + cpu["watched"]
        added = [100 * (ratio - 1) for ratio in ratios(watched, plain)]
        target(
            f"{workers} workers, passes of {median(plain):.1f} s, at most 3% more CPU time",
            f"{spread(added)}% in {len(added)} rounds",
            median(added) <= 3,
        )
    with tempfile.TemporaryDirectory() as folder:
        starts = [
            json.loads(subprocess.check_output([sys.executable, "-c", _START], cwd=folder)) for _ in range(5)
        ]
    seconds, megabytes = zip(*starts, strict=True)
    target("importing, watching and diagnosing add under 1 s", f"{spread(seconds)} s", median(seconds) < 1)
    target("and under 60 MB", f"{spread(megabytes)} MB", median(megabytes) < 60)
