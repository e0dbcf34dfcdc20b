"""The event loop on which a process runs its stages' coroutines, and where the coroutines' time goes.

A session, a lock or a semaphore works only on the event loop that first used it, and a module or a class may
keep such an object from pass to pass. So the event loop lasts as long as the process. Its thread ends
whenever no stage needs it.
"""

import asyncio
import contextvars
import functools
import os
import random
import selectors
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

from raydata_stats.engine.calls.daemon_threads import Ending
from raydata_stats.engine.measuring.meter import Meter
from raydata_stats.engine.sampling import attribution
from raydata_stats.engine.sampling.awaits import awaiting_stack
from raydata_stats.engine.sampling.sampler import Profile, working
from raydata_stats.errors import FailedPreconditionError

_CLEAN_UP_SECONDS = 5.0
_SAMPLE_SECONDS, _MOST_SAMPLED = 0.05, 4
_STACK_AFTER = 0.25  # seconds


class _TimedSelector(selectors.DefaultSelector):
    """The event loop is idle while it is inside `select`, and busy otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.idle = self.busy = self.cpu = 0.0
        self.woke = 0.0, 0.0
        """When the event loop last left `select`: by the clock, and by its thread's CPU time."""

    def select(self, timeout: float | None = None) -> Any:
        began, cpu, profile = (
            time.perf_counter(),
            time.thread_time(),
            working.pop(threading.get_ident(), None),
        )
        self.busy += began - self.woke[0]
        self.cpu += cpu - self.woke[1]
        events = super().select(timeout)
        self.woke = began if timeout == 0 else time.perf_counter(), cpu
        self.idle += self.woke[0] - began
        if profile is not None:
            working[threading.get_ident()] = profile
        return events


class _Loop(asyncio.SelectorEventLoop):
    def __del__(self, *_: Any) -> None:
        """Does not close: a forked child shares the selector, so the parent's event loop would go deaf."""


class EventLoop:
    def __init__(self) -> None:
        self.times = _TimedSelector()
        self.loop = _Loop(self.times)
        self._lock = threading.RLock()
        self._users = 0
        self._thread: threading.Thread | None = None
        self._counted = 0.0, 0.0

    def start(self, function: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], None]:
        """Runs a coroutine. Returns a function that cancels it, and waits a while for it to clean up."""
        if threading.current_thread() is self._thread:
            raise FailedPreconditionError(
                "An async function is iterating over a dataset that needs the same event loop, and would "
                "wait for ever. Iterate over it in asyncio.to_thread"
            )
        tasks, ending = list[asyncio.Task[None]](), Ending()

        def begin() -> None:
            tasks.append(self.loop.create_task(function()))
            tasks[0].add_done_callback(end)

        def end(_: object) -> None:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.loop.stop()
            ending.set()

        def stop() -> None:
            if not ending.wait(0):
                self.loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                ending.wait(0 if threading.current_thread() is self._thread else _CLEAN_UP_SECONDS)

        with self._lock:
            self._users += 1
            self.loop.call_soon_threadsafe(begin, context=contextvars.Context())
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="raydata_stats-events", daemon=True)
                self._thread.start()
        return stop

    def _run(self) -> None:
        self.times.woke = time.perf_counter(), time.thread_time()
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # raised by a task, whose awaiter gets it too
                self.loop.run_forever()
            with self._lock:
                if not self._users:
                    working.pop(threading.get_ident(), None)
                    self._thread = None
                    return

    def count_work(self, meter: Meter) -> None:
        """Gives a stage the event loop's work that no stage has been given yet."""
        with self._lock:
            (busy, cpu), self._counted = self._counted, (self.times.busy, self.times.cpu)
            meter.stats.loop_busy += self._counted[0] - busy
            meter.stats.cpu += self._counted[1] - cpu


event_loop = functools.cache(EventLoop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=event_loop.cache_clear)


@types.coroutine
def working_for(profile: Profile, coroutine: Any) -> Generator[Any, Any, None]:
    """Runs a coroutine, and tells the sampler at each resumption whose work this thread is doing."""
    thread, resume, value = threading.get_ident(), coroutine.send, None
    while True:
        working[thread] = profile
        try:
            awaited = resume(value)
        except StopIteration:
            return
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


async def sample_awaits(events: EventLoop, profile: Profile, calls: dict[Any, float]) -> None:
    """Charges the lines at which coroutines wait. `calls` has each one in a call, with the call's start.

    The sampler's thread charges the lines that keep the event loop busy. While the event loop has time to
    spare, each call is held up by what it awaits, and counts. Otherwise all calls wait for the event loop,
    and count as one.
    """
    chance, times = random.Random(), events.times
    first_idle, first_busy, idle = times.idle, times.busy, times.idle
    try:
        while True:
            await asyncio.sleep((0.5 + chance.random()) * _SAMPLE_SECONDS)
            seconds, idle = times.idle - idle, times.idle
            profile.awaiting = []
            if not calls:
                continue
            with suppress(Exception):  # measuring must not fail, whatever is awaited
                oldest, began = next(iter(calls.items()))
                if time.perf_counter() - began > _STACK_AFTER:
                    profile.awaiting = attribution.described(awaiting_stack(oldest))
                if profile.is_sampled:
                    has_time = idle - first_idle > (times.busy - first_busy) / 4
                    sampled = chance.sample(list(calls), min(len(calls), _MOST_SAMPLED))
                    seconds *= (len(calls) if has_time else 1) / len(sampled)
                    for line in filter(None, map(attribution.charged_line, map(awaiting_stack, sampled))):
                        profile.charge(line, seconds, 0.0, seconds)
    finally:
        profile.awaiting = []
