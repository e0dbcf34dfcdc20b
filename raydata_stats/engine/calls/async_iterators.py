"""Reading an async generator from a stage's thread."""

import asyncio
import threading
import time
from collections.abc import AsyncIterable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

from raydata_stats.engine.calls.event_loop import event_loop, sample_awaits, working_for
from raydata_stats.engine.measuring.meter import Meter
from raydata_stats.engine.recording import current_sink
from raydata_stats.engine.sampling.sampler import working
from raydata_stats.engine.streams.stream import POLL_SECONDS, CancelToken


class AsyncReader:
    """Gets an element at each request. One asyncio task runs the whole generator, as `async with` needs."""

    def __init__(self, source: AsyncIterable[Any], token: CancelToken, meter: Meter) -> None:
        self._source, self._token, self._meter = source, token, meter
        self._events = event_loop()
        self._requests: asyncio.Queue[Any] = asyncio.Queue()  # each is the sink for an element's statistics
        self._answers: SimpleQueue[list[Any] | BaseException] = SimpleQueue()
        self._in_call: dict[Any, float] = {}

    def elements(self) -> Iterator[Any]:
        stop = self._events.start(self._serve)
        try:
            while isinstance(answer := self._next(), list):
                yield answer.pop()
            if isinstance(answer, asyncio.CancelledError):
                raise RuntimeError(f"the generator raised {answer!r}") from answer
            if not isinstance(answer, StopAsyncIteration):
                raise answer
        finally:
            stop()

    def _next(self) -> list[Any] | BaseException:
        self._events.loop.call_soon_threadsafe(self._requests.put_nowait, current_sink.get())
        profile = working.pop(threading.get_ident(), None)  # the time goes to the generator's lines
        try:
            while True:
                try:
                    return self._answers.get(timeout=POLL_SECONDS)
                except Empty:
                    self._token.check()
        finally:
            self._events.count_work(self._meter)
            if profile is not None:
                working[threading.get_ident()] = profile

    async def _serve(self) -> None:
        profile = self._meter.profile
        sampling = asyncio.create_task(sample_awaits(self._events, profile, self._in_call))
        self._reading = self._work()
        try:
            await working_for(profile, self._reading)
        finally:
            sampling.cancel()
            await asyncio.wait([sampling])

    async def _work(self) -> None:
        iterator = None
        try:
            iterator = aiter(self._source)
            while True:
                current_sink.set(await self._requests.get())
                self._in_call[self._reading] = time.perf_counter()
                self._answers.put([await anext(iterator)])
                self._in_call.clear()
        except BaseException as error:
            self._answers.put(error)
        if close := getattr(iterator, "aclose", None):
            await close()
