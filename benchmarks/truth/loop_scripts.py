"""Seeded training scripts, composed from the shapes of loop that people write. Each has a clock of its own.

A script is ordinary source text. Its `clock(part)` calls say what the loop does from there on, so nothing
stands between the loop and its loaders.
"""

import math
import random
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

_SECONDS = 2.2  # of a script, roughly
_FORK_SECONDS = 0.025  # to start and end a worker
_BATCH = 2
_SHAPES = ("plain", "short epochs", "next(iter())", "zip", "thread", "future", "accumulation", "timm", "rs")

_PRELUDE = '''\
import itertools, json, queue, random, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor

from torch.utils.data import DataLoader, Dataset

warnings.filterwarnings("ignore", "This DataLoader will create")
spent, part, since = None, "other", 0.0


def clock(next_part):
    """Counts from the end of the first step."""
    global spent, part, since
    now = time.perf_counter()
    if spent is not None:
        spent[part] += now - since
    elif part == "step":
        spent = {"waiting": 0.0, "step": 0.0, "other": 0.0}
    part, since = next_part, now


def uneven(seconds, index):
    return seconds * random.Random(index).uniform(1 - JITTER, 1 + JITTER)


class Samples(Dataset):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(uneven(self.seconds, index))
        return index


class SlowSampler:
    def __init__(self, length, seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __iter__(self):
        for index in range(self.length):
            time.sleep(self.seconds)
            yield index


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class MultiEpochsLoader(DataLoader):
    """Keeps one iterator over all epochs, as timm's does."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        vars(self)["batch_sampler"] = Repeated(self.batch_sampler)
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


def feed(loader, batches):
    for batch in loader:
        batches.put(batch)
    batches.put(None)


def prepare(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
'''

_EPOCHS = {
    "plain": "for batch in {loader}:\n{step}",
    "next(iter())": "for _ in range({steps}):\n    batch = next(iter({loader}))\n{step}",
    "one iterator": "for _ in range({steps}):\n    batch = next(iterator)\n{step}",
    "zip": "for batch in zip({loader}):\n{step}",
    "thread": "batches = queue.Queue(3)\nthreading.Thread(target=feed, args=({loader}, batches)).start()\n"
    "while (batch := batches.get()) is not None:\n{step}",
    "future": "iterator = iter({loader})\nfuture = pool.submit(next, iterator, None)\n"
    "while (batch := future.result()) is not None:\n    future = pool.submit(next, iterator, None)\n{step}",
    "accumulation": "iterator = iter({loader})\n"
    "while batch := list(itertools.islice(iterator, {at_once})):\n{step}",
}


@dataclass(frozen=True)
class Loader:
    name: str
    """Its dataset's class, and so its tag."""
    batches: int
    seconds: float
    """To fetch one batch."""
    settings: dict[str, Any] = field(default_factory=dict)
    sampling: float = 0.0
    """Seconds to sample one batch."""

    def source(self, kind: str) -> str:
        length, seconds = self.batches * _BATCH, self.seconds / _BATCH
        if self.name == "Range":
            return self._pipeline(length, seconds)
        sampler = f", sampler=SlowSampler({length}, {self.sampling / _BATCH:.5f})" if self.sampling else ""
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return (
            f"class {self.name}(Samples):\n    length, seconds = {length}, {seconds:.5f}\n"
            f"{self.name.lower()} = {kind}({self.name}(), {_BATCH}{sampler}{settings})"
        )

    def _pipeline(self, length: int, seconds: float) -> str:
        calls, prefetch = self.settings.get("num_parallel_calls"), self.settings.get("prefetch")
        return (
            "import raydata_stats as rs\noptions = rs.Options()\noptions.placement = 'local'\n"
            f"def load(index):\n    time.sleep(uneven({seconds:.5f}, index))\n    return index\n"
            f"pipeline = rs.Dataset.range({length}).map(load, {calls}, workers='threads')"
            f"{'.cache()' * ('cache' in self.settings)}.batch({_BATCH})"
            f"{f'.prefetch({prefetch})' if prefetch else ''}.with_options(options)"
        )


@dataclass(frozen=True)
class Script:
    seed: int
    shape: str
    loaders: tuple[Loader, ...]
    """The last is named Validation, if the script validates."""
    epochs: int
    steps: int
    """In an epoch."""
    step: float
    jitter: float
    at_once: int
    first_step: float
    preparing: float
    validation: str
    checkpoints: str
    """Like `validation`: "between" epochs, "inside" them, or "" for none."""

    def __str__(self) -> str:
        first = self.loaders[0]
        extras = {
            "long first step": self.first_step,
            "work in the loop": self.preparing,
            "slow sampler": first.sampling,
            f"validation {self.validation}": self.validation,
            f"checkpoints {self.checkpoints}": self.checkpoints,
        }
        settings = [f"{name}={value}" for name, value in first.settings.items()]
        return ", ".join([f"{self.shape} {self.epochs}x{self.steps}", *settings, *filter(extras.get, extras)])

    def source(self) -> str:
        """The script writes its clock's totals to the file that its argument names."""
        names = ", ".join(each.name.lower() for each in self.loaders if each.name != "Validation")
        names = "pipeline" if self.shape == "rs" else names
        validate = (
            f'clock("waiting")\nfor _ in validation:\n    clock("step")\n'
            f'    time.sleep({self.step / 3:.4f})\n    clock("waiting")'
        )
        pauses = (self.validation, validate), (self.checkpoints, 'clock("other")\ntime.sleep(0.3)')
        every = self.epochs * self.steps * 2 // 5 + 1
        step = [
            'clock("step")',
            f"prepare({self.preparing:.4f})" * bool(self.preparing),
            f"time.sleep({self.step * self.at_once:.4f} + {self.first_step} * (not done))",
            "done += 1",
            *[f"if done % {every} == 0:\n{_indented(text)}" for when, text in pauses if when == "inside"],
            'clock("waiting")',
        ]
        epoch = _EPOCHS.get(self.shape, _EPOCHS["plain"]).format(
            loader=names, steps=self.steps, at_once=self.at_once, step=_indented(*step)
        )
        between = [text for when, text in pauses if when == "between"]
        lines = [
            f"{_PRELUDE}\n\nJITTER, done, pool = {self.jitter}, 0, ThreadPoolExecutor(1)",
            *[
                each.source("MultiEpochsLoader" if self.shape == "timm" and not at else "DataLoader")
                for at, each in enumerate(self.loaders)
            ],
            f"iterator = iter({names})" * (self.shape == "one iterator"),
            f"for epoch in range({self.epochs}):",
            _indented('clock("waiting")', epoch, *between, 'clock("other")'),
            'with open(sys.argv[1], "w") as file:\n    json.dump(spent, file)',
        ]
        return "\n".join(filter(None, lines)) + "\n"

    def following(self, advice: dict[str, Any]) -> "Script | None":
        """The script with the advice applied, or None if that cannot be done here."""
        setting, change = advice["setting"], dict(advice.get("also", {}))
        if setting in ("placement", "shards", "workers") or (
            setting == "iterator" and self.shape != "next(iter())"
        ):
            return None
        if setting != "iterator":
            change[setting] = advice["value"]
        tags = advice.get("tags") or [self.loaders[0].name]
        loaders = [
            replace(each, settings=each.settings | change) if each.name in tags else each
            for each in self.loaders
        ]
        return replace(
            self, loaders=tuple(loaders), shape="one iterator" if setting == "iterator" else self.shape
        )


def _indented(*parts: str) -> str:
    return textwrap.indent("\n".join(filter(None, parts)), "    ")


def composed(seed: int) -> Script:
    chance, shape = random.Random(seed), _SHAPES[seed % len(_SHAPES)]

    def sometimes(value: Any, otherwise: Any = 0.0, share: float = 0.25) -> Any:
        return value if chance.random() < share else otherwise

    step = chance.uniform(0.008, 0.03)
    workers = chance.choice({"accumulation": (1, 2), "zip": (0, 0, 1)}.get(shape, (0, 1, 2, 4)))
    count = chance.randint(2, 6) if shape == "zip" else 1
    fetch = step * math.exp(chance.uniform(math.log(0.1 if not workers else 0.4), math.log(4)))
    fetch *= workers or 1 / count
    settings: dict[str, Any] = {"num_workers": workers}
    if shape == "rs":
        settings = {"num_parallel_calls": workers} if workers > 1 else {}
        settings |= sometimes({"prefetch": 2}, {}, 0.5)
    elif workers and shape != "timm":
        settings |= sometimes({"persistent_workers": True}, {}, 0.5)
    sampling = 0.0 if shape in ("rs", "zip") else sometimes(step * chance.uniform(0.5, 3), share=0.15)
    preparing = sometimes(min(step / 4, 0.003))
    at_once = chance.choice((4, 8, 16)) if shape == "accumulation" else 1

    restart = 0.0 if "persistent_workers" in settings else workers * count * _FORK_SECONDS
    period = max(step + sampling, fetch / workers) if workers else step + sampling + fetch * count
    if shape == "next(iter())":
        period = step + 2 * fetch + sampling * max(2 * workers, 1) + restart
    if shape == "short epochs":
        steps = chance.randint(3, 6)
        epochs = max(round(_SECONDS / (steps * period + fetch + restart)), 3)
    else:
        epochs = 1 if shape in ("next(iter())", "accumulation") else chance.randint(1, 3)
        steps = max(round(_SECONDS / epochs / period / at_once), 6)

    names = ["Range"] if shape == "rs" else [f"Training{letter}" for letter in "ABCDEF"[:count]]
    loaders = [Loader(name, steps * at_once, fetch, settings, sampling) for name in names]
    places = ("inside",) if epochs > 3 else ("between", "inside")
    if validation := sometimes(chance.choice(places), "", 0.35):
        own = {"num_workers": chance.choice((0, 0, 2))}
        loaders.append(Loader("Validation", chance.randint(5, 8), chance.uniform(0.004, 0.04), own))
    return Script(
        seed,
        shape,
        tuple(loaders),
        epochs,
        steps,
        step,
        jitter=chance.choice((0.0, 0.2, 0.6)),
        at_once=at_once,
        first_step=sometimes(0.8),
        preparing=preparing,
        validation=validation,
        checkpoints=sometimes(chance.choice(places), ""),
    )
