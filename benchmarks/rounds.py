"""Timing in rounds. A machine's speed drifts, so rivals take turns and are compared within each round."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from benchmarks.usage import cpu_seconds
from benchmarks.workloads import Pipeline

ROUNDS = 7

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")


class Pass(NamedTuple):
    seconds: float
    cpu: float
    """Seconds, over all of the system's processes."""


def heading(rounds: int) -> str:
    caveat = "" if rounds >= ROUNDS else f" Fewer than {ROUNDS} are too few to quote."
    return f"Median (lowest to highest) of {rounds} rounds; ratios are taken within each round.{caveat}"


def in_turns(rivals: Mapping[_Key, Callable[[], _Result]], rounds: int) -> dict[_Key, list[_Result]]:
    """Each rival's result in each round. Every other round runs backwards."""
    results: dict[_Key, list[_Result]] = {key: [] for key in rivals}
    for number in range(rounds):
        for key in list(rivals)[:: -1 if number % 2 else 1]:
            results[key].append(rivals[key]())
    return results


def ratios(these: Sequence[float], those: Sequence[float]) -> list[float]:
    return [this / that for this, that in zip(these, those, strict=True)]


def drain(elements: Iterable[Any]) -> None:
    for _ in elements:
        pass


def mean_pass(pipeline: Pipeline, at_least: float = 0.5) -> Pass:
    """Repeats whole passes for `at_least` seconds. A pass runs from asking for an iterator to its end."""
    cpu, began, count, seconds = cpu_seconds(), time.perf_counter(), 0, 0.0
    while not count or seconds < at_least:
        drain(pipeline())
        count, seconds = count + 1, time.perf_counter() - began
    return Pass(seconds / count, (cpu_seconds() - cpu) / count)
