"""What the engine holds for one pass of a stage. Operators reach it only through their `Context`."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from raydata_stats.engine.calls.caller import Caller, Task
from raydata_stats.engine.calls.workers import WorkerPool
from raydata_stats.engine.data.chunk import CHUNK_BYTES, Chunk, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.guess import Learned
from raydata_stats.engine.history import PastFailure
from raydata_stats.engine.input import Input
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.measuring.meter import DELEGATING, STARVED, WORKING, Meter, Stopwatch
from raydata_stats.engine.node import PlannedOp, Remote
from raydata_stats.engine.streams.chunk_size import ChunkSize
from raydata_stats.engine.streams.output import Output
from raydata_stats.engine.streams.replay import Checksum
from raydata_stats.engine.streams.stream import CancelToken, Stream
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.stats.ledger import Ledger
from raydata_stats.stats.run_length import Numbers

_FEW_INPUTS = 16


class Runtime(Protocol):
    """What a stage needs from the process that runs it."""

    compile_inner: Callable[[Any, PlannedOp], PlannedOp]
    strict_replay: bool

    def open(
        self, op: PlannedOp | Remote, epoch_context: EpochContext, position: Position, token: CancelToken
    ) -> Stream: ...

    def worker_pool(
        self, op: PlannedOp, call: CallSpec, token: CancelToken, wakeup: Wakeup
    ) -> WorkerPool: ...

    def meter(self, op: PlannedOp) -> Meter: ...

    def chunk_size(self, op: PlannedOp) -> ChunkSize: ...

    def start(self, function: Callable[[], None]) -> object: ...


class StageState:
    def __init__(self, executor: Runtime, op: PlannedOp, token: CancelToken) -> None:
        self.executor = executor
        self.op = op
        self.token = token
        self.meter = executor.meter(op)
        self.chunk_size = executor.chunk_size(op)
        self.stopwatch = Stopwatch(self.meter)
        self.output = Output()
        self.checksum: Checksum | None = None
        self.facts: dict[str, str] = {}
        """Facts that came with items this stage has used."""
        self.save: Callable[[], Any] | None = None
        self.can_save: Callable[[], bool] = lambda: True
        self.unsaved = 0
        """The items in the chunks that have gone out since the last savepoint."""
        self.sent = 0
        """The number of the chunk's first item."""
        self.unwanted: Unwanted | None = None
        """The stage's unwanted outputs, if the stage can spare calls for them."""
        self.learned = Learned()
        self.guesses = False
        """Whether the stage may have to begin again after a wrong guess."""
        self.deadline = 0.0
        self.may_wait = True
        self.chunk_is_cut = False
        self.call_times: list[Numbers] = []
        self.active_calls = 1
        self.unknown_failures: list[PastFailure] = []
        self._inputs: list[Input] = []
        self._prune_at = _FEW_INPUTS

    @property
    def room(self) -> int:
        return max(self.chunk_size.elements - self.output.count, 1)

    @property
    def chunk_is_due(self) -> bool:
        size = self.chunk_size
        full = self.output.count >= size.elements or self.output.size >= size.nbytes
        savepoint_is_due = self.unsaved > 0 and self.can_save()
        return full or savepoint_is_due or self.chunk_is_cut or time.perf_counter() > self.deadline

    def failure(self, error: Exception) -> Failure:
        return Failure(error, self.op.label)

    def add_input(
        self,
        name: str,
        stream: Stream | None,
        epoch_context: EpochContext,
        position: Position,
        record_fact: Callable[[str, str], None],
    ) -> Input:
        used, holds = self.meter.stats.used, self.op.tells_held

        def on_use(ledger: Ledger, count: int) -> None:
            if holds:
                ledger.add_held(ledger.origins, 1)
            for op_id, fact in ledger.facts():
                record_fact(op_id, fact)
            used[name] = used.get(name, 0) + count

        if len(self._inputs) > self._prune_at:
            self._inputs = [opened for opened in self._inputs if not opened.closed]
            self._prune_at = _FEW_INPUTS + 2 * len(self._inputs)
        self._inputs.append(Input(stream, epoch_context, position, self._pull, on_use))
        return self._inputs[-1]

    def _pull(self, stream: Stream, wait: bool) -> Chunk:
        """Never waits while outputs are ready: a slow input must not hold them back."""
        patient = self.may_wait and not self.output.count
        self.stopwatch.switch(STARVED)
        try:
            chunk = stream.pull(wait and patient)
        finally:
            self.stopwatch.switch(WORKING)
        self.chunk_is_cut |= wait and not patient and not chunk
        return chunk

    def caller(self, call: CallSpec) -> Caller:
        return Caller(call, self.token, self.meter.draws, self.meter.run_length)

    def call(self, caller: Caller, task: Task) -> Chunk:
        """Calls in this thread, for as many of the elements as the chunk has time and room for."""
        results = caller.call(task, self.deadline, CHUNK_BYTES)
        self.meter.run_length = caller.run_length
        self.call_times.append(results.ledger.cost)
        return results

    def wait(self, finished: Wakeup, pending: bool, seconds: float) -> None:
        """Waits a while for one of the workers' tasks; with outputs ready, not past the chunk's deadline."""
        if not self.may_wait or (self.output.count and not pending):
            self.chunk_is_cut = True
            return
        if self.output.count:
            seconds = min(seconds, max(self.deadline - time.perf_counter(), 0))
        self.stopwatch.switch(DELEGATING)
        self.chunk_is_cut |= not finished.wait(seconds)
        self.stopwatch.switch(WORKING)

    def close(self) -> None:
        self.stopwatch.stop()
        self.save, self.can_save = None, lambda: False
        inputs, self._inputs = self._inputs, []
        for opened in inputs:
            opened.close()
