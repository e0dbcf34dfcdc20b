"""How the benchmarks print what they measured."""

import os
import platform
from collections.abc import Sequence
from statistics import median

import psutil


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"Python {platform.python_version()}; load before the run {os.getloadavg()[0]:.1f}"
    )


def figure(value: float) -> str:
    """Three significant digits, or a whole number with separators."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def table(*rows: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def spread(values: Sequence[float]) -> str:
    """The median, with the lowest and the highest."""
    return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})"


def target(claim: str, measured: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {claim}: {measured}", flush=True)
