"""Timing a DataLoader's sampling, fetching and collating as stages, in whichever process does them."""

import itertools
import json
import multiprocessing.util
import operator
import os
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.interrupts import raised_by_handler
from raydata_stats.engine.measuring.meter import BLOCKED, WORKING, Meter, Stopwatch, Usage
from raydata_stats.engine.sampling.sampler import share_samples
from raydata_stats.stats.run_length import constant
from raydata_stats.stats.telemetry import COLLATE, FETCH, SAMPLER, TO_DATE, SlowCall, StageStats

MOST_BYTES = 1 << 16  # in a worker's message
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_MOST_NOTED = 256
_MOST_PARTS = 64  # of one container in a batch
_SMALLEST_IMAGE = 64  # pixels on a side


class _Batches:
    """One of the stages. A batch is only noted, and counted later with others, which is quicker."""

    def __init__(self, name: str) -> None:
        self.meter = Meter(StageStats(name), users_code=True)
        self.stopwatch = Stopwatch(self.meter)
        self._noted: deque[tuple[Usage, int, int, int]] = deque()
        self._lock = threading.RLock()
        self._pid = os.getpid()  # a forked child must not wait for a lock that another thread held

    def note(self, made: list[Any], used: int) -> None:
        if self._pid != os.getpid():
            return
        block = Objects(made)
        try:
            size = block.nbytes
        except Exception:  # a value whose size cannot be asked is still the script's to use
            size = 0
        self.meter.count_boxed(block, size)
        self._noted.append((self.stopwatch.take_work(), len(made), size, used))
        if len(self._noted) >= _MOST_NOTED:
            self.count()

    def note_slowest(self, indices: list[Any], stamps: list[float]) -> None:
        """`stamps` has the batch's start and end, and between those each sample's start if that is known."""
        if (
            not indices
            or type(indices[0]) not in (int, str)
            or not self.meter.is_slow(stamps[-1] - stamps[0])
        ):
            return
        if len(stamps) == len(indices) + 2:
            seconds, began, index = max(
                zip(map(operator.sub, stamps[2:], stamps[1:]), stamps[1:], itertools.count())
            )
            indices = indices[index : index + 1]
        else:
            seconds, began = (stamps[-1] - stamps[0]) / len(indices), stamps[0]
        if (
            self._pid == os.getpid()
            and self.meter.is_slow(seconds)
            and all(type(each) in (int, str) for each in indices[:4])
        ):
            listed = ", ".join(map(repr, indices[:4])) + ", ..." * (len(indices) > 4)
            what = f"index {listed}" if len(indices) == 1 else f"each of the indices {listed}"
            self.meter.count_slow_call(SlowCall(seconds, began + TO_DATE, what))

    def count(self) -> None:
        meter = self.meter
        with self._lock:
            while self._noted:
                usage, made, size, used = self._noted.popleft()
                meter.count_outcome(usage, constant(usage.wall / max(made, 1), made), False)
                meter.count_chunk(made, 0, size)
                if used:
                    meter.stats.used[FETCH] = meter.stats.used.get(FETCH, 0) + used


class _Stamping(list[Any]):
    """A batch's indices, which note the time as each is taken. Only PyTorch's own code gets them."""

    stamps: list[float]

    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            self.stamps.append(time.perf_counter())
            yield index


def _arrays_in(batch: Any, depth: int = 3) -> list[Any]:
    """A batch's arrays and tensors. Only plain containers are looked into."""
    if type(batch) in (list, tuple, dict):
        parts = itertools.islice(batch.values() if type(batch) is dict else batch, _MOST_PARTS * (depth > 0))
        return [array for part in parts for array in _arrays_in(part, depth - 1)]
    return [batch] * (
        (type(batch).__module__, type(batch).__name__) in (("torch", "Tensor"), ("numpy", "ndarray"))
    )


def _is_float_images(batch: Any) -> bool:
    if not str(batch.dtype).endswith("float32") or getattr(batch, "is_nested", False) or batch.ndim != 4:
        return False
    channels, *sides = sorted(batch.shape[1:])
    return bool(channels == 3 and sides[0] >= _SMALLEST_IMAGE)


def _takes_one_by_one(dataset: Any) -> bool:
    """Whether PyTorch's code goes through a batch's indices, and asks for each sample in turn."""
    if (type(dataset).__module__, type(dataset).__name__) == ("torch.utils.data.dataset", "Subset"):
        dataset = dataset.dataset
    return not any(hasattr(type(dataset), name) for name in ("__getitems__", "__getattr__"))


class FetchMeter:
    """A failure of its own ends the timing, and is raised only to whoever reads it."""

    def __init__(self) -> None:
        self._sampler, self._fetched, self._collated = self._stages = tuple(
            map(_Batches, (SAMPLER, FETCH, COLLATE))
        )
        self._error: Exception | None = None

    def start(self) -> None:
        for stage in self._stages:
            stage.meter.profile.start()

    def stop(self) -> None:
        for stage in self._stages:
            stage.meter.profile.stop()

    def sample(self, next_index: Callable[[Any], Any], iterator: Any) -> Any:
        """Times the private method by which a DataLoader's iterator asks its sampler for a batch."""
        try:
            self._sampler.stopwatch.switch(WORKING)
        except Exception as error:
            self._fail(error)
        is_batch = False
        try:
            index, is_batch = next_index(iterator), True
            return index
        finally:
            try:
                self._sampler.stopwatch.switch(BLOCKED)
                self._sampler.note([None] * is_batch, 0)
            except Exception as error:
                self._fail(error)

    def measure(self, fetcher: Any) -> None:
        """Takes the private object that a DataLoader's iterator or worker gets batches from."""
        fetched, collated = self._fetched, self._collated
        fetching, collating = fetched.stopwatch, collated.stopwatch
        get_batch, collate_fn, itself = type(fetcher).fetch, fetcher.collate_fn, weakref.ref(fetcher)
        is_batched, stamps, indices = fetcher.auto_collation, list[float](), list[Any]()
        is_first = True
        takes_one_by_one = is_batched and _takes_one_by_one(fetcher.dataset)

        def fetch(index: Any) -> Any:
            try:
                stamps[:] = [fetching.switch(WORKING)]
                indices[:] = index if is_batched and type(index) is list else [index]
                if takes_one_by_one and type(index) is list:
                    (index := _Stamping(index)).stamps = stamps
            except Exception as error:
                self._fail(error)
            try:
                return get_batch(itself(), index)
            except BaseException:
                try:
                    for stage in (fetched, collated):
                        stage.stopwatch.switch(BLOCKED)
                        stage.note([], 0)
                except Exception as error:
                    self._fail(error)
                raise

        def collate(samples: Any) -> Any:
            nonlocal is_first
            made = samples if is_batched and type(samples) is list else [samples]
            count = len(made)
            try:
                fetched.note_slowest(indices, [*stamps, fetching.switch(BLOCKED)])
                fetched.note(made, 0)
                collating.switch(WORKING)
            except Exception as error:
                self._fail(error)
            batch = collate_fn(samples)
            try:
                collating.switch(BLOCKED)
                collated.note([batch], count)
                if is_first:
                    is_first, arrays, stats = False, _arrays_in(batch), collated.meter.stats
                    stats.has_float_images = any(map(_is_float_images, arrays))
                    stats.tensors = sum(type(array).__name__ == "Tensor" for array in arrays)
            except Exception as error:
                self._fail(error)
            return batch

        fetcher.fetch, fetcher.collate_fn = fetch, collate

    def _fail(self, error: Exception) -> None:
        if raised_by_handler(error):
            raise error
        self._error = self._error or error.with_traceback(None)

    def read(self) -> list[StageStats]:
        """The sampler's, the fetching's and the collating's."""
        if self._error is not None:
            raise self._error
        for stage in self._stages:
            stage.count()
        return [stage.meter.read() for stage in self._stages]


class InWorker:
    """A `worker_init_fn`. Each of its messages has all the figures so far, so a lost one does no harm."""

    def __init__(self, own_init: Callable[[int], None] | None, channel: socket.socket) -> None:
        self._own_init, self._channel = own_init, channel

    def __call__(self, worker: int) -> None:
        if self._own_init is not None:
            self._own_init(worker)
        with suppress(Exception):  # another PyTorch may lack these names, and is then not looked into
            self._start(worker)

    def _start(self, worker: int) -> None:
        from torch.utils.data import _DatasetKind, get_worker_info

        share_samples(getattr(get_worker_info(), "num_workers", 1))
        began, cpu = time.monotonic(), time.process_time()
        create, meter, sending = _DatasetKind.create_fetcher, FetchMeter(), threading.Lock()
        meter.start()

        def create_fetcher(*arguments: Any) -> Any:
            fetcher = create(*arguments)
            with suppress(Exception):
                meter.measure(fetcher)
            return fetcher

        def send() -> None:
            with sending:
                try:
                    stages = meter.read()[1:]
                    stages[-1].process_cpu = time.process_time() - cpu
                    message: Any = [each.to_plain() for each in stages]
                except Exception as error:
                    message = repr(error)
                with suppress(OSError):  # the loop is not reading, or has gone
                    self._channel.send(f"{worker} {json.dumps(message, default=float)}".encode())

        def keep_sending() -> None:
            """The loop asks all workers at once for their latest, by leaving a message unread."""
            with suppress(Exception), selectors.DefaultSelector() as asked:
                asked.register(self._channel, selectors.EVENT_READ)
                while True:
                    is_asked = asked.select(
                        min(max(time.monotonic() - began, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                    )
                    send()
                    time.sleep(_SHORTEST_PAUSE / 10 * bool(is_asked))

        self._channel.setblocking(False)
        send()  # before any batch, since a brief pass may be over before the next message
        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
        multiprocessing.util.Finalize(None, send, exitpriority=1)
        threading.Thread(target=keep_sending, name="raydata_stats-report", daemon=True).start()


def received(message: bytes) -> list[StageStats]:
    """Takes what follows the worker's number."""
    try:
        stages = json.loads(message)
    except ValueError:  # it was too long, and has been cut
        return []
    if isinstance(stages, str):
        raise RuntimeError(f"in a DataLoader's worker: {stages}")
    return list(map(StageStats.from_plain, stages))
