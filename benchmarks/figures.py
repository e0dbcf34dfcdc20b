"""How the benchmarks print what they measured."""

import os
import platform
from collections.abc import Sequence
from statistics import median

import psutil

from raydata_stats.diagnosis.words import figure


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"Python {platform.python_version()}; load before the run {os.getloadavg()[0]:.1f}"
    )


def spread(values: Sequence[float]) -> str:
    """The median, with the lowest and the highest."""
    return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})"


def target(claim: str, measured: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {claim}: {measured}", flush=True)
