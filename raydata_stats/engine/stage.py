"""One pass of one step: runs its operator a chunk at a time, and measures around it."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata_stats.engine import values
from raydata_stats.engine.chunk import (
    CHUNK_BYTES,
    CHUNK_SECONDS,
    END,
    Cancelled,
    Chunk,
    Halt,
    Opening,
    Position,
    Token,
)
from raydata_stats.engine.context import Context
from raydata_stats.engine.meter import BLOCKED, WORKING
from raydata_stats.engine.node import Probe, Step
from raydata_stats.stats.ledger import Series

if TYPE_CHECKING:
    from raydata_stats.engine.host import Host


class Stage:
    def __init__(self, host: "Host", step: Step, opening: Opening, position: Position, token: Token) -> None:
        self._context = context = Context(host, step, opening, token)
        _, self._snapshot, self._skip, _ = position
        saved, learned = self._snapshot or (None, {})
        context.learned.update(learned)
        context.meter.stats.passes += 1
        self._operator = step.node.run(context, saved)
        self._halt: Halt | None = None
        self._ended = False
        self._unspent = 0.0  # own time that has not led to an output yet

    def pull(self, wait: bool) -> Chunk:
        if self._halt is not None:
            raise self._halt
        if self._ended:
            return Chunk()
        context = self._context
        context.token.check()
        context.may_wait, context.chunk_is_cut = wait, False
        context.deadline = context.stopwatch.switch(WORKING) + CHUNK_SECONDS
        try:
            self._run()
        except Cancelled:
            raise
        except Exception as error:  # what was made before it is still delivered
            self._halt = error if isinstance(error, Halt) else Halt(failure=context.failure(error))
        chunk = self._finish_chunk()
        if chunk.ends or self._halt is not None:
            self.close()
        return self._without_replayed(chunk)

    def close(self) -> None:
        self._ended = True
        try:
            self._operator.close()
        finally:
            self._context.close()

    def _run(self) -> None:
        context, output = self._context, self._context.output
        for _ in self._operator:
            full = len(output.items) >= context.meter.limit or output.size >= CHUNK_BYTES
            if full or context.chunk_is_cut or time.perf_counter() > context.deadline:
                return
        output.add([END], [0])

    def _finish_chunk(self) -> Chunk:
        context = self._context
        size = context.output.size
        chunk = context.output.take()
        chunk.before = self._snapshot
        if context.save is not None and not chunk.ends and self._halt is None:
            self._snapshot = (context.save(), dict(context.learned))
            chunk.after = None if context.output.holds_entries else self._snapshot
        context.stopwatch.switch(BLOCKED)
        self._measure(chunk, size)
        for probe in context.step.probes if chunk.items else ():
            try:
                chunk.ledger.add(probe.key, _probed(probe, chunk))
            except Exception as error:
                raise Halt(failure=context.failure(error)) from None
        return chunk

    def _measure(self, chunk: Chunk, size: int) -> None:
        """Counts the work, and spreads what no call accounts for over the outputs."""
        context, meter = self._context, self._context.meter
        usage, warming = context.stopwatch.take_work(), not meter.stats.chunks
        meter.count_work(usage, warming)
        self._unspent += usage.wall
        if context.call_times:
            calls = np.concatenate(context.call_times)
            context.call_times.clear()
            self._unspent = max(self._unspent - calls.sum(), 0.0)
            meter.calls_function = True
            if not warming:
                meter.count_times(calls)
        if not chunk.items:
            return
        share, self._unspent = self._unspent / len(chunk.items), 0.0
        chunk.ledger.cost = chunk.ledger.cost + share
        elements = len(chunk.items) - len(chunk.breaks)
        if elements and not warming and not meter.calls_function:
            meter.count_times(share, elements)
        meter.count_chunk(elements, len(chunk.breaks) - chunk.ends, size)

    def _without_replayed(self, chunk: Chunk) -> Chunk:
        """Drops the items that lie between the snapshot this pass began from and its position."""
        if self._skip and chunk.items:
            count = chunk.skipped = min(self._skip, len(chunk.items) - chunk.ends)
            self._skip -= count
            chunk.ledger = chunk.ledger.slice(count, len(chunk.items))
            chunk.items = chunk.items[count:]
            chunk.breaks = [index - count for index in chunk.breaks if index >= count]
        return chunk


def _probed(probe: Probe, chunk: Chunk) -> Series:
    """Latency is recorded for elements and errors, and bytes for elements."""
    counted = np.ones(len(chunk.items), np.int64)
    if probe.measure == "latency":
        microseconds = chunk.ledger.cost[: len(chunk.items) - chunk.ends] * 1e6
        if not chunk.ends:
            return Series(microseconds)
        counted[-1] = 0
        return Series.counted(microseconds, counted)
    counted[chunk.breaks] = 0
    elements: list[Any] = (
        [chunk.items[index] for index in np.flatnonzero(counted)] if chunk.breaks else chunk.items
    )
    return Series.counted(np.fromiter(map(values.size, elements), np.float64, len(elements)), counted)
