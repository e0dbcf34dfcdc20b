"""How much room elements of any kind take, and how much this process does. Both are measured now and then."""

import functools
import io
import math
import os
import pickle
import time
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import psutil

from raydata_stats.engine.blocks import Block
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.engine.values import estimated_size, is_tensor

_REST = 1000  # after measuring, it rests so many times as long
_FREE_SAMPLES = 8
_AT_ONCE = 4
_PICKLE_OVERHEAD = 41  # of a bytes object in a list
_PLAIN = (bool, int, float, complex, bytes, str, np.generic)

_inherited, _inherited_due = 0, math.inf  # only a forked process has any


def process_memory() -> int:
    """The bytes that only this process holds: not libraries, nor what it shares with others."""
    global _inherited, _inherited_due
    try:
        resident = _resident(os.getpid(), int((now := time.monotonic()) * 50))
        if now >= _inherited_due:  # what a fork shares with its parent is slow to find
            began = time.thread_time()
            _inherited = max(resident - psutil.Process().memory_full_info().uss, 0)
            _inherited_due = now + 1 + _REST * (time.thread_time() - began)
    except psutil.Error:
        return 0
    return max(resident - _inherited, 0)


@functools.lru_cache(maxsize=1)
def _resident(pid: int, moment: int) -> int:
    """The stages of a process all ask at one moment, and share the answer."""
    info = _process(pid).memory_info()
    return int(info.rss - getattr(info, "shared", 0))


_process = functools.lru_cache(maxsize=1)(psutil.Process)


def _after_fork() -> None:
    global _inherited, _inherited_due
    _inherited_due = time.monotonic() + 1
    with suppress(psutil.Error):
        _inherited = _resident(os.getpid(), 0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class SizeCorrection:
    """The quick estimate of Python objects can be far off. This compares it with what a cache would store."""

    def __init__(self) -> None:
        self._estimated = self._stored = self._samples = 0
        self._due = 0.0

    @property
    def factor(self) -> float:
        return self._stored / self._estimated if self._estimated else 1.0

    def sample(self, block: Block) -> None:
        if (began := time.perf_counter()) < self._due and self._samples >= _FREE_SAMPLES:
            return
        try:
            for element in block.take(
                np.arange(self._samples, self._samples + min(_AT_ONCE, len(block))) * 7919 % len(block)
            ).rows():
                estimated, stored = estimated_size(element), _stored_size(element)
                self._estimated, self._stored = self._estimated + estimated, self._stored + stored
        except Exception as error:  # it cannot be pickled, and so not cached
            pass_on_interrupt(error)
        self._samples += min(_AT_ONCE, len(block))
        self._due = began + _REST * (time.perf_counter() - began)


def _stored_size(value: Any) -> int:
    if isinstance(value, _PLAIN) or (type(value) is np.ndarray and not value.dtype.hasobject):
        return estimated_size(value)
    if is_tensor(value):
        return estimated_size(value)
    if type(value) in (tuple, dict):
        return sum(map(_stored_size, value.values() if isinstance(value, Mapping) else value))
    pickler = _Weigher(file := io.BytesIO())
    pickler.dump(value)
    return _PICKLE_OVERHEAD + file.tell() + pickler.left_out


class _Weigher(pickle.Pickler):
    """Leaves out what knows its own size. Pickling that could decode an image, or wait for a GPU."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.left_out = 0

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, type | FunctionType) or library == "ray":  # many elements share it
            return int, ()
        if is_tensor(value):
            size = value.numel() * value.element_size()
        elif library == "PIL" and hasattr(value, "getbands"):
            size = value.width * value.height * len(value.getbands()) * (4 if value.mode in "IF" else 1)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            return int, (value.tolist(),)
        elif not isinstance(size := getattr(value, "nbytes", None), int) or library == "pandas":
            # Nothing is ever loaded, so the class need not be named, nor be one that could be imported.
            reduced = value.__reduce_ex__(4)
            return reduced if isinstance(reduced, str) else (int, *reduced[1:5])
        self.left_out += size
        return int, ()
