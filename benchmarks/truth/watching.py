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
from benchmarks.rounds import drain, in_turns, ratios
from benchmarks.truth.lines import Work

_ROUNDS = 11
_SHORT, _LONG = 1600, 12800  # elements; a pass is sampled most often in its first seconds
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


def run() -> None:
    stats = rs.StatsAggregator(in_process=True)
    for length, workers in product((_SHORT, _LONG), (0, 2)):
        work = Work({"pillow_decode": 1, "numpy_sort": 1}, "", length)
        loader = torch.utils.data.DataLoader(work, 32, num_workers=workers)
        turns = {"plain": partial(_cpu, loader), "watched": partial(_cpu, stats.watch(loader))}
        turns["watched"]()
        cpu = in_turns(turns, _ROUNDS)
        added = [100 * (ratio - 1) for ratio in ratios(cpu["watched"], cpu["plain"])]
        target(
            f"{workers} workers, passes of {median(cpu['plain']):.1f} s, at most 3% more CPU time",
            f"{spread(added)}%",
            median(added) <= 3,
        )
    with tempfile.TemporaryDirectory() as folder:
        starts = [
            json.loads(subprocess.check_output([sys.executable, "-c", _START], cwd=folder)) for _ in range(5)
        ]
    seconds, megabytes = zip(*starts, strict=True)
    target("importing, watching and diagnosing add under 1 s", f"{spread(seconds)} s", median(seconds) < 1)
    target("and under 60 MB", f"{spread(megabytes)} MB", median(megabytes) < 60)
