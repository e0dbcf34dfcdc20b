"""The waiting share against the idle share that a device records, with a slower and a quicker input."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import raydata_stats as rs
from benchmarks.figures import target

_STEPS = 80
_INPUT_TO_STEP = (0.5, 0.9, 1.3, 2, 4)


class Simulated:
    def __init__(self) -> None:
        self.times: list[float] = []
        self._stream = ThreadPoolExecutor(1)

    def step(self) -> Any:
        return self._stream.submit(self._work)

    def _work(self) -> None:
        self.times.append(time.perf_counter())
        time.sleep(0.023)
        self.times.append(time.perf_counter())

    def finish(self, last: Any) -> None:
        last.result()


class Jax:
    """A callback would make it synchronous, so a thread of the benchmark's own waits for each result."""

    def __init__(self) -> None:
        import jax

        self.times: list[float] = []
        self._x = jax.numpy.ones((700, 700))
        self._step = jax.jit(lambda x: jax.numpy.tanh(x @ x) @ x / 700)
        self._waiter = ThreadPoolExecutor(1)

    def step(self) -> Any:
        given, self._x = time.perf_counter(), self._step(self._x)
        self._waiter.submit(self._note, given, self._x)
        return self._x

    def _note(self, given: float, result: Any) -> None:
        """A step begins when it has been given and the one before has ended."""
        result.block_until_ready()
        self.times += [max([given, *self.times[-1:]]), time.perf_counter()]

    def finish(self, last: Any) -> None:
        self._waiter.submit(int).result()


def run() -> None:
    stats = rs.StatsAggregator(in_process=True)
    for device in (Simulated(), Jax()):
        device.finish([device.step() for _ in range(12)][-1])
        step, errors = float(np.median(np.diff(device.times)[::2])), []
        for ratio in _INPUT_TO_STEP:
            device.times.clear()
            loader = stats.watch(map(time.sleep, [ratio * step] * _STEPS))
            for _ in loader:
                last = loader.track(device.step())
            device.finish(last)
            idle = np.diff(device.times)[1::2].sum() / (device.times[-1] - device.times[0])
            loop = stats.snapshot().runs[0].consumer
            host, share = loop.waits.sum / (loop.waits.sum + loop.steps.sum), stats.diagnose().waiting_share
            errors.append(abs(share - idle))
            print(
                f"{type(device).__name__}, a step of {step * 1e3:.0f} ms, input {ratio}x: "
                f"idle {idle:.1%}, judged {share:.1%}, the host waited {host:.0%}"
            )
        target(
            f"{type(device).__name__}, within 5 points",
            f"{100 * max(errors):.1f} at most",
            max(errors) <= 0.05,
        )
