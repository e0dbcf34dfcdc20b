"""Timing one setting on a copy of a DataLoader, against a stand-in for the script's step."""

import functools
import hashlib
import itertools
import math
import multiprocessing
import shutil
import threading
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from raydata_stats.diagnosis.trials import Setting, Trial
from raydata_stats.driver.machine import available_memory
from raydata_stats.watching.marked import unmarked
from raydata_stats.watching.script_source import runs_again_when_imported

_SECONDS = 0.8  # for which a trial runs at least, unless its pass ends
_WORK = bytes(1 << 16)  # hashing so much lets go of the GIL, as a model's own computing does


class OutOfMemory(Exception):
    """A trial was given up before it could take the rest of the memory."""


class StandIn(NamedTuple):
    """A step that takes as long as the script's, and keeps as many cores busy."""

    seconds: float
    cores: float
    at_once: int
    """The batches that the loop takes before it does their work."""

    def run(self, batches: int) -> None:
        threads, seconds = max(math.ceil(self.cores - 0.1), 1), self.seconds * batches
        each = seconds * min(self.cores / threads, 1.0)
        others = [threading.Thread(target=_compute, args=(each,)) for _ in range(threads - 1)]
        for thread in others:
            thread.start()
        _compute(each)
        for thread in others:
            thread.join()
        time.sleep(seconds - each)


def _compute(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        hashlib.sha256(_WORK)


def room() -> float:
    """The bytes that a trial may take: half of the free memory, or of the shared memory for batches."""
    shared = math.inf
    with suppress(OSError):
        shared = shutil.disk_usage("/dev/shm").free
    return min(available_memory(), shared) / 2


class _WorkerInfo:
    """Stands in for what `get_worker_info()` gives, and notes whether it is used to take a shard."""

    has_taken_shard = False

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        _WorkerInfo.has_taken_shard |= name in ("id", "dataset")
        return getattr(self._own, name)


def _note_sharding(own_init: Any, worker_id: int) -> None:
    """A `worker_init_fn`."""
    from torch.utils.data._utils import worker

    worker._worker_info = _WorkerInfo(worker._worker_info)  # type: ignore[assignment]
    if own_init:
        own_init(worker_id)


def _has_taken_shard(_: object) -> bool:
    """A `collate_fn`."""
    return _WorkerInfo.has_taken_shard


class Copies:
    """Plain DataLoaders over the parts of the script's. Their batches are dropped."""

    def __init__(self, dataloader: Any, step: StandIn) -> None:
        self._own, self._step = vars(dataloader), step
        self._collate_fn = unmarked(self._own["collate_fn"])[0]
        self._context = self._own.get("_DataLoader__multiprocessing_context")
        self.length: int | None = None
        with suppress(Exception):
            self.length = len(dataloader)

    def _copy(self, setting: Setting, **changed: Any) -> Any:
        from torch.utils.data import DataLoader

        own = self._own
        arguments = {name: own[name] for name in ("pin_memory", "worker_init_fn")}
        if own["_dataset_kind"] == 1:
            arguments |= {name: own[name] for name in ("batch_size", "drop_last")}
        elif own["batch_sampler"] is None:
            arguments |= {"batch_size": None, "sampler": own["sampler"]}
        else:
            arguments["batch_sampler"] = own["batch_sampler"]
        if setting.num_workers:
            arguments |= setting._asdict() | {"multiprocessing_context": self._context}
        return DataLoader(own["dataset"], **({"collate_fn": self._collate_fn} | arguments | changed))

    def workers_rerun_script(self) -> bool:
        """A worker that is not forked imports the script, which must not then train and save."""
        method = (self._context or multiprocessing).get_start_method()
        return method != "fork" and runs_again_when_imported()

    def workers_repeat_each_other(self) -> bool:
        """An iterable dataset that takes no shard gives every worker all its data, perhaps shuffled."""
        if self._own["_dataset_kind"] != 1:
            return False
        init = functools.partial(_note_sharding, self._own["worker_init_fn"])
        return not next(
            iter(self._copy(Setting(2, 1), worker_init_fn=init, collate_fn=_has_taken_shard)), False
        )

    def trial(self, setting: Setting) -> Trial:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of more workers than cores
            copy, least_free = self._copy(setting), available_memory() / 4
            if setting.persistent_workers:
                began = time.perf_counter()
                list(itertools.islice(copy, 1))
                time.sleep(min((time.perf_counter() - began) * setting.prefetch_factor, 2.0))  # until idle
            try:
                return self._timed(copy, setting, least_free)
            finally:
                if copy._iterator is not None:
                    copy._iterator._shutdown_workers()

    def _timed(self, copy: Any, setting: Setting, least_free: float) -> Trial:
        """A long pass is timed over whole rounds of the workers and the steps, and its start is added."""
        at_once, began = self._step.at_once, time.perf_counter()
        cycle, iterator = at_once if at_once > 1 else max(setting.num_workers, 1), iter(copy)
        skipped = at_once - 1  # up to the first step, nothing has been fetched ahead
        first = steady = checked = 0.0
        count = memory = 0
        for count, _ in enumerate(iterator, 1):
            now = time.perf_counter()
            first, steady = first or now, now if count == skipped + 1 else steady
            timed = count - skipped - 1
            is_nearly_over = self.length is not None and self.length - count < count / 2
            if timed >= 2 * cycle and timed % cycle == 0 and now - steady >= _SECONDS and not is_nearly_over:
                period, start = (now - steady) / timed, steady - began
                seconds = (
                    period
                    if self.length is None
                    else (start + (self.length - skipped) * period) / self.length
                )
                share = (first - began) / (seconds * self.length) if self.length else 0.0
                return Trial(setting, 1 / seconds, max(memory, _memory(iterator)), share)
            if now - checked > _SECONDS / 2:
                checked, memory = now, max(memory, _memory(iterator, is_rough=True))
                if available_memory() < least_free:
                    raise OutOfMemory("too little memory is free")
            if count % at_once == 0:
                self._step.run(at_once)
        self._step.run(count % at_once)
        self.length, seconds = count, time.perf_counter() - began
        return Trial(setting, count / seconds, memory, (first - began) / seconds if count else 0.0)


def _memory(iterator: Any, is_rough: bool = False) -> int:
    """The workers' private memory. Asking is slow, so one worker may stand for all."""
    workers, held = getattr(iterator, "_workers", []), []
    for worker in workers[:1] if is_rough else workers:
        with suppress(psutil.Error):
            held.append(psutil.Process(worker.pid).memory_full_info().uss)
    return sum(held) * len(workers) // max(len(held), 1)
