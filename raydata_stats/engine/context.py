"""Everything an operator can ask of the engine."""

import functools
import math
import time
import traceback
import weakref
from collections.abc import AsyncIterable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from raydata_stats.engine.begun import WHOLE, Rest, address_of, begun_in, rest_of
from raydata_stats.engine.calls.async_iterators import AsyncReader
from raydata_stats.engine.calls.caller import Task
from raydata_stats.engine.data.blocks import EMPTY, Block
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, START, End, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.emitter import Emitter, Results
from raydata_stats.engine.entropy import CallEntropy
from raydata_stats.engine.epoch import CARRIED, EpochContext
from raydata_stats.engine.function import CallSpec, Mapped
from raydata_stats.engine.guess import Guess
from raydata_stats.engine.history import DRAWS, PastFailure, Progress, ReplayPlan, failures_in
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import PlannedOp, Remote
from raydata_stats.engine.passes.inner_entries import (
    ItemOrigins,
    inner_entry,
    note_opened,
    note_taken,
    own_or_outer,
    taken_key,
)
from raydata_stats.engine.passes.mapper import Mapper
from raydata_stats.engine.passes.samples import OriginsAt, count_slow_calls, named
from raydata_stats.engine.passes.small_datasets import SmallDatasets
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.engine.sparing import Sparing
from raydata_stats.engine.streams.inner_readers import InnerReader, InnerReaders
from raydata_stats.engine.streams.read_ahead import PrefetchBuffer, ReadAhead
from raydata_stats.engine.streams.reorder_budget import ReorderBudget
from raydata_stats.engine.streams.replay import Replay
from raydata_stats.engine.streams.stream import CancelToken, Stream
from raydata_stats.engine.unwanted import ALL, Unwanted
from raydata_stats.stats.ledger import HISTOGRAM, IGNORED, Key, Ledger
from raydata_stats.stats.origins import Origin, Origins, Reading
from raydata_stats.stats.run_length import Numbers, total
from raydata_stats.stats.telemetry import DroppedError
from raydata_stats.stats.undelivered import ENDED, repeat_in

_Piece = TypeVar("_Piece")
_LONGEST_ERROR = 200  # characters
_Opener = Callable[[CancelToken], Stream]


class Context(Emitter):
    def __init__(self, state: StageState, epoch_context: EpochContext) -> None:
        super().__init__(state)
        self.op = state.op
        self.epoch_context = epoch_context._replace(unwanted=None)
        self.sparing = Sparing(state, epoch_context)
        self.failure = state.failure
        self._readers: InnerReaders | None = None
        self._spared: list[tuple[Input, Callable[[Position], Stream]]] = []  # with how to open each again
        self._begun = {} if self.op.parent else begun_in(epoch_context)

    # Saving

    def saves(self, describe: Callable[[], Any], when: Callable[[], bool] = lambda: True) -> None:
        """From now on `describe()` gives the operator's state, as plain data, at each of its yields.

        Where `when()` is false there is no such state, and resuming replays from an earlier savepoint.
        """
        self._state.save, self._state.can_save = describe, when

    # Opening inputs

    def open(
        self,
        position: Position | None,
        index: int = 0,
        epoch_context: EpochContext | None = None,
        unwanted: Unwanted | Guess | None = None,
    ) -> Input:
        """Opens an input at a position (None is its start), in this stage's epoch or in `epoch_context`'s."""
        guess = None
        if isinstance(unwanted, Guess):
            guess, unwanted = unwanted, unwanted.unwanted
            self._state.guesses |= unwanted is not None
        elif self.op.node.one_for_one:
            unwanted = self.sparing.one_for_one(position)
        epoch_context, facts = epoch_context or self.epoch_context, self._state.facts
        epoch_context = epoch_context._replace(facts={**epoch_context.facts, **facts}, unwanted=unwanted)
        source = self._open(self.op.inputs[index], epoch_context, position, None, facts.__setitem__)
        source.guess = guess
        return source

    def open_buffered(self, position: Position | None) -> Input:
        """Opens the input behind a prefetch's buffer."""
        state = self._state
        buffer = functools.partial(PrefetchBuffer, token=state.token, op=self.op, stats=state.meter.stats)
        epoch_context = self.epoch_context._replace(unwanted=self.sparing.one_for_one(position))
        return self._open(self.op.inputs[0], epoch_context, position, buffer, state.facts.__setitem__)

    def open_inner(
        self,
        dataset: Any,
        number: int,
        position: Position | None,
        facts: Mapping[str, str] | None,
        outer: Sequence[Origin],
        numbered: bool,
    ) -> Input:
        """Opens the dataset made from input item `number`; in a parallel stage, on its own thread.

        `outer` has that item's origins. With `numbered`, the loop knows the dataset's items by their numbers.
        """
        op = self._state.executor.compile_inner(dataset, self.op)
        for kind in op.marks:
            self.mark(kind)
        inner = self._open_inner(op, number, position, facts)
        inner.inner_origins = functools.partial(own_or_outer, outer)
        if not self.op.parent:
            if numbered:
                begun = () if self.rest_of(outer) == WHOLE else address_of(outer[0])
                inner.inner_origins = ItemOrigins(self.op, inner.epoch_context.path, outer, begun)
            if op.node.reshuffles or (op.inputs and any(hasattr(each.node, "seed") for each in op.walk())):
                self.mark(DRAWS)
            key = taken_key(self.op, self.epoch_context.path)
            inner.on_use.append(functools.partial(note_taken, key, number, weakref.ref(inner)))
        return inner

    def _open_inner(
        self, op: PlannedOp, number: int, position: Position | None, facts: Mapping[str, str] | None
    ) -> Input:
        state = self._state
        path = (*self.epoch_context.path, number)
        history = self.epoch_context.history.inside(self.op, self.epoch_context.path, number)
        epoch_context = self.epoch_context._replace(
            path=path, facts=op.facts() if facts is None else facts, history=history
        )
        ahead = None
        if self.is_parallel:
            stats, passes = state.meter.stats, state.meter.stopwatches
            self._readers = self._readers or InnerReaders(stats, ReorderBudget(stats, passes))
            state.active_calls = max(self._readers.active, 1)
            ahead = functools.partial(InnerReader, token=state.token, readers=self._readers)
        if not (op.spares_calls and op.node.one_for_one and self.sparing.ahead):
            return self._open(op, epoch_context, position, ahead, op.record_fact)
        inner = self._open(op, epoch_context._replace(unwanted=ALL), position, ahead, op.record_fact)
        self._spared = [each for each in self._spared if not each[0].closed]
        self._spared.append((inner, functools.partial(self._stream, op, epoch_context, ahead)))
        return inner

    def room_for_inner(self) -> int:
        """Like `room`, for an op that outputs its inner datasets' items. Call this with no item in hand.

        Which of those items a replay will drop is not known ahead. So their maps make no calls at all until
        the first wanted output, and then the datasets are opened again.
        """
        if ahead := self.sparing.ahead:
            return min(self.room, ahead)
        while self._spared:
            inner, open_at = self._spared.pop(0)
            if not inner.closed:
                inner.reopen(open_at)
        return self.room

    @property
    def wants_inner(self) -> bool:
        """Whether to open a later dataset now, since threads are idle behind an element that is late."""
        return self._readers is not None and self._readers.wants_dataset()

    def small_datasets(self) -> SmallDatasets | None:
        """A quicker way to open small inner datasets.

        None if the inner datasets are to run on threads, if this is a replay with failures to repeat, or if
        other ranks have begun some.
        """
        is_special = self.is_parallel or self.epoch_context.history.failures or self._has_begun()
        return None if is_special else SmallDatasets(self._state)

    def _open(
        self,
        op: PlannedOp | Remote,
        epoch_context: EpochContext,
        saved: Position | None,
        read_ahead: Callable[[_Opener], ReadAhead] | None,
        record_fact: Callable[[str, str], None],
    ) -> Input:
        state, position = self._state, Position(*saved) if saved else START  # a checkpoint holds a plain list
        stream = None if position.ended else self._stream(op, epoch_context, read_ahead, position)
        name = op.qualified_name if isinstance(op, PlannedOp) else op.name
        return state.add_input(name, stream, epoch_context, position, record_fact)

    def _stream(
        self,
        op: PlannedOp | Remote,
        epoch_context: EpochContext,
        read_ahead: Callable[[_Opener], ReadAhead] | None,
        position: Position,
    ) -> Stream:
        opener = functools.partial(self._state.executor.open, op, epoch_context, position)
        if read_ahead is None:
            return opener(self._state.token)
        self._state.executor.start((ahead := read_ahead(opener)).fill)
        return ahead

    # Reading

    def blocks(self, source: Input, limit: Callable[[], int] = lambda: CHUNK_ELEMENTS) -> Iterator[Block]:
        """Reads blocks, some of them empty, for the operator to use. Failures and the end are used here."""
        while not isinstance(got := source.read(limit()), End):
            if isinstance(got, Failure):
                self.one_each(source, got)
                got = EMPTY
            yield got
        self.finish(source)

    def replay(self, source: Input, until: Position | None = None) -> Iterator[Block | Failure]:
        """Reads again up to `until`, or to the end. The items count as used, but record nothing.

        The run ends with an error if the items differ from the items that were read before.
        """
        replay = Replay(self.op, self._state.unknown_failures, self.strict_replay)
        stats = self._state.meter.stats
        left = math.inf if until is None else until.used - source.count
        while left and not source.ended:
            stats.replaying = True
            if got := source.read(int(min(left, CHUNK_ELEMENTS))):
                replay.drop(source.discard(len(got)))
                left -= len(got)
            stats.replaying = bool(left) and not source.ended
            if until is not None and (not left or source.ended):
                if source.ended > until.ended:
                    raise replay.ended_early(until.marks)
                replay.check(until.marks)
            yield EMPTY if isinstance(got, End) else got

    def changed_input(self) -> Exception:
        """The error to raise if a replay did not give elements that the stage had held."""
        return Replay(self.op, [], True).ended_early({})

    def progress(self) -> Progress:
        """For a source whose reads can fail: what failed before in this pass, and what worked."""
        return Progress(self.op, self.epoch_context.path, self.epoch_context.history)

    def watch_errors(self, source: Input, seen: Callable[[list[PastFailure], int], None]) -> None:
        """Calls `seen` with the failures behind the items used, and with how many errors were dropped."""

        def on_use(ledger: Ledger, _: int) -> None:
            ignored, failures = ledger.series.get(Key(IGNORED, "")), failures_in(ledger)
            if ignored or failures:
                seen([past for past, _ in failures], int(total(ignored.values)) if ignored else 0)

        source.on_use.append(on_use)

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """For reading ahead: what is not ready is neither waited for, nor a reason to end the chunk."""
        state = self._state
        before, state.may_wait = (state.may_wait, state.chunk_is_cut), False
        yield
        state.may_wait, state.chunk_is_cut = before

    # The chunk being made

    @property
    def room(self) -> int:
        """How many more elements the chunk should take."""
        return self._state.room

    @property
    def chunk_is_due(self) -> bool:
        """Whether the chunk will go out at the next yield."""
        return self._state.chunk_is_due

    def cut(self) -> None:
        """Ends the chunk at the next yield."""
        self._state.chunk_is_cut = True

    # Functions

    @property
    def is_parallel(self) -> bool:
        return bool(self._state.meter.stats.workers)

    def mapped(
        self,
        source: Input,
        call: CallSpec,
        entropy: CallEntropy | None = None,
        most: int | None = None,
        timing: str = "",
        spares: bool = False,
    ) -> Generator[Mapped, None, None]:
        """Calls a function on each element of `source`, on the stage's workers if it has any.

        With `entropy`, each call also gets a random generator. `most` is how many elements to call on at
        once, for operators whose outputs are not the results. `timing` names a histogram of the calls' times.
        With `spares`, the input's unwanted items get None without a call.
        """
        key = Key(HISTOGRAM, f"{self.op.name}::{timing}", "", self.op.scope) if timing else None
        global_key = self.epoch_context.global_key(self.op) if call.users_code else None
        blank = Task(EMPTY, entropy=entropy, global_key=global_key)
        progress = self.progress()
        if spares:
            progress.replay_plan = progress.replay_plan._replace(unwanted=source.epoch_context.unwanted)
        return Mapper(self._state, source, call, blank, most, key, progress).results()

    def caller(
        self, function: Callable[..., Any], origins_at: OriginsAt = lambda *_: None
    ) -> Callable[[Block], Results]:
        """Calls `function` in this thread, on as many of a block's elements as the chunk has time for.

        `origins_at` counts the calls from the start of the block in hand.
        """
        op, state = self.op, self._state
        caller = self._state.caller(
            CallSpec(function, op.label, op.scope, users_code=op.node.runs_users_code)
        )

        def call(block: Block) -> Results:
            state.stopwatch.sample_in_hand = lambda: named(origins_at, caller.calls_in_hand())
            results = state.call(caller, Task(block, sampled=state.meter.profile.is_on))
            if state.meter.profile.is_on and op.node.runs_users_code:
                count_slow_calls(state.meter, results.ledger.cost, 0, origins_at, False)
            return results

        return call

    def keep_call_times(self, count: int) -> None:
        """Of the latest calls only the first `count` did any work. The rest stay out of the own times."""
        self._state.call_times[-1] = self._state.call_times[-1][:count]

    def awaited(self, source: AsyncIterable[Any]) -> Iterator[Any]:
        """The elements of an async generator, which runs on the process's event loop."""
        return AsyncReader(source, self._state.token, self._state.meter).elements()

    def call_again(self, call: CallSpec, block: Block) -> Results:
        """For resuming: repeats calls that have been counted before."""
        caller = self._state.caller(call)
        try:
            caller.prepare()
            replay_plan = ReplayPlan(until=math.inf, delays=self.progress().replay_plan.delays)
            return caller.call(Task(block, replay_plan=replay_plan))
        finally:
            caller.close()

    @property
    def strict_replay(self) -> bool:
        """Whether what is run again must give what it gave before."""
        return self._state.executor.strict_replay

    def replaying(self, now: bool) -> None:
        """For a source that gets back to its position by itself."""
        self._state.meter.stats.replaying = now

    # Origins

    def numbered(
        self, records: Numbers, unit: str = "element", label: str = "", part: int = 0
    ) -> Origins | None:
        """The origins of a source that has no files. An inner dataset's elements get the outer origins."""
        op = self.op
        if op.parent or not len(records):
            return None
        reading = Reading(op.id, label or op.label, self.epoch_context.path, part, unit=unit)
        return Origins((reading,), records)

    def list_dropped(self, failure: Failure) -> None:
        """Adds an error to the latest errors, which the diagnosis shows."""
        if self._state.meter.profile.is_on and not failure.is_repeated:
            error = traceback.format_exception_only(failure.error)[0].strip().partition("\n")[0]
            dropped = DroppedError(time.time(), failure.sample, failure.stage, error[:_LONGEST_ERROR])
            self._state.meter.count_dropped(dropped)

    # Files

    def timed_file(self, name: str, pieces: Iterator[_Piece]) -> Iterator[_Piece]:
        """Yields the pieces of a file. The diagnosis names the file if the stage is slow or stuck on it."""
        self._state.stopwatch.sample_in_hand = lambda: name
        seconds, began = 0.0, time.perf_counter()
        for piece in pieces:
            seconds += time.perf_counter() - began
            yield piece
            began = time.perf_counter()
        self._state.meter.count_file(name, seconds + time.perf_counter() - began)

    @property
    def machine(self) -> str:
        return self._state.meter.stats.node

    def count_read(self, size: int) -> None:
        """Adds to the live count of bytes read from files."""
        self._state.meter.stats.bytes_read += size

    # Randomness

    def entropy(self, seed: int | None, per_epoch: bool = True) -> tuple[int, ...]:
        """Numbers to seed a generator with: fixed by `seed`, or else by the run, and by the epoch path."""
        return self.epoch_context.entropy(self.op.id, seed, per_epoch, bool(self.op.inputs))

    # Going on from other ranks, or from another pipeline

    @property
    def is_carried_over(self) -> bool:
        return CARRIED in self.epoch_context.facts

    def carried(self) -> Any:
        """What `driver/carry_over.py` has left for this pass of this op, or None."""
        return self.epoch_context.carried(self.op.id)

    def rest_of(self, members: Sequence[Origin]) -> Rest:
        """For an op that splits elements: the pieces of an element that no other rank has delivered."""
        return rest_of(members, self._begun)

    def _has_begun(self) -> bool:
        """Whether other ranks may have begun an element of this pass."""
        path = self.epoch_context.path
        return any(len(path) == 1 or record.repeat == repeat_in(path) for record in self._begun)

    def follow_outer(self, outer: Input) -> None:
        """Tells the loop which record each inner dataset is made of."""
        if not self.op.parent:
            outer.on_use.append(
                functools.partial(note_opened, self.op, self.epoch_context.path, weakref.ref(outer))
            )

    def no_inner(self, number: int) -> None:
        """Call this before the failure that takes the place of the dataset of this input item."""
        if not self.op.parent:
            self._note(taken_key(self.op, self.epoch_context.path), inner_entry(number, ENDED))
