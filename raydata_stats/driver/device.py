"""How much of the loop's waiting an asynchronous device did not notice, because it was still busy."""

import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
import optree

from raydata_stats.actors import exit_hooks
from raydata_stats.engine import switch_interval
from raydata_stats.engine.interrupts import pass_on_interrupt

_SMALL = 1024  # values in a result such as a loss, which no later step takes over
_CLOSEST_EVENTS = 1e-3  # seconds between two pairs of CUDA events, on average
_READY_WITHIN = 5e-4  # seconds by which a result may be noted late
_JOIN_SECONDS = 10.0

_threads: set[threading.Thread] = set()


def cuda_in_use() -> Any:
    """`torch.cuda`, if the script has started it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def cuda_device(cuda: Any) -> int | None:
    """The one that holds the script's tensors, which need not be the current one. None if none does yet."""
    devices = cuda.current_device(), *range(cuda.device_count())
    return next((device for device in devices if cuda.memory_allocated(device)), None)


def other_device_in_use() -> bool:
    """It starts none. JAX counts wherever it runs, since it is asynchronous on a CPU too."""
    modules = sys.modules
    with suppress(Exception):  # another thread may be importing one
        if getattr(modules.get("jax._src.xla_bridge"), "_backends", False):
            return True
        if any(name in modules for name in ("torch_xla", "cupy", "mlx.core")):
            return True
        eager = modules.get("tensorflow.python.eager.context")
        if eager and getattr(context := eager.context_safe(), "_initialized", False) and context.num_gpus():
            return True
        if torch := modules.get("torch"):
            on_mps = torch.backends.mps.is_available() and torch.mps.current_allocated_memory()
            return bool(on_mps or torch.xpu.is_initialized())
    return False


class CudaWaits:
    """Records an event as the loop enters `next()`, and one as it leaves. The device idled between the two.

    Only the loop's thread calls CUDA, since a call from another would spoil a graph that is being captured.
    """

    def __init__(self, cuda: Any, device: int, stamp: Callable[[float], None]) -> None:
        self._cuda, self._device, self._stamp = cuda, device, stamp
        self._entered: tuple[Any, float] | None = None
        self._pending: deque[tuple[Any, Any, float]] = deque()
        self._waited = self._idled = 0.0
        self._chance = random.Random()
        self._last, self._period = time.perf_counter(), 1.0

    @property
    def hidden_share(self) -> float | None:
        return 1 - self._idled / self._waited if self._waited else None

    def enter(self, now: float) -> None:
        """A very quick loop has only some of its waits measured, chosen by chance."""
        self._stamp(now)
        self._last, self._period = now, 0.99 * min(self._period, 0.01) + 0.01 * (now - self._last)
        self._entered = None
        if self._chance.random() * _CLOSEST_EVENTS < self._period:
            self._attempt(lambda: setattr(self, "_entered", (self._recorded(), now)))

    def leave(self, now: float) -> None:
        if self._entered is not None:
            self._attempt(lambda: self._measure(now))
        self._stamp(now)

    def _measure(self, now: float) -> None:
        assert self._entered is not None
        entered, since = self._entered
        while self._pending and self._pending[0][1].query():
            first, last, waited = self._pending.popleft()
            self._idled += min(first.elapsed_time(last) / 1e3, waited)
            self._waited += waited
        if entered.query():
            self._pending.append((entered, self._recorded(), now - since))
        else:  # the device has not even got to the start of this wait
            self._waited += now - since

    def _recorded(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def _attempt(self, action: Callable[[], None]) -> None:
        """A failure of CUDA is the script's own to report. This wait then goes unmeasured."""
        try:
            action()
        except Exception as error:
            pass_on_interrupt(error)


@dataclass
class _Result:
    tracked: float
    parts: list[float | None]
    """When each became ready."""

    @property
    def ready(self) -> float:
        return max(np.inf if part is None else part for part in self.parts)


class TrackedResults:
    """The device was idle from when one step's result was ready until the next was begun."""

    def __init__(self) -> None:
        self.hidden = 0.0
        """Seconds of waiting."""
        self._new: deque[_Result] = deque()
        self._unready: deque[_Result] = deque()
        self._last: _Result | None = None
        self._waited = 0.0  # by the loop in all, when the last was tracked
        self._free_at, self._step = 0.0, 0.0  # the device's, after the last result that is ready
        self._arrays: SimpleQueue[tuple[_Result, list[Any]] | None] | None = None
        self._stopped = False

    def __bool__(self) -> bool:
        return bool(self._last or self._new)

    def add(self, result: Any) -> None:
        """Whatever in `result` is neither an array of a device nor a future is passed over."""
        now, jax = time.perf_counter(), sys.modules.get("jax")
        leaves = jax.tree_util.tree_leaves(result) if jax else optree.tree_leaves(result)
        futures = [leaf for leaf in leaves if hasattr(leaf, "add_done_callback")]
        arrays = [leaf for leaf in leaves if hasattr(leaf, "block_until_ready")]
        arrays = [array for array in arrays if getattr(array, "size", 0) <= _SMALL] or arrays[-1:]
        if self._stopped or not (futures or arrays):
            return
        self._new.append(tracked := _Result(now, [None] * (len(futures) + bool(arrays))))
        for index, future in enumerate(futures):
            future.add_done_callback(lambda _, at=index: tracked.parts.__setitem__(at, time.perf_counter()))
        if arrays:
            if self._arrays is None:
                self._arrays = SimpleQueue()
                _threads.add(
                    thread := threading.Thread(target=self._serve, name="raydata_stats-device", daemon=True)
                )
                thread.start()
            self._arrays.put((tracked, arrays))

    def _serve(self) -> None:
        assert self._arrays is not None
        for tracked, arrays in iter(self._arrays.get, None):
            switch_interval.shorten(_READY_WITHIN)
            try:
                for array in () if self._stopped else arrays:
                    with suppress(Exception):  # the script will meet the same error itself
                        array.block_until_ready()
                tracked.parts[-1] = time.perf_counter()
            finally:
                switch_interval.restore(_READY_WITHIN)
        _threads.discard(threading.current_thread())

    def advance(self, times: np.ndarray, waited: np.ndarray) -> None:
        """By each of `times`, the loop had waited for `waited` seconds in all."""
        while self._new and self._new[0].tracked <= times[-1]:
            result = self._new.popleft()
            self._step_begins(result.tracked, float(np.interp(result.tracked, times, waited)))
            self._last = result
            self._unready.append(result)
        while self._unready and (ready := self._unready[0].ready) < np.inf:
            took = ready - max(self._free_at, self._unready.popleft().tracked)
            self._free_at, self._step = ready, 0.8 * (self._step or took) + 0.2 * took

    def _step_begins(self, now: float, waited: float) -> None:
        wait, self._waited = waited - self._waited, waited
        if self._last is not None:
            self.hidden += wait - min(max(now - self._last.ready, 0.0), wait)

    def backlog(self, now: float) -> float:
        """About how long the device will take over the steps that it has been given."""
        if not self._unready:
            return 0.0
        return max(max(self._free_at, self._unready[0].tracked) + self._step * len(self._unready) - now, 0.0)

    def stop(self, now: float, waited: float) -> None:
        self._step_begins(now, waited)
        self._stopped = True
        if self._arrays is not None:
            self._arrays.put(None)


@exit_hooks.register
def _join() -> None:
    """A thread that comes back from JAX while Python is shutting down would abort the process."""
    for thread in list(_threads):
        thread.join(_JOIN_SECONDS)
