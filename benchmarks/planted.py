"""Randomly built, endless pipelines, each with one planted cause of slowness."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

import numpy as np

import raydata_stats as rs
from raydata_stats.report.advice import Advice
from raydata_stats.report.diagnosis import Diagnosis

_ENDLESS = 10**12


@dataclass(frozen=True)
class Stage:
    """A call of a `Dataset` method. Its name says nothing of whether it is the slow one."""

    name: str
    method: str
    argument: Any
    settings: dict[str, Any] = field(default_factory=dict)
    inner: "Stage | None" = None
    """An interleave runs it on `argument` elements for each of its own."""

    def added_to(self, dataset: Any) -> rs.Dataset:
        argument = partial(_inner, self.inner, self.argument) if self.inner else self.argument
        return getattr(dataset, self.method)(argument, name=self.name, **self.settings)

    def changed(self, name: str, setting: str, value: Any) -> "Stage":
        if name != self.name:
            return replace(self, inner=self.inner and self.inner.changed(name, setting, value))
        if setting == "buffer_size":
            return replace(self, argument=value)
        settings = self.settings | {setting: value}
        if self.inner and setting == "num_parallel_calls":
            settings["cycle_length"] = max(value, settings["cycle_length"])  # as the advice says
        return replace(self, settings=settings)


@dataclass(frozen=True)
class Case:
    cause: str
    stages: tuple[Stage, ...]
    placement: str
    step: float
    """Seconds that the loop sleeps after each element."""
    culprit: str = ""
    ranks: int = 1
    slow_rank: int = 0
    """The other ranks run the culprit at no cost."""
    cycle: int = 1
    """The elements after which the timing repeats."""
    reorder_buffer_bytes: int | None = None

    def dataset(self, rank: int) -> rs.Dataset:
        dataset: Any = rs.Dataset
        for stage in self.stages:
            spared = stage.name == self.culprit and rank != self.slow_rank
            dataset = (replace(stage, argument=partial(wait, 0.0)) if spared else stage).added_to(dataset)
        options = rs.Options()
        options.placement, options.reorder_buffer_bytes = self.placement, self.reorder_buffer_bytes
        return dataset.with_options(options)

    def changed(self, name: str, setting: str, value: Any) -> "Case":
        return replace(self, stages=tuple(stage.changed(name, setting, value) for stage in self.stages))

    def following(self, advice: Advice) -> "Case":
        if advice.setting == "placement":
            return replace(self, placement=str(advice.value))
        if advice.setting == "reorder_buffer_bytes":
            return replace(self, reorder_buffer_bytes=int(advice.value))
        if advice.setting == "prefetch":
            return replace(self, stages=(*self.stages, Stage("added", "prefetch", advice.value)))
        case = self.changed(_name(advice.stage), advice.setting, advice.value)
        return case.changed(_name(advice.stage), "workers", advice.workers) if advice.workers else case

    def is_named_by(self, diagnosis: Diagnosis) -> bool:
        first = diagnosis.advice[0].setting if diagnosis.advice else None
        if self.cause == "slow-consumer":
            return not diagnosis.input_bound and first is None
        if self.cause == "hand-off":
            return first == "placement"
        return (
            diagnosis.input_bound
            and _name(diagnosis.bottleneck) == self.culprit
            and (self.cause != "bursts" or first == "buffer_size")
            and (self.cause != "slow-tail" or first == "num_parallel_calls")
            and (self.cause != "full-reorder-buffer" or first == "reorder_buffer_bytes")
            and (self.cause != "slow-rank" or diagnosis.straggler == self.slow_rank)
        )


def wait(seconds: float, element: Any) -> Any:
    if seconds:
        time.sleep(seconds)
    return element


async def awaiting(seconds: float, element: Any) -> Any:
    await asyncio.sleep(seconds)
    return element


def tail(seconds: float, every: int, number: int) -> np.ndarray:
    """One call in `every` takes as long as all the others."""
    return inflate(50_000, wait(seconds * (every if number % every == every - 1 else 1), number))


def compute(seconds: float, element: Any) -> Any:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))
    return element


def stall(seconds: float, every: int, number: int) -> np.ndarray:
    return inflate(2_500_000, wait(seconds * (number % every == every - 1), number))


def one_in(every: int, number: int) -> bool:
    return number % every == 0


def inflate(size: int, _: int) -> np.ndarray:
    return np.empty(size, np.uint8)


@dataclass
class Store:
    seconds: float

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, index: int) -> int:
        return wait(self.seconds, index)


def _inner(stage: Stage, count: int, _: int) -> rs.Dataset:
    return stage.added_to(rs.Dataset.range(count))


def _name(label: str | None) -> str:
    return (label or "").partition("(")[0]


class _Builder:
    def __init__(self, cause: str, seed: int) -> None:
        self.random = Random(f"{cause} {seed}")
        self.cost = self.random.uniform(0.008, 0.025)
        """What the planted cause takes for each delivered element."""
        self.stages: list[Stage] = []
        self.facts: dict[str, Any] = {
            "placement": self.random.choice(("actors", "actors", "fused", "local")),
            "step": self.cost * self.random.uniform(0.05, 0.3),
        }

    def add(self, method: str, argument: Any, **settings: Any) -> str:
        self.stages.append(Stage(f"stage{len(self.stages)}", method, argument, settings))
        return self.stages[-1].name

    def plant(self, method: str, argument: Any, **settings: Any) -> None:
        self.facts["culprit"] = self.add(method, argument, **settings)

    def source(self) -> None:
        self.add("range", _ENDLESS)
        self.decoys()

    def work(self, seconds: float) -> Callable[[Any], Any]:
        return partial(self.random.choice((wait, compute)), seconds)

    def decoys(self) -> None:
        """Up to two stages that cost little."""
        for _ in range(self.random.randrange(3)):
            if self.random.random() < 0.25:
                self.add("shuffle", 4, seed=0)
            else:
                self.add("map", self.work(self.cost * self.random.uniform(0, 0.01)))


def _cpu_map(build: _Builder) -> None:
    build.source()
    build.plant("map", partial(compute, build.cost))
    if build.facts["placement"] == "local":  # where nothing can run Python in parallel
        build.facts["placement"] = "fused"


def _waiting_map(build: _Builder) -> None:
    build.source()
    build.plant("map", partial(wait, build.cost))


def _slow_source(build: _Builder) -> None:
    build.plant("from_source", Store(build.cost))


def _behind_filter(build: _Builder) -> None:
    """The map after the filter takes longer for each call, but is called less often."""
    every = build.random.randint(8, 16)
    build.source()
    build.plant("map", partial(wait, build.cost / every))
    build.add("filter", partial(one_in, every))
    build.add("map", build.work(build.cost / 4))


def _before_batch(build: _Builder) -> None:
    batch = build.random.choice((8, 16, 32))
    build.source()
    build.plant("map", partial(wait, build.cost / batch))
    build.add("batch", batch)
    build.add("map", build.work(build.cost / 4))


def _in_interleave(build: _Builder) -> None:
    build.source()
    build.add("interleave", build.random.randint(20, 60), cycle_length=build.random.choice((2, 4, 8)))
    build.stages[-1] = replace(build.stages[-1], inner=Stage("inner", "map", partial(wait, build.cost)))
    build.facts["culprit"] = "inner"


def _bursts(build: _Builder) -> None:
    """On average the pipeline outruns the loop. Its elements are large, or chunks would bridge the bursts."""
    every, step = build.random.randint(25, 35), build.random.uniform(0.012, 0.016)
    build.source()
    build.plant("map", partial(stall, every * step * build.random.uniform(0.55, 0.7), every))
    build.facts.update(step=step, cycle=every, placement=build.random.choice(("fused", "local")))


def _slow_tail(build: _Builder) -> None:
    """The results that wait behind the slow calls fit in the default budget."""
    every, calls = build.random.randint(20, 30), build.random.choice((4, 6, 8))
    build.cost /= 5
    build.source()
    build.plant(
        "map", partial(tail, build.cost * calls / 2, every), num_parallel_calls=calls, workers="threads"
    )
    build.facts.update(step=build.cost * build.random.uniform(0.05, 0.4), cycle=every)


def _full_reorder_buffer(build: _Builder) -> None:
    _slow_tail(build)
    build.facts["reorder_buffer_bytes"] = 50_000 * build.random.randint(12, 20)


def _awaiting_map(build: _Builder) -> None:
    build.source()
    build.plant("map", partial(awaiting, 4 * build.cost), num_parallel_calls=4)


def _hand_off(build: _Builder) -> None:
    build.cost = 0.0
    build.source()
    build.add("map", partial(inflate, build.random.randint(500_000, 4_000_000)))
    for _ in range(build.random.randint(2, 3)):
        build.add("map", partial(wait, 0.0))
    build.facts.update(placement="actors", step=0.0)


def _slow_consumer(build: _Builder) -> None:
    build.source()
    build.add("map", build.work(build.cost * build.random.uniform(0.1, 0.7)))
    build.facts["step"] = build.cost


def _slow_rank(build: _Builder) -> None:
    _waiting_map(build)
    ranks = build.random.randint(2, 3)
    build.facts.update(ranks=ranks, slow_rank=build.random.randrange(ranks), step=build.cost / 3)


CAUSES = {
    "cpu-map": _cpu_map,
    "waiting-map": _waiting_map,
    "slow-source": _slow_source,
    "behind-filter": _behind_filter,
    "before-batch": _before_batch,
    "in-interleave": _in_interleave,
    "bursts": _bursts,
    "slow-tail": _slow_tail,
    "full-reorder-buffer": _full_reorder_buffer,
    "awaiting-map": _awaiting_map,
    "hand-off": _hand_off,
    "slow-consumer": _slow_consumer,
    "slow-rank": _slow_rank,
}


def planted(cause: str, seed: int) -> Case:
    build = _Builder(cause, seed)
    CAUSES[cause](build)
    build.decoys()
    build.add("prefetch", 2)
    return Case(cause, tuple(build.stages), **build.facts)
