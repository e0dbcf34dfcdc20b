"""What measuring a DataLoader costs: CPU time over all its processes, and the start of a script.

The machine's speed changes between two passes by more than is being measured. So the CPU time is also given
for each second spent in the dataset. That is steady, but blind to any slowing of the dataset's own code.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

import raydata_stats as rs
from benchmarks.figures import spread, target
from benchmarks.isolation import Isolated
from benchmarks.rounds import drain, in_turns
from benchmarks.truth.lines import Work

_PROCESSES = 4  # the same work is a few percent quicker in one process than in another
_ROUNDS = {1600: 3, 12000: 1}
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


class _Clocked(Work):
    def __getitem__(self, index: int) -> np.ndarray:
        """Gives the CPU time that it took."""
        began = time.thread_time()
        super().__getitem__(index)
        return np.array(time.thread_time() - began)


class _Cpu(NamedTuple):
    whole: float
    dataset: float


def _cpu(loader: Any) -> _Cpu:
    def used() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    dataset = sum(batch.numpy().sum() for batch in loader)
    return _Cpu(used() - before, dataset)


def _rounds(length: int, workers: int) -> dict[str, list[_Cpu]]:
    stats, work = rs.StatsAggregator(in_process=True), {"pillow_decode": 1, "numpy_sort": 1}
    in_workers: Any = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    drain(stats.watch(torch.utils.data.DataLoader(_Clocked(work, "", 64), 32, **in_workers)))
    loader = torch.utils.data.DataLoader(_Clocked(work, "", length), 32, **in_workers)
    turns = {"plain": partial(_cpu, loader), "watched": partial(_cpu, stats.watch(loader))}
    return in_turns(turns, _ROUNDS[length])


def run() -> None:
    for length, workers in product(_ROUNDS, (0, 2)):
        pairs = list[tuple[_Cpu, _Cpu]]()
        for _ in range(_PROCESSES):
            with Isolated() as process:
                cpu = process.call(_rounds, length, workers)
            pairs += zip(cpu["plain"], cpu["watched"], strict=True)
        whole = [100 * (on.whole / off.whole - 1) for off, on in pairs]
        steady = [100 * (on.whole / on.dataset * off.dataset / off.whole - 1) for off, on in pairs]
        seconds = median(off.whole for off, _ in pairs)
        target(
            f"{workers} workers, passes of {seconds:.1f} s, at most 3% more CPU time",
            f"{spread(steady)}% for each second in the dataset, and {spread(whole)}% for a pass",
            median(steady) <= 3,
        )
    with tempfile.TemporaryDirectory() as folder:
        starts = [
            json.loads(subprocess.check_output([sys.executable, "-c", _START], cwd=folder)) for _ in range(5)
        ]
    seconds, megabytes = zip(*starts, strict=True)
    target("importing, watching and diagnosing add under 1 s", f"{spread(seconds)} s", median(seconds) < 1)
    target("and under 60 MB", f"{spread(megabytes)} MB", median(megabytes) < 60)
