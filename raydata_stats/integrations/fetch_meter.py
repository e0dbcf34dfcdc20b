"""Timing a DataLoader's fetching and collating as two stages, in whichever process does them."""

import json
import multiprocessing.util
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raydata_stats.aggregation.protocol import to_text
from raydata_stats.engine.blocks import Objects
from raydata_stats.engine.chunk_size import ChunkSize
from raydata_stats.engine.meter import BLOCKED, WORKING, Meter, Stopwatch
from raydata_stats.engine.sampler import share_samples
from raydata_stats.stats.run_length import constant
from raydata_stats.stats.telemetry import StageStats

FETCH, COLLATE = "Fetch", "Collate"
MOST_BYTES = 1 << 16  # in a worker's message
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class FetchMeter:
    def __init__(self) -> None:
        self._meters = [
            Meter(StageStats(name), ChunkSize(lambda *_: 1, False, 1), True) for name in (FETCH, COLLATE)
        ]
        self._stopwatches = list(map(Stopwatch, self._meters))
        for meter in self._meters:
            meter.profile.start()

    def measure(self, fetcher: Any) -> Any:
        """Takes the private object that a DataLoader's iterator or worker gets batches from."""
        fetching, collating = self._stopwatches
        get_batch, collate_fn, itself = type(fetcher).fetch, fetcher.collate_fn, weakref.ref(fetcher)
        is_batched = fetcher.auto_collation

        def fetch(index: Any) -> Any:
            fetching.switch(WORKING)
            try:
                return get_batch(itself(), index)
            finally:
                fetching.switch(BLOCKED)
                collating.switch(BLOCKED)

        def collate(samples: Any) -> Any:
            fetching.switch(BLOCKED)
            count = self._count(0, samples if is_batched and isinstance(samples, list) else [samples], 0)
            collating.switch(WORKING)
            batch = collate_fn(samples)
            collating.switch(BLOCKED)
            self._count(1, [batch], count)
            return batch

        fetcher.fetch, fetcher.collate_fn = fetch, collate
        return fetcher

    def _count(self, stage: int, made: list[Any], used: int) -> int:
        meter, usage = self._meters[stage], self._stopwatches[stage].take_work()
        meter.count_outcome(usage, constant(usage.wall / max(len(made), 1), len(made)), False)
        block, size = Objects(made), 0
        with suppress(Exception):  # a value whose size cannot be asked is still the script's to use
            size = block.nbytes
        meter.count_chunk([block] if made else [], 0, size)
        if used:
            meter.stats.used[FETCH] = meter.stats.used.get(FETCH, 0) + used
        return len(made)

    def read(self) -> list[StageStats]:
        return [meter.read() for meter in self._meters]

    def stop(self) -> None:
        for meter in self._meters:
            meter.profile.stop()


class InWorker:
    """A `worker_init_fn`. Each of its messages has all the figures so far, so a lost one does no harm."""

    def __init__(self, own_init: Callable[[int], None] | None, channel: socket.socket) -> None:
        self._own_init, self._channel = own_init, channel

    def __call__(self, worker: int) -> None:
        if self._own_init is not None:
            self._own_init(worker)
        with suppress(Exception):  # another PyTorch may lack these names, and is then not looked into
            self._start()

    def _start(self) -> None:
        from torch.utils.data import _DatasetKind, get_worker_info

        share_samples(getattr(get_worker_info(), "num_workers", 1))
        began, cpu = time.monotonic(), time.process_time()
        create, meter = _DatasetKind.create_fetcher, FetchMeter()

        def create_fetcher(*arguments: Any) -> Any:
            fetcher = create(*arguments)
            with suppress(AttributeError):
                meter.measure(fetcher)
            return fetcher

        def send() -> None:
            stages = meter.read()
            stages[-1].process_cpu = time.process_time() - cpu
            with suppress(OSError):  # the loop is not reading, or has gone
                self._channel.send(to_text([os.getpid(), [each.to_plain() for each in stages]]).encode())

        def keep_sending() -> None:
            while True:
                time.sleep(min(max(time.monotonic() - began, _SHORTEST_PAUSE), _LONGEST_PAUSE))
                send()

        self._channel.setblocking(False)
        send()  # before any batch, since a brief pass may be over before the next message
        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
        multiprocessing.util.Finalize(None, send, exitpriority=1)
        threading.Thread(target=keep_sending, name="raydata_stats-report", daemon=True).start()


def received(message: bytes) -> tuple[int, list[StageStats]]:
    """The worker's process id, and its stages."""
    worker, stages = json.loads(message)
    return worker, list(map(StageStats.from_plain, stages))
