"""The `profile` command: drains a user's dataset under a private aggregator."""

import importlib
import inspect
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from raydata_stats.api.aggregator import StatsAggregator
from raydata_stats.api.dataset import Dataset
from raydata_stats.options import Options
from raydata_stats.stats.snapshot import Snapshot

_REDRAW_SECONDS = 0.1


def build(target: str) -> Dataset:
    """Calls the function named `module:function` or `path/to/file.py:function`."""
    where, _, name = target.rpartition(":")
    if not where or not name or (where.startswith(".") and not where.endswith(".py")):
        raise click.BadParameter(f"{target!r} is not module:function", param_hint="TARGET")
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        if not os.path.isfile(where):
            raise click.BadParameter(f"there is no file {where!r}", param_hint="TARGET")
        sys.path.insert(0, str(Path(where).resolve().parent))
        where = Path(where).stem
    try:
        module = importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise
        raise click.BadParameter(f"there is no module {where!r}", param_hint="TARGET") from None
    if not callable(function := getattr(module, name, None)):
        raise click.BadParameter(f"{where} has no function {name!r}", param_hint="TARGET")
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise click.BadParameter(
            f"{name} must take no arguments, or have defaults", param_hint="TARGET"
        ) from None
    if not isinstance(dataset := function(), Dataset):
        raise click.BadParameter(
            f"{name}() returned {type(dataset).__name__}, not a Dataset", param_hint="TARGET"
        )
    return dataset


def drain(dataset: Dataset, limit: int | None, seconds: float | None, step: float) -> Snapshot:
    """Iterates to the end, a limit or Ctrl-C, sleeping `step` seconds after each element."""
    stats = StatsAggregator()
    for aggregator in (None, stats):  # None unsets the dataset's own, with which ours would clash
        options = Options()
        options.experimental_stats.aggregator = aggregator
        dataset = dataset.with_options(options)
    known = [count for count in (dataset.cardinality(), limit) if count is not None and count >= 0]
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task("", total=min(known, default=None))
    with suppress(KeyboardInterrupt), progress, iter(dataset) as iterator:
        began = drawn = 0.0
        for count, _ in enumerate(iterator, 1):
            if step:
                time.sleep(step)
            now = time.monotonic()
            began = began or now
            if count == limit or (seconds is not None and now - began >= seconds):
                break
            if now - drawn > _REDRAW_SECONDS:
                progress.update(task, completed=count)
                drawn = now
    return stats.snapshot()
