"""The stages of one DataLoader iterator, gathered from its workers."""

import functools
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raydata_stats.diagnosis.runs import added, subtracted
from raydata_stats.engine.calls import function_name
from raydata_stats.integrations import whole_script
from raydata_stats.integrations.fetch_meter import FETCH, MOST_BYTES, FetchMeter, InWorker, received
from raydata_stats.integrations.timed_iterator import Pass, unmarked
from raydata_stats.stats.telemetry import DATALOADER, StageStats

_PROBE = "_raydata_stats_probe"


def probed(loader: Any, start: Callable[[], Iterator[Any]], passes: list[Pass]) -> Iterator[Any]:
    """Starts a pass over `loader`, whose stages `passes` can then read. Persistent workers keep a probe."""
    probe = getattr(getattr(loader, "_iterator", None), _PROBE, None) if loader.persistent_workers else None
    before = probe.reported if probe else []
    probe, own_init = probe or _Probe(loader), loader.worker_init_fn
    if probe.channel is not None:
        vars(loader)["worker_init_fn"] = InWorker(own_init, probe.channel)
    try:
        iterator = start()
    finally:
        vars(loader)["worker_init_fn"] = own_init
    with suppress(AttributeError):  # a subclass may have iterators of its own
        probe.attach(iterator)
        for each in passes:
            each.stages, each.receive = functools.partial(probe.since, before), probe.receive
            each.description.placement = DATALOADER
            each.description.persistent_workers = bool(loader.persistent_workers)
            each.description.iterable_dataset = loader._dataset_kind == 1
    return iterator


def dataset_name(loader: Any) -> str:
    """The class of the user's dataset, inside any `Subset` or other wrapper of a library."""
    dataset = loader.dataset
    while type(dataset).__module__.startswith(("torch.", "accelerate.")) and "dataset" in vars(dataset):
        dataset = dataset.dataset
    return type(dataset).__name__


class _Probe:
    def __init__(self, loader: Any) -> None:
        self._details = dataset_name(loader), function_name(unmarked(loader.collate_fn)[0])
        self._workers = loader.num_workers
        self._meter: FetchMeter | None = None
        self._latest: dict[bytes, bytes] = {}  # message of each worker
        self.reported: list[StageStats] = []
        """The totals that the latest pass has reported. What came in later counts for the next."""
        self._lock = threading.Lock()
        self.channel: socket.socket | None = None
        if self._workers and hasattr(socket, "AF_UNIX"):
            self._receiver, self.channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._receiver.setblocking(False)
            self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            for each in (self._receiver, self.channel):
                weakref.finalize(self, each.close)

    def attach(self, iterator: Any) -> None:
        setattr(iterator, _PROBE, self)
        if not self._workers:
            fetcher, self._meter = iterator._dataset_fetcher, FetchMeter()
            weakref.finalize(iterator, self._meter.stop)
            self._meter.measure(fetcher)

    def receive(self) -> None:
        with self._lock, suppress(OSError):
            while self.channel is not None:
                worker, _, message = self._receiver.recv(MOST_BYTES).partition(b" ")
                self._latest[worker] = message

    def read(self) -> list[StageStats]:
        if self._meter is not None:
            return self._meter.read()
        self.receive()
        each_worker = []
        for message in self._latest.copy().values():
            with suppress(ValueError):  # it was too long, and has been cut
                each_worker.append(received(message))
        return list(map(_of_all_workers, zip(*each_worker, strict=True)))

    def since(self, before: list[StageStats]) -> list[StageStats]:
        self.reported = stages = self.read()
        # Until a worker sends more, the earlier passes stand for this one, unless all are added up.
        if before and (stages[0].elements_out > before[0].elements_out or whole_script.is_measured()):
            stages = list(map(subtracted, stages, before))
        return [
            replace(
                stage,
                kind=stage.name,
                label=f"{stage.name}({detail})",
                inputs=[] if stage.name == FETCH else [FETCH],
                process="workers" if self._workers else "consumer",
                workers="workers" if self._workers else "",
                parallelism=max(self._workers, 1),
                passes=1,
            )
            for stage, detail in zip(stages, self._details, strict=False)
        ]


def _of_all_workers(stages: tuple[StageStats, ...]) -> StageStats:
    longest_stuck_first = sorted(stages, key=lambda stage: -stage.stuck)
    return replace(functools.reduce(added, longest_stuck_first), memory=sum(stage.memory for stage in stages))
