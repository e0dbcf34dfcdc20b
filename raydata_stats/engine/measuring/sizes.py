"""The memory of elements of any kind, and of this process. Both are measured now and then."""

import functools
import math
import os
import time
from contextlib import suppress

import numpy as np
import psutil

from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.size_estimates import estimated_size, stored_size
from raydata_stats.engine.interrupts import pass_on_interrupt

_REST = 1000  # the pause after a measurement, as a multiple of the time that the measurement took
_FREE_SAMPLES = 8
_AT_ONCE = 4

_inherited, _inherited_due = 0, math.inf  # only a forked process has inherited memory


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
    """The quick estimate of Python objects can be far off. This class compares it with a cache's size."""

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
                estimated, stored = estimated_size(element), stored_size(element)
                self._estimated, self._stored = self._estimated + estimated, self._stored + stored
        except Exception as error:  # measuring must not fail, whatever the element
            pass_on_interrupt(error)
        self._samples += min(_AT_ONCE, len(block))
        self._due = began + _REST * (time.perf_counter() - began)
