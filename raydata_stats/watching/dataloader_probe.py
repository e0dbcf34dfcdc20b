"""The stages of one DataLoader over all its passes, gathered from this process and from its workers."""

import functools
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from raydata_stats.diagnosis.runs import added, added_by_name
from raydata_stats.driver.loop.loader import Loader
from raydata_stats.engine.function import function_name
from raydata_stats.stats.telemetry import COLLATE, FETCH, SAMPLER, StageStats
from raydata_stats.stats.traits import Trait
from raydata_stats.watching.ending import is_tuned
from raydata_stats.watching.fetch_meter import (
    MOST_BYTES,
    FetchMeter,
    InWorker,
    received,
)

_ANSWER_SECONDS = 0.25
_MOST_TASKS = 512  # of workers that have ended
_NOTABLE_SAMPLER = 0.05  # of the time that fetching and collating take
_BUFFER_BYTES = 1 << 20  # macOS would hold about 4 kB


def innermost_dataset(dataloader: Any) -> Any:
    """The user's dataset, inside any `Subset` or other wrapper of a library."""
    dataset = vars(dataloader).get("dataset")
    while type(dataset).__module__.startswith(("torch.", "accelerate.")) and "dataset" in vars(dataset):
        dataset = vars(dataset)["dataset"]
    return dataset


def settings_of(iterable: Any) -> dict[str, Any]:
    """The DataLoader's arguments that bear on its speed. Another loader may have a `batch_size`."""
    own = getattr(iterable, "__dict__", {})
    names = "batch_size num_workers prefetch_factor persistent_workers pin_memory drop_last in_order"
    settings = {name: own[name] for name in names.split() if type(own.get(name)) in (int, bool)}
    if "_dataset_kind" in own:
        settings["iterable"] = own["_dataset_kind"] == 1
        if not settings["iterable"]:
            has_own_batches = own["batch_size"] is None and own["batch_sampler"] is not None
            settings["sampler"] = type(own["batch_sampler" if has_own_batches else "sampler"]).__name__
    return settings


class Probe:
    def __init__(self, loader: Loader, dataloader: Any, collate_fn: Any) -> None:
        self._loader = weakref.ref(loader)
        self._details = {
            SAMPLER: settings_of(dataloader).get("sampler"),
            FETCH: type(innermost_dataset(dataloader)).__name__,
            COLLATE: function_name(collate_fn),
        }
        self._count = vars(dataloader)["num_workers"]
        self._batches = vars(dataloader)["batch_sampler"] is not None
        self.dataloader = dataloader if is_tuned() else None  # else the script decides how long that lives
        self.meter = FetchMeter()
        self._workers: list[Workers] = []
        self._ended: list[StageStats] = []
        self._ended_batches: list[int] = []
        self._shows_sampler = False
        self._asked_at = -1  # batches delivered
        self._lock = threading.RLock()

    def new_workers(self) -> "Workers | None":
        """For an iterator that is about to start its workers."""
        if not self._count or not hasattr(socket, "AF_UNIX"):
            return None
        self._workers.append(workers := Workers(self._count))
        return workers

    def ask_workers(self) -> None:
        """Workers report only once a second, and persistent workers send no last report after a pass."""
        with self._lock:
            for workers in self._workers[-1:]:
                workers.ask()

    def tick(self) -> list[StageStats]:
        """Takes in the workers' messages, for which their socket has only so much room."""
        with self._lock:
            for workers in self._workers.copy():
                is_over = workers.is_over
                workers.receive()
                if is_over:
                    self._ended = added_by_name(workers.stages(), self._ended)
                    for stage in self._ended:
                        del stage.tasks[_MOST_TASKS:]
                    self._ended_batches = _summed(self._ended_batches, workers.batches())
                    self._workers.remove(workers)
                    workers.close()
        return []

    def stages(self, fresh: bool) -> list[StageStats]:
        loader = self._loader()
        with self._lock:
            self.tick()
            if fresh and loader and not loader.open_passes and self._asked_at != loader.times.delivered:
                self._asked_at = loader.times.delivered
                self.ask_workers()
            sampler, *made = self.meter.read()
            if self._count:
                made = functools.reduce(
                    added_by_name, [*(each.stages() for each in self._workers[::-1]), self._ended]
                )
                if loader is not None:
                    counts = (each.batches() for each in self._workers)
                    loader.description.worker_batches = functools.reduce(_summed, counts, self._ended_batches)
        stages = [self._described(stage, self._count) for stage in made]
        work = sum(stage.work for stage in made)
        self._shows_sampler |= sampler.work + sampler.stuck > max(_NOTABLE_SAMPLER * work, 0.05)
        if not stages or not self._shows_sampler:
            return stages
        batches = stages[-1].elements_out
        fetch = replace(stages[0], inputs=[SAMPLER], used={SAMPLER: batches}, elements_in=batches)
        return [replace(self._described(sampler, 0), bytes_out=0), fetch, stages[-1]]

    def _described(self, stage: StageStats, workers: int) -> StageStats:
        return replace(
            stage,
            kind=stage.name,
            label=f"{stage.name}({self._details[stage.name]})",
            inputs=[FETCH] * (stage.name == COLLATE),
            process="workers" if workers else "consumer",
            workers="workers" if workers else "",
            parallelism=max(workers, 1),
            traits=[Trait.BATCHES.value] * (stage.name == COLLATE and self._batches),
            passes=1,
        )


class Workers:
    """The workers of one iterator, and the socket over which they report."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._latest: dict[int, bytes] = {}
        self._iterator: Callable[[], Any] = lambda: None
        self._pid = os.getpid()
        self._receiver, self._channel = pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.close = weakref.finalize(self, _close, pair)
        self.close.atexit = False
        for each in pair:
            each.setblocking(False)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)

    def init_fn(self, own_init: Any) -> InWorker:
        return InWorker(own_init, self._channel)

    def end_with(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)

    @property
    def is_over(self) -> bool:
        return isinstance(self._iterator, weakref.ref) and self._iterator() is None

    def receive(self) -> set[int]:
        """Returns the workers that were heard from."""
        heard = set()
        with suppress(OSError):
            while self._pid == os.getpid():
                worker, _, message = self._receiver.recv(MOST_BYTES).partition(b" ")
                self._latest[int(worker)] = message
                heard.add(int(worker))
        return heard

    def ask(self) -> None:
        self.receive()
        if getattr(self._iterator(), "_shutdown", True):
            return
        heard, deadline = set[int](), time.monotonic() + _ANSWER_SECONDS
        with suppress(OSError):
            self._receiver.send(b"?")
            try:
                while len(heard) < self._count and time.monotonic() < deadline:
                    time.sleep(0.001)
                    heard |= self.receive()
            finally:
                self._channel.recv(1)

    def stages(self) -> list[StageStats]:
        each_worker = filter(None, map(received, self._latest.values()))
        return list(map(_of_all_workers, zip(*each_worker, strict=True)))

    def batches(self) -> list[int]:
        """By worker."""
        last = (received(self._latest.get(worker, b""))[-1:] for worker in range(self._count))
        return [sum(stage.elements_out for stage in stages) for stages in last]


def _close(pair: tuple[socket.socket, ...]) -> None:
    for each in pair:
        each.close()


def _summed(first: list[int], second: list[int]) -> list[int]:
    return list(map(sum, zip_longest(first, second, fillvalue=0)))


def _of_all_workers(stages: tuple[StageStats, ...]) -> StageStats:
    longest_stuck_first = sorted(stages, key=lambda stage: -stage.stuck)
    return replace(functools.reduce(added, longest_stuck_first), memory=sum(stage.memory for stage in stages))
