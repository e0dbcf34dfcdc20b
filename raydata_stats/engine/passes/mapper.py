"""Applying a function to an input in order, in the stage's thread or on its workers."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from raydata_stats.engine.calls.caller import Task
from raydata_stats.engine.data.blocks import EMPTY, Block, Objects
from raydata_stats.engine.data.chunk import INNER_CHUNK_ELEMENTS, Chunk, End
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.function import CallSpec, Mapped
from raydata_stats.engine.history import Progress
from raydata_stats.engine.input import Input
from raydata_stats.engine.passes.samples import count_slow_calls, named
from raydata_stats.engine.passes.scheduler import Scheduler
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.stats.ledger import Key, Ledger, Series

_NOTHING = Mapped(EMPTY, EMPTY)


def _failed(failure: Failure) -> Chunk:
    return Chunk([failure], Ledger.blank(1))


class Mapper:
    """Gives one result for each input item, in order. The entries of each call join those of its item."""

    def __init__(
        self,
        state: StageState,
        source: Input,
        call: CallSpec,
        blank: Task,
        most: int | None,
        timing: Key | None,
        progress: Progress,
    ) -> None:
        self._state = state
        self._source = source
        self._call = call
        self._blank = blank  # what all tasks have in common
        self._most = most
        self._timing = timing
        self._progress = progress
        self._answered = source.read_count  # the position of the next result

    def results(self) -> Generator[Mapped, None, None]:
        """Some results are empty. The results stop when the input's end is next."""
        return self._in_parallel() if self._state.meter.stats.workers else self._in_sequence()

    def _task(self, block: Block) -> Task:
        """The task for the elements that were read last."""
        stop = self._source.read_count
        first = stop - len(block)
        replay_plan = self._progress.replay_plan.between(first, stop)
        return Task(
            block,
            first,
            self._blank.entropy,
            replay_plan,
            self._blank.global_key,
            self._state.meter.profile.is_on,
        )

    def _paired(self, given: Block | None, results: Chunk) -> Iterator[Mapped]:
        """`given` is None if the result is a failure of the input, for which there was no call."""
        if self._timing is not None and given is not None:
            times, first = Series(results.ledger.cost * 1e9), self._answered
            if (unwanted := self._progress.replay_plan.unwanted) and first < unwanted.until:
                times = times.where(unwanted.are_wanted(first, first + len(results)))
            results.ledger.add(self._timing, times)
        failures, position = {}, self._answered
        for part in results.parts:
            if given is not None and isinstance(part, Failure):
                failures[position] = part
            position += len(part)
        self._progress.record(results.ledger, self._answered, failures)
        self._answered = position
        self._source.annotate(results.ledger)
        start, parts = 0, deque(results.parts)
        results.parts = []
        while parts:
            made: Any = parts.popleft()
            stop = start + len(made)
            yield Mapped(given.slice(start, stop) if given and isinstance(made, Block) else EMPTY, made)
            start = stop

    def _in_sequence(self) -> Generator[Mapped, None, None]:
        state, source = self._state, self._source
        caller = state.caller(self._call)
        state.stopwatch.sample_in_hand = lambda: named(source.origins, caller.calls_in_hand())
        try:
            state.meter.stats.startup += state.stopwatch.exclude(caller.prepare())
            while not isinstance(
                got := source.read(min(self._most or state.room, INNER_CHUNK_ELEMENTS)), End
            ):
                if isinstance(got, Failure):
                    yield from self._paired(None, _failed(got))
                    continue
                if not got:
                    yield _NOTHING
                elif not got.immutable:  # what a filter's function writes to an element stays written
                    got = Objects(self._call.arguments(got))
                while got:
                    results = state.call(caller, self._task(got))
                    if state.meter.profile.is_on:
                        cost, in_bulk = results.ledger.cost, self._call.in_bulk
                        count_slow_calls(state.meter, cost, self._answered, source.origins, in_bulk)
                    yield from self._paired(got, results)
                    got = (
                        Objects(got.slice(len(results), len(got)).rows())
                        if len(results) < len(got)
                        else EMPTY
                    )
        finally:
            caller.close()

    def _in_parallel(self) -> Generator[Mapped, None, None]:
        """The elements that the workers were given are not kept."""
        scheduler = Scheduler(self._state, self._source, self._call, self._task, self._most)
        with closing(scheduler.results()) as results:
            for made in results:
                if made is None:
                    yield _NOTHING
                elif isinstance(made, Failure):
                    yield from self._paired(None, _failed(made))
                else:
                    yield from self._paired(EMPTY, made)
