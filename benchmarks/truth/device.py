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
    """Its computation calls back with the time as it begins and as it ends."""

    def __init__(self) -> None:
        import jax

        def stamped(x: Any) -> Any:
            def stamp(value: Any) -> Any:
                self.times.append(time.perf_counter())
                return np.float32(0)

            return x + jax.pure_callback(stamp, jax.ShapeDtypeStruct((), np.float32), x[0, 0])

        self.times: list[float] = []
        self._x = jax.numpy.ones((700, 700))
        self._step = jax.jit(lambda x: (lambda y: stamped(jax.numpy.tanh(y @ y) @ y / 700))(stamped(x)))

    def step(self) -> Any:
        self._x = self._step(self._x)
        return self._x

    def finish(self, last: Any) -> None:
        last.block_until_ready()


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
