"""The `image` workload in the processes of each placement, with no engine: the most that it can reach.

A sketch verifies checksums, and runs beside a Ray with an idle aggregator. It has no ledger, statistics,
errors or savepoints. A task is one batch, and a batch is overwritten a few batches later.
"""

import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from multiprocessing.connection import Client, Connection, Listener
from typing import Any
from uuid import uuid4

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

import raydata_stats as rs
from benchmarks import inputs
from benchmarks.records import Records
from benchmarks.workloads import SIDE, Pipeline, Workload, decode
from benchmarks.yardsticks import batched

_SLOTS = 8  # in shared memory; more than the batches that can be under way
_AHEAD = 5
_RECORD_SLOT_BYTES = 8 << 20

Batches = Iterator[Any]


def _slots(path: str, *shape: int) -> np.ndarray:
    with open(path, "r+b") as file:
        file.truncate(_SLOTS * int(np.prod(shape)))
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(_SLOTS, *shape)


def _checked(records: Records, workload: Workload) -> Batches:
    for batch in batched(iter(records), workload):
        deque(map(crc32c, batch), 0)
        yield batch


def _decoded(batches: Batches, stack: Callable[[int, list[np.ndarray]], Any]) -> Batches:
    def work(number: int, records: list[bytes]) -> Any:
        return stack(number, [decode(record) for record in records])

    tasks: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(2) as threads:
        for task in enumerate(batches):
            tasks.append(threads.submit(work, *task))
            if len(tasks) >= _AHEAD - 1:
                yield tasks.popleft().result()
        while tasks:
            yield tasks.popleft().result()


def _pulled(upstream: Connection) -> Batches:
    """One pass. Each request gets one batch or None, and two are in flight."""
    upstream.send(True)
    upstream.send(False)
    while (batch := upstream.recv()) is not None:
        upstream.send(False)
        yield batch
    upstream.recv()


class _Stage:
    def listen(self, secret: bytes) -> str:
        self._secret, address = secret, f"\0{uuid4().hex}"
        self._listener = Listener(address, authkey=secret)
        return address

    def serve(self, step: Callable[[Batches], Batches], address: str | None) -> None:
        upstream = Client(address, authkey=self._secret) if address else None
        downstream, batches = self._listener.accept(), iter(())
        while True:
            if downstream.recv():
                batches = step(_pulled(upstream) if upstream else iter(()))
            downstream.send(next(batches, None))


def image(workload: Workload, placement: str) -> Pipeline:
    import ray

    aggregator, records = rs.StatsAggregator(), Records(inputs.files(workload))
    if placement == "local":
        kept: Any = aggregator
        return lambda _=kept: _decoded(_checked(records, workload), lambda _, images: np.stack(images))  # type: ignore[misc]
    jpeg_path, pixel_path = (f"/proc/{os.getpid()}/fd/{os.memfd_create('sketch')}" for _ in range(2))
    shape, mapped = (workload.batch, SIDE, SIDE, 3), dict[str, np.ndarray]()

    def slot(path: str, number: int, *shape: int) -> np.ndarray:
        if path not in mapped:
            mapped[path] = _slots(path, *shape)
        return mapped[path][number % _SLOTS]  # type: ignore[no-any-return]

    def stack(number: int, images: list[np.ndarray]) -> tuple[int, int]:
        np.stack(images, out=slot(pixel_path, number, *shape)[: len(images)])
        return number, len(images)

    def read(_: Batches) -> Batches:
        for number, batch in enumerate(_checked(records, workload)):
            bounds = np.cumsum([0, *map(len, batch)]).tolist()
            memory = slot(jpeg_path, number, _RECORD_SLOT_BYTES).data
            for record, (start, stop) in zip(batch, pairwise(bounds), strict=True):
                memory[start:stop] = record
            yield number, bounds

    def decode_shared(batches: Batches) -> Batches:
        views = (
            [slot(jpeg_path, number, _RECORD_SLOT_BYTES).data[start:stop] for start, stop in pairwise(bounds)]
            for number, bounds in batches
        )
        return _decoded(views, stack)

    steps: list[Any] = [lambda _: _decoded(_checked(records, workload), stack)]
    if placement == "actors":
        steps = [read, decode_shared, iter, iter]  # the batch and the prefetch only pass names on
    secret = os.urandom(32)
    actors, address = [ray.remote(num_cpus=0)(_Stage).remote() for _ in steps], None
    for actor, step in zip(actors, steps, strict=True):
        before, address = address, ray.get(actor.listen.remote(secret))
        actor.serve.remote(step, before)
    last = Client(address, authkey=secret)

    def batches(_: Any = (aggregator, actors)) -> Batches:
        return (slot(pixel_path, number, *shape)[:count] for number, count in _pulled(last))

    return batches
