"""Everything an operator can ask of the engine."""

import functools
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata_stats.engine.ahead import Ahead, Buffer, Gate
from raydata_stats.engine.calls import Call, Caller, Task
from raydata_stats.engine.chunk import (
    CHUNK_BYTES,
    CHUNK_ELEMENTS,
    START,
    Chunk,
    End,
    Failure,
    Opening,
    Position,
    Stream,
    Token,
)
from raydata_stats.engine.input import Input
from raydata_stats.engine.meter import DELEGATING, STARVED, WORKING, Stopwatch
from raydata_stats.engine.node import Remote, Step
from raydata_stats.engine.output import Output, Owners
from raydata_stats.stats.ledger import Key, Ledger

if TYPE_CHECKING:
    from raydata_stats.engine.host import Host


class Context:
    def __init__(self, host: "Host", step: Step, opening: Opening, token: Token) -> None:
        self.host = host
        self.step = step
        self.opening = opening
        self.token = token
        self.meter = host.meter(step)
        self.stopwatch = Stopwatch(self.meter)
        self.output = Output()
        self.learned: dict[str, str] = {}
        """Facts that came with items this stage has used."""
        self.save: Callable[[], Any] | None = None
        self.deadline = 0.0
        self.may_wait = True
        self.chunk_is_cut = False
        self.call_times: list[np.ndarray] = []
        self._inputs: list[Input] = []

    # Saving

    def saves(self, state: Callable[[], Any]) -> None:
        """From now on `state()` describes the operator at each of its yields."""
        self.save = state

    # Inputs

    def open(self, position: Position | None, index: int = 0, opening: Opening | None = None) -> Input:
        """Opens an input at a position (None is its start), in this stage's epoch or in `opening`'s."""
        step = self.step.inputs[index]
        opening = opening or self.opening
        opening = opening._replace(facts={**opening.facts, **self.learned})
        return self._input(
            step, opening, position, lambda opener: opener(self.token), self.learned.__setitem__
        )

    def open_buffered(self, position: Position | None) -> Input:
        """Opens the input behind a prefetch's buffer."""

        def buffered(opener: Callable[[Token], Stream]) -> Stream:
            return self.host.started(Buffer(opener, self.token, self.step, self.meter.stats))

        return self._input(self.step.inputs[0], self.opening, position, buffered, self.learned.__setitem__)

    def open_inner(
        self,
        dataset: Any,
        number: int,
        gate: Gate | None,
        position: Position | None,
        facts: Mapping[str, str] | None,
    ) -> Input:
        """Opens the dataset made from input item `number`; with a gate, on a thread of its own."""
        step = self.host.compile_inner(dataset, self.step)
        opening = Opening(
            self.opening.seed, (*self.opening.path, number), step.facts() if facts is None else facts
        )

        def inner(opener: Callable[[Token], Stream]) -> Stream:
            return opener(self.token) if gate is None else self.host.started(Ahead(opener, self.token, gate))

        return self._input(step, opening, position, inner, step.learn)

    def _input(
        self,
        step: Step | Remote,
        opening: Opening,
        position: Position | None,
        start: Callable[[Callable[[Token], Stream]], Stream],
        learn: Callable[[str, str], None],
    ) -> Input:
        used, name = self.meter.stats.used, step.path if isinstance(step, Step) else step.name

        def account(ledger: Ledger, owners: Owners, count: int) -> None:
            for step_id, fact in ledger.facts():
                learn(step_id, fact)
            used[name] = used.get(name, 0) + count
            self.output.account(ledger, owners)

        position = position or START
        stream = None if position[3] else start(functools.partial(self.host.open, step, opening, position))
        self._inputs = [opened for opened in self._inputs if not opened.closed]
        self._inputs.append(Input(stream, opening, position, self._pull, account))
        return self._inputs[-1]

    def _pull(self, stream: Stream, wait: bool) -> Chunk:
        """Never waits while outputs are ready: a slow input must not hold them back."""
        patient = self.may_wait and not self.output.items
        self.stopwatch.switch(STARVED)
        try:
            chunk = stream.pull(wait and patient)
        finally:
            self.stopwatch.switch(WORKING)
        self.chunk_is_cut |= wait and not patient and not chunk.items
        return chunk

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """For reading ahead: what is not ready is neither waited for, nor a reason to end the chunk."""
        before, self.may_wait = (self.may_wait, self.chunk_is_cut), False
        yield
        self.may_wait, self.chunk_is_cut = before

    def elements(
        self, source: Input, limit: Callable[[], int] = lambda: CHUNK_ELEMENTS
    ) -> Iterator[list[Any]]:
        """Reads runs of elements, some of them empty, for the operator to use. Failures are passed on."""
        while not isinstance(got := source.read(limit()), End):
            if isinstance(got, Failure):
                self.forward(source, got)
                got = []
            yield got
        source.use_end()

    def close(self) -> None:
        self.stopwatch.stop()
        self.save = None
        inputs, self._inputs = self._inputs, []
        for opened in inputs:
            opened.close()

    # Outputs

    @property
    def room(self) -> int:
        """How many more elements the chunk should take."""
        return max(self.meter.limit - len(self.output.items), 1)

    def emit(self, made: list[Any] | Failure, notes: Ledger | None = None) -> None:
        """Outputs elements or a failure. `notes` are the entries made for each."""
        if isinstance(made, Failure):
            self.output.add([made], [0], notes)
        else:
            self.output.add(made, None, notes)

    def emit_results(self, results: Chunk) -> None:
        self.output.add(results.items, results.breaks, results.ledger)

    def forward(self, source: Input, made: list[Any] | Failure) -> None:
        """Uses one item of `source` for each output."""
        source.use(1 if isinstance(made, Failure) else len(made), None)
        self.emit(made)

    def cut(self) -> None:
        """Ends the chunk at the next yield."""
        self.chunk_is_cut = True

    def failure(self, error: Exception) -> Failure:
        return Failure(error, self.step.label)

    def key(self, kind: str, name: str, label: str = "") -> Key:
        return Key(kind, name, label, self.step.scope)

    # Functions

    def describe(self, function: Callable[..., Any], spreads_tuples: bool = True) -> Call:
        return Call(function, self.step.label, self.step.scope, spreads_tuples)

    def caller(self, call: Call) -> Caller:
        return Caller(call, self.token, self.meter.run_length)

    def call(self, caller: Caller, task: Task) -> Chunk:
        """Calls in this thread, for as many of the items as the chunk has time and room for."""
        results = caller.call(task, self.deadline, CHUNK_BYTES)
        self.meter.run_length = caller.run_length
        self.call_times.append(results.ledger.cost)
        return results

    def wait(self, pending: list[futures.Future[Any]], seconds: float) -> None:
        """Waits a while for one of the workers' tasks; with outputs ready, not past the chunk's deadline."""
        if not self.may_wait or (self.output.items and not pending):
            self.cut()
            return
        if self.output.items:
            seconds = min(seconds, max(self.deadline - time.perf_counter(), 0))
        self.stopwatch.switch(DELEGATING)
        futures.wait(pending or [futures.Future()], seconds, futures.FIRST_COMPLETED)
        self.stopwatch.switch(WORKING)

    # Randomness

    def entropy(self, seed: int | None, per_epoch: bool = True) -> tuple[int, ...]:
        """Numbers to seed a generator with: fixed by `seed`, or else by the run, and by the epoch path."""
        base = (self.opening.seed, zlib.crc32(self.step.id.encode())) if seed is None else (seed % 2**64,)
        path = self.opening.path if per_epoch else ()
        return (*base, len(path), *path)
