"""How much of the loop's waiting an asynchronous device did not notice, judged by the steps' results."""

import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from raydata_stats.engine.sampling import switch_interval

_SMALL = 1024  # values in a result such as a loss, which no later step takes over
_READY_WITHIN = 5e-4  # seconds by which a result may be noted late


def other_device_in_use() -> bool:
    """Starts no device. JAX counts wherever it runs, since JAX is asynchronous on a CPU too."""
    modules = sys.modules
    with suppress(Exception):  # another thread may be importing one of these modules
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


@dataclass
class _Result:
    tracked: float
    parts: list[float | None]
    """When each of the result's futures became ready, and, last, when the result's arrays did."""

    @property
    def ready(self) -> float:
        return max(np.inf if part is None else part for part in self.parts)


class TrackedResults:
    """The device was idle from when one step's result was ready until the next step was begun."""

    def __init__(self) -> None:
        self._new: deque[_Result] = deque()
        self._unready: deque[_Result] = deque()
        self._last: _Result | None = None
        self._waited = 0.0  # the seconds that the loop has waited in all
        self._judged = self._hidden = 0.0  # the waiting up to the last tracked step, and its hidden part
        self._free_at, self._step = 0.0, 0.0  # when the device was last free, and its time for a step
        self._waiter: ThreadPoolExecutor | None = None

    def __bool__(self) -> bool:
        return bool(self._last or self._new)

    @property
    def hidden_share(self) -> float:
        return self._hidden / self._judged if self._judged else 0.0

    def add(self, result: Any) -> None:
        """Whatever in `result` is neither an array of a device nor a future is passed over."""
        now, jax = time.perf_counter(), sys.modules.get("jax")
        leaves = jax.tree_util.tree_leaves(result) if jax else optree.tree_leaves(result)
        futures = [leaf for leaf in leaves if hasattr(leaf, "add_done_callback")]
        arrays = [leaf for leaf in leaves if hasattr(leaf, "block_until_ready")]
        arrays = [array for array in arrays if getattr(array, "size", 0) <= _SMALL] or arrays[-1:]
        if not (futures or arrays):
            return
        self._new.append(tracked := _Result(now, [None] * (len(futures) + bool(arrays))))
        for index, future in enumerate(futures):
            future.add_done_callback(lambda _, at=index: tracked.parts.__setitem__(at, time.perf_counter()))
        if arrays:
            # Python joins this thread before it shuts down. A daemon thread could abort inside JAX.
            self._waiter = self._waiter or ThreadPoolExecutor(1, "raydata_stats-device")
            self._waiter.submit(_note_when_ready, tracked, arrays)

    def advance(self, times: np.ndarray, waited: np.ndarray) -> None:
        """By each of `times`, the loop had waited for `waited` seconds since the last call."""
        while self._new and self._new[0].tracked <= times[-1]:
            result = self._new.popleft()
            total = self._waited + float(np.interp(result.tracked, times, waited))
            wait, self._judged = total - self._judged, total
            if self._last is not None:
                self._hidden += wait - min(max(result.tracked - self._last.ready, 0.0), wait)
            self._last = result
            self._unready.append(result)
        self._waited += waited.item(-1)
        self._note_ready()

    def _note_ready(self) -> None:
        while self._unready and (ready := self._unready[0].ready) < np.inf:
            took = ready - max(self._free_at, self._unready.popleft().tracked)
            self._free_at, self._step = ready, 0.8 * (self._step or took) + 0.2 * took

    def backlog(self, since: float) -> float:
        """About how long after `since` the device is busy with the steps that it has been given."""
        self._note_ready()
        begins = max(self._free_at, self._unready[0].tracked) if self._unready else self._free_at
        return max(begins + self._step * len(self._unready) - since, 0.0)


def _note_when_ready(result: _Result, arrays: list[Any]) -> None:
    switch_interval.shorten(_READY_WITHIN)
    try:
        for array in arrays:
            with suppress(Exception):  # the script will meet the same error itself
                array.block_until_ready()
        result.parts[-1] = time.perf_counter()
    finally:
        switch_interval.restore(_READY_WITHIN)
