"""Timing a DataLoader's fetching and collating as two stages, in whichever process does them."""

import json
import multiprocessing.util
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raydata_stats.aggregation.protocol import to_text
from raydata_stats.engine.blocks import Objects
from raydata_stats.engine.meter import BLOCKED, WORKING, Meter, Stopwatch, Usage
from raydata_stats.engine.sampler import share_samples
from raydata_stats.stats.run_length import constant
from raydata_stats.stats.telemetry import StageStats

FETCH, COLLATE = "Fetch", "Collate"
MOST_BYTES = 1 << 16  # in a worker's message
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_MOST_NOTED = 256


class _Batches:
    """One of the two stages. A batch is only noted, and counted later with others, which is quicker."""

    def __init__(self, name: str) -> None:
        self.meter = Meter(StageStats(name), users_code=True)
        self.stopwatch = Stopwatch(self.meter)
        self._noted: deque[tuple[Usage, int, int, int]] = deque()
        self._lock = threading.RLock()
        self.meter.profile.start()

    def note(self, made: list[Any], used: int) -> None:
        block = Objects(made)
        try:
            size = block.nbytes
        except Exception:  # a value whose size cannot be asked is still the script's to use
            size = 0
        self.meter.count_boxed(block, size)
        self._noted.append((self.stopwatch.take_work(), len(made), size, used))
        if len(self._noted) >= _MOST_NOTED:
            self.count()

    def count(self) -> None:
        meter = self.meter
        with self._lock:
            while self._noted:
                usage, made, size, used = self._noted.popleft()
                meter.count_outcome(usage, constant(usage.wall / max(made, 1), made), False)
                meter.count_chunk(made, 0, size)
                if used:
                    meter.stats.used[FETCH] = meter.stats.used.get(FETCH, 0) + used


class FetchMeter:
    def __init__(self) -> None:
        self._stages = _Batches(FETCH), _Batches(COLLATE)

    def measure(self, fetcher: Any) -> Any:
        """Takes the private object that a DataLoader's iterator or worker gets batches from."""
        fetched, collated = self._stages
        fetching, collating = fetched.stopwatch, collated.stopwatch
        get_batch, collate_fn, itself = type(fetcher).fetch, fetcher.collate_fn, weakref.ref(fetcher)
        is_batched = fetcher.auto_collation

        def fetch(index: Any) -> Any:
            fetching.switch(WORKING)
            try:
                return get_batch(itself(), index)
            except BaseException:
                fetching.switch(BLOCKED)
                collating.switch(BLOCKED)
                raise

        def collate(samples: Any) -> Any:
            fetching.switch(BLOCKED)
            made = samples if is_batched and isinstance(samples, list) else [samples]
            count = len(made)
            fetched.note(made, 0)
            collating.switch(WORKING)
            batch = collate_fn(samples)
            collating.switch(BLOCKED)
            collated.note([batch], count)
            return batch

        fetcher.fetch, fetcher.collate_fn = fetch, collate
        return fetcher

    def read(self) -> list[StageStats]:
        for stage in self._stages:
            stage.count()
        return [stage.meter.read() for stage in self._stages]

    def stop(self) -> None:
        for stage in self._stages:
            stage.meter.profile.stop()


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
                self._channel.send(f"{os.getpid()} {to_text([each.to_plain() for each in stages])}".encode())

        def keep_sending() -> None:
            while True:
                time.sleep(min(max(time.monotonic() - began, _SHORTEST_PAUSE), _LONGEST_PAUSE))
                send()

        self._channel.setblocking(False)
        send()  # before any batch, since a brief pass may be over before the next message
        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
        multiprocessing.util.Finalize(None, send, exitpriority=1)
        threading.Thread(target=keep_sending, name="raydata_stats-report", daemon=True).start()


def received(message: bytes) -> list[StageStats]:
    """Takes what follows the worker's process id."""
    return list(map(StageStats.from_plain, json.loads(message)))
