"""The CPU time for each file of `list_files(...).interleave(TextLineDataset)`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import raydata_stats as rs
from benchmarks import ours
from benchmarks.figures import spread, target
from benchmarks.isolation import Isolated
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import drain, in_turns, mean_pass, ratios

_FILES, _LINES = 3000, 10
_NARROW, _WIDE = 8, 1000


@cache
def _dataset(folder: str, cycle: int, placement: str) -> rs.Dataset:
    paths = rs.Dataset.list_files(f"{folder}/*.txt", shuffle=False)
    return ours.finished(paths.interleave(rs.TextLineDataset, cycle), placement)


def _lines(folder: str, placement: str) -> int:
    return sum(1 for _ in _dataset(folder, _NARROW, placement))


def _microseconds_a_file(folder: str, count: int, cycle: int, placement: str) -> float:
    drain(_dataset(folder, _NARROW, placement).take(count * _LINES // 3))  # untimed, to wake it
    dataset = _dataset(folder, cycle, placement)
    return 1e6 * mean_pass(lambda: dataset).cpu / count


def run(settings: Settings) -> None:
    count, placement = settings.scaled(_FILES), settings.placement
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        for number in range(count):
            text = "".join(f"line {line} of file {number}\n" for line in range(_LINES))
            Path(folder, f"{number:05}.txt").write_text(text)

        def turn(cycle: int) -> Callable[[], float]:
            """Each cycle length has its own process, so that no length warms up another."""
            process = stack.enter_context(Isolated())
            if (lines := process.call(_lines, folder, placement)) != count * _LINES:
                raise RuntimeError(f"{count:,} files of {_LINES} lines gave {lines:,} lines")
            return partial(process.call, _microseconds_a_file, folder, count, cycle, placement)

        costs = in_turns({"wide": turn(_WIDE), "narrow": turn(_NARROW)}, settings.rounds)

    found = ratios(costs["wide"], costs["narrow"])
    claim = f"CPU time a file at a cycle of {_WIDE:,} at most twice that at {_NARROW}"
    text = f"{spread(found)}; {spread(costs['wide'])} µs against {spread(costs['narrow'])} µs"
    target(f"{count:,} files, {placement}, {claim}", text, median(found) <= 2)
