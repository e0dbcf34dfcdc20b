"""One pass of one op: runs its operator a chunk at a time, and measures around it."""

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import (
    CHUNK_SECONDS,
    END,
    Chunk,
    Position,
    Savepoint,
    sliced,
)
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.guess import WrongGuess
from raydata_stats.engine.measuring.meter import BLOCKED, WORKING
from raydata_stats.engine.node import PlannedOp, Probe
from raydata_stats.engine.operator import Operator
from raydata_stats.engine.passes.stage_state import Runtime, StageState
from raydata_stats.engine.streams.replay import Checksum, Replay
from raydata_stats.engine.streams.stream import Cancelled, CancelToken, StreamAborted
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.stats.ledger import FAILED, SCALAR, Key, Ledger, Series
from raydata_stats.stats.run_length import added, concatenated, constant, total
from raydata_stats.stats.spans import NO_WORKER


class Stage:
    def __init__(
        self,
        executor: Runtime,
        op: PlannedOp,
        epoch_context: EpochContext,
        position: Position,
        token: CancelToken,
    ) -> None:
        self._epoch_context = epoch_context
        self._begin(StageState(executor, op, token), position)

    def _begin(self, state: StageState, position: Position) -> None:
        self._state, op, executor, epoch_context = state, state.op, state.executor, self._epoch_context
        assert isinstance(op.node, Operator)
        self._position, state.sent = position, position.used - position.skip
        given = epoch_context.unwanted
        self._wanted_from = max(position.used, given.until if given else 0)
        if op.spares_calls and (not op.parent or op.node.one_for_one) and epoch_context.may_spare_calls:
            is_of_use = given and given.until > position.used and (given.may_guess or op.node.one_for_one)
            state.unwanted = (
                given.moved(*[position.used] * 2) if given and is_of_use else Unwanted(position.used)
            )
        self._savepoint, self._skip, self._marks = position.savepoint, position.skip, position.marks
        saved, facts, checksum, *_ = Savepoint(*self._savepoint or (None, {}, (0, 0, 0)))
        state.facts.update(facts)
        self._path = epoch_context.path
        state.checksum = Checksum(op, checksum) if checksum and op.node.checks_replay else None
        self._replay = Replay(op, state.unknown_failures, executor.strict_replay) if self._skip else None
        state.meter.stats.passes += 1
        self._operator = op.node.run(Context(state, epoch_context), saved)
        self._aborted: StreamAborted | None = None
        self._ended = False
        self._items = position.used
        self._unspent = 0.0  # own time that has not led to an output yet

    def pull(self, wait: bool) -> Chunk:
        if self._aborted is not None:
            raise self._aborted
        if self._ended:
            return Chunk()
        state = self._state
        state.token.check()
        state.may_wait, state.chunk_is_cut = wait, False
        state.deadline = state.stopwatch.switch(WORKING) + CHUNK_SECONDS
        if (ahead := self._wanted_from - state.sent) > 0:
            state.chunk_size.elements = min(state.chunk_size.elements, ahead)
        try:
            self._run()
        except Cancelled:
            raise
        except WrongGuess as wrong:
            self.close()
            again = StageState(state.executor, state.op, state.token)
            again.learned = wrong.learned
            self._begin(again, self._position)
            return Chunk()
        except Exception as error:  # what was made before the error is still delivered
            self._aborted = (
                error if isinstance(error, StreamAborted) else StreamAborted(failure=state.failure(error))
            )
        chunk = self._finish_chunk()
        if 0 < ahead <= len(chunk):  # the first wanted element is to come as quickly as a run's first
            state.chunk_size.elements = 1
        state.sent += len(chunk)
        if chunk.ends or self._aborted is not None:
            self.close()
        if self._replay is not None:
            self._drop_replayed(chunk, self._replay)
        self._items += len(chunk)
        if chunk.ends:
            state.meter.stats.pass_length = max(state.meter.stats.pass_length, self._items - 1)
        if chunk and state.unknown_failures:
            entries = np.fromiter(((past, None) for past in state.unknown_failures), object)
            bounds = np.minimum(np.arange(len(chunk) + 1), 1) * len(entries)
            chunk.ledger.add(Key(FAILED, ""), Series(entries, bounds))
            state.unknown_failures.clear()
        if chunk and state.guesses:
            self._position = chunk.position(self._position, len(chunk))
        return chunk

    def close(self) -> None:
        self._ended = True
        try:
            self._operator.close()
        finally:
            self._state.close()

    def _run(self) -> None:
        for _ in self._operator:
            if self._state.chunk_is_due:
                return
        self._state.output.add([END], Ledger.blank(1), None)

    def _finish_chunk(self) -> Chunk:
        state = self._state
        size = state.output.size
        chunk = state.output.take()
        chunk.before, chunk.skipped = self._savepoint, state.unsaved
        if state.checksum is not None:
            state.checksum.record(chunk)
        if not state.can_save():
            state.unsaved += len(chunk)
        elif state.save is not None and not chunk.ends and self._aborted is None:
            state.unsaved = 0
            checksum = state.checksum and state.checksum.saved()
            self._savepoint = Savepoint(state.save(), dict(state.facts), checksum, state.op.id, self._path)
            chunk.after = None if state.output.holds_entries else self._savepoint
        state.stopwatch.switch(BLOCKED)
        self._measure(chunk, size)
        if chunk:
            self._record(chunk)
        return chunk

    def _measure(self, chunk: Chunk, size: int) -> None:
        """Counts the work, and spreads what no call accounts for over the outputs."""
        state, meter = self._state, self._state.meter
        usage, warming = state.stopwatch.take_work(), not meter.stats.chunks
        usage.thread = NO_WORKER
        meter.count_work(usage, warming)
        self._unspent += usage.wall
        if state.call_times:
            calls, state.call_times = concatenated(state.call_times), []
            self._unspent = max(self._unspent - total(calls), 0.0)
            meter.calls_function = True
            if not warming:
                meter.count_times(calls)
        if not chunk:
            return
        share, self._unspent = self._unspent / len(chunk), 0.0
        chunk.ledger.cost = added(constant(share, len(chunk)), chunk.ledger.cost)
        blocks = [part for part in chunk.parts if isinstance(part, Block)]
        elements = sum(map(len, blocks))
        if elements and not warming and not meter.calls_function:
            meter.count_times(constant(share, elements))
        errors = len(chunk) - elements - chunk.ends
        meter.count_blocks(blocks, errors, size)
        state.chunk_size.follow(max(elements, 1), size, any([block.boxed for block in blocks]))

    def _record(self, chunk: Chunk) -> None:
        """Adds the entries that the engine makes for every stage: parallel calls and probes."""
        state, op = self._state, self._state.op
        if op.tells_held:
            chunk.ledger.add_held(chunk.ledger.origins, -1)
        if op.node.reports_parallel_calls:
            for name, value in ("num", state.meter.stats.parallelism), ("active", state.active_calls):
                key = Key(SCALAR, f"{op.name}::{name}_parallel_calls", "", op.scope)
                chunk.ledger.add(key, Series(constant(value, len(chunk) - chunk.ends)))
        for probe in op.probes:
            try:
                probed = _probed(probe, chunk)
                if state.unwanted and state.sent < state.unwanted.until:
                    probed = probed.where(state.unwanted.are_wanted(state.sent, state.sent + len(chunk)))
                chunk.ledger.add(probe.key, probed)
            except Exception as error:
                raise StreamAborted(failure=state.failure(error)) from None

    def _drop_replayed(self, chunk: Chunk, replay: Replay) -> None:
        """Drops the items that lie between the savepoint this pass began from and its position."""
        count = min(self._skip, len(chunk) - chunk.ends)
        chunk.skipped += count
        self._skip -= count
        self._state.meter.stats.replaying = bool(self._skip)
        replay.drop(chunk.ledger.slice(0, count))
        if not self._skip:
            self._replay = None
            replay.check(self._marks)
        elif chunk.ends:
            raise replay.ended_early(self._marks)
        chunk.parts = sliced(chunk.parts, count, len(chunk))
        chunk.ledger = chunk.ledger.slice(count, len(chunk))


def _probed(probe: Probe, chunk: Chunk) -> Series:
    """Latency is recorded for elements and errors, and bytes for elements."""
    if probe.measure == "latency":
        return Series(chunk.ledger.cost[: len(chunk) - chunk.ends] * 1e6)
    sizes = concatenated([part.sizes() for part in chunk.parts if isinstance(part, Block)])
    if len(sizes) == len(chunk) - chunk.ends:
        return Series(sizes)
    counts = np.repeat([isinstance(part, Block) for part in chunk.parts], list(map(len, chunk.parts)))
    return Series.counted(sizes, counts)
