"""How much of a loop's waiting a CUDA device did not notice, because the device was still busy.

One event is recorded as a wait begins, and another as it ends. The device idled between the two.
"""

import ctypes
import functools
import os
import random
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from raydata_stats.engine.interrupts import pass_on_interrupt

_CLOSEST_EVENTS = 1e-3  # seconds between two measured waits, on average
_MOST_PENDING = 256  # waits whose events the device has not reached
_SHORTEST_SEARCH, _LONGEST_SEARCH = 0.01, 2.0  # seconds between two searches for the script's device
_MOST_OF_MEMORY = 0.9
_RELAXED = 2  # cudaStreamCaptureModeRelaxed

_events: list[Any] = []
"""Every event ever made. Destroying an event would abort a forked worker, so all are reused and kept."""
_spare: defaultdict[int, list[Any]] = defaultdict(list)  # by device

if hasattr(os, "register_at_fork"):  # a child that exits normally frees this module's variables
    os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(_events)))


def cuda_waits() -> "CudaWaits | None":
    """None unless the script has started CUDA. Any thread may call this."""
    cuda = sys.modules.get("torch.cuda")
    return CudaWaits(cuda) if getattr(cuda, "is_initialized", bool)() else None


class _Wait(NamedTuple):
    device: int
    events: list[Any]
    """The event of the wait's beginning, and then the event of its end."""
    seconds: float


class CudaWaits:
    """The waits for one loader, over all its epochs. Only `enter` and `leave` call CUDA.

    Events go on the device's default stream, where steps run. A loop that takes its batches under another
    stream, as torchrec's does, is measured only once the default stream has been seen busy.
    """

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._device: int | None = None
        self._search_due, self._search_period = 0.0, _SHORTEST_SEARCH
        self._waits: deque[_Wait] = deque()  # the last wait may still be going on
        self._began: float | None = None  # the present wait, if it is being measured
        self._waited_and_idled = 0.0, 0.0
        self._seen_busy = self._seen_side_stream = False
        self._chance = random.Random()
        self._last, self._period = 0.0, 1.0
        weakref.finalize(self, _release_all, self._waits).atexit = False

    @property
    def hidden_share(self) -> float | None:
        """None while unknown. Any thread may read this."""
        waited, idled = self._waited_and_idled
        if not waited or self._device is None or (self._seen_side_stream and not self._seen_busy):
            return None
        return 1 - idled / waited

    def enter(self, now: float) -> None:
        """A very quick loop has only some of its waits measured, chosen by chance."""
        self._last, self._period = now, 0.99 * min(self._period, 0.01) + 0.01 * min(now - self._last, 1.0)
        self._began = None
        if self._chance.random() * _CLOSEST_EVENTS < self._period:
            self._attempt(self._begin, now)

    def leave(self, now: float) -> None:
        if (began := self._began) is not None:
            self._began = None
            self._attempt(self._end, now - began)

    def _attempt(self, action: Callable[[float], None], argument: float) -> None:
        """A failure of CUDA is the script's own to report. This wait then goes unmeasured.

        While any thread captures a graph, querying an event breaks the capture, unless the querying thread is
        in the relaxed mode.
        """
        try:
            if not self._cuda.is_initialized() or not (exchange := _capture_mode_exchange()):
                return
            mode = ctypes.c_int(_RELAXED)
            if exchange(ctypes.byref(mode)):
                return
            try:
                if not self._cuda.is_current_stream_capturing():
                    action(argument)
            finally:
                exchange(ctypes.byref(mode))
        except Exception as error:
            pass_on_interrupt(error)

    def _begin(self, now: float) -> None:
        if now >= self._search_due:
            self._search_period = min(2 * self._search_period, _LONGEST_SEARCH)
            self._search_due = now + self._search_period
            if (found := _scripts_device(self._cuda)) != self._device:
                self._device, self._waited_and_idled, self._seen_busy = found, (0.0, 0.0), False
        self._count_finished()
        if (device := self._device) is not None and len(self._waits) < _MOST_PENDING:
            self._seen_side_stream |= self._cuda.current_stream(device) != self._cuda.default_stream(device)
            self._waits.append(_Wait(device, [self._recorded(device)], 0.0))
            self._began = now

    def _end(self, seconds: float) -> None:
        device, events, _ = self._waits[-1]
        if events[0].query():
            self._waits[-1] = _Wait(device, [events[0], self._recorded(device)], seconds)
        else:  # the device has not even got to the beginning of this wait
            _release(self._waits.pop())
            self._count(seconds, 0.0)

    def _count_finished(self) -> None:
        """A wait with only one event was interrupted, and is left out."""
        while self._waits and self._waits[0].events[-1].query():
            device, events, seconds = wait = self._waits.popleft()
            try:
                if len(events) == 2 and device == self._device:
                    self._count(seconds, min(events[0].elapsed_time(events[1]) / 1e3, seconds))
            finally:
                _release(wait)

    def _count(self, seconds: float, idle: float) -> None:
        waited, idled = self._waited_and_idled
        self._waited_and_idled = waited + seconds, idled + idle
        self._seen_busy |= seconds - idle > max(seconds / 2, _CLOSEST_EVENTS)

    def _recorded(self, device: int) -> Any:
        try:
            event = _spare[device].pop()
        except IndexError:
            _events.append(event := self._cuda.Event(enable_timing=True))
        try:
            event.record(self._cuda.default_stream(device))
        except BaseException:
            _spare[device].append(event)
            raise
        return event


def _release(wait: _Wait) -> None:
    _spare[wait.device].extend(wait.events)


def _release_all(waits: deque[_Wait]) -> None:
    while waits:
        _release(waits.pop())


def _scripts_device(cuda: Any) -> int | None:
    """The device that runs the steps, or None if no single device does. No context is created on any device.

    The current device says little: it is 0 on a new thread, and for a script that only calls `.to("cuda:1")`.
    """
    devices = range(cuda.device_count())
    try:
        held = [cuda.memory_allocated(device) for device in devices]
    except RuntimeError:  # a pluggable allocator keeps no statistics
        held = [sys.modules["torch"]._C._cuda_hasPrimaryContext(device) for device in devices]
        if (chosen := cuda.current_device()) and held[chosen]:
            return int(chosen)
    return next((device for device in devices if held[device] > _MOST_OF_MEMORY * sum(held)), None)


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], int] | None:
    """The function that swaps a thread's stream capture mode, which PyTorch does not offer in Python.

    `PyDLL` keeps the GIL during the call. Getting the GIL back from another thread could take milliseconds.
    """
    is_rocm = getattr(sys.modules.get("torch.version"), "hip", None)
    with suppress(OSError, AttributeError, KeyError):
        if is_rocm:  # a search of a library also covers the libraries that it links to
            return ctypes.PyDLL(sys.modules["torch._C"].__file__).hipThreadExchangeStreamCaptureMode
        driver = ctypes.PyDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    return None
