"""Inner datasets that are so small that running a stage for each would cost far more than reading them.

Each dataset is read whole, right after the call that made it. The entries and telemetry are what the
datasets' stages would have recorded, but are made once for all datasets of a run of calls. With a stage for
each, interleaving files of ten lines takes 5 times the CPU time.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import CHUNK_BYTES, END, End, Part, Position
from raydata_stats.engine.input import Input
from raydata_stats.engine.measuring.meter import BLOCKED, STARVED, Meter, Stopwatch
from raydata_stats.engine.node import Node, PlannedOp
from raydata_stats.engine.passes.inner_entries import inner_entry, taken_key
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.stats.ledger import COUNTER, Key, Ledger, Series
from raydata_stats.stats.origins import RECORD_BITS, Origins, Reading, joined_names
from raydata_stats.stats.run_length import Numbers, as_array, constant, ranges, running_total
from raydata_stats.stats.undelivered import ENDED


class _Group:
    """The entries of several datasets, end to end. The end of each dataset counts as an item."""

    def __init__(self, ledger: Ledger, name: str, used: dict[str, int]) -> None:
        self.ledger, self.name, self.used = ledger, name, used


class SmallInput(Input):
    """An inner dataset that has been read whole. It has no failures, and no stream to close."""

    facts: Mapping[str, str] = {}

    def __init__(self, block: Block, group: _Group, first: int) -> None:
        self._block, self._group, self._first = block, group, first
        self.available = self._length = len(block)
        self.read_count = self.count = 0
        self.ended = False

    def peek(self, wait: bool = True) -> int | End:
        return self.available or END

    def read(self, limit: int, wait: bool = True) -> Part:
        if not (count := min(limit, self.available)):
            return END
        start = self.read_count
        self.read_count, self.available = start + count, self.available - count
        return self._block if count == self._length else self._block.slice(start, start + count)

    def position(self, ahead: int = 0) -> Position:
        """A stage reaches this position by starting afresh, and dropping what was used."""
        used = self.count + ahead
        return Position(used, None, 0, True) if used > self._length else Position(used, None, used, False)

    def use(self, count: int) -> Ledger:
        start = self._advance(count)
        return self._group.ledger.slice(start, start + count)

    def _advance(self, count: int) -> int:
        """Returns where the items lie in the group's ledger."""
        start, group = self._first + self.count, self._group
        self.count += count
        self.ended = self.count > self._length
        group.used[group.name] += count - self.ended
        return start


def use_each(sources: Sequence[Input], counts: np.ndarray) -> tuple[Ledger, np.ndarray]:
    """Uses so many items of each source. Gives all their entries, and where each source's items begin there.

    The entries of small datasets that were read together are picked at once.
    """
    ledgers, order = list[Ledger](), list[int]()
    groups: dict[_Group, tuple[list[int], list[int]]] = {}  # the sources' indices, and their items' starts
    for index, (source, count) in enumerate(zip(sources, counts.tolist(), strict=True)):
        if not count:
            continue
        if isinstance(source, SmallInput):
            indices, starts = groups.get(source._group) or groups.setdefault(source._group, ([], []))
            indices.append(index)
            starts.append(source._advance(count))
        else:
            ledgers.append(source.use(count))
            order.append(index)
    for group, (indices, starts) in groups.items():
        items, _ = ranges(np.array(starts), counts[indices])
        ledgers.append(ledger := group.ledger.reordered(items))
        ledger.origins = group.ledger.origins and group.ledger.origins.take(items)
        order += indices
    firsts = np.zeros(len(sources), np.int64)
    firsts[order] = running_total(counts[order])[:-1]
    return Ledger.concatenated(ledgers), firsts


class _Reader(NamedTuple):
    """The op that datasets of one kind would run as, and what measures that op."""

    op: PlannedOp
    meter: Meter
    stopwatch: Stopwatch


class SmallDatasets:
    """Reads small inner datasets for one pass of the stage whose function makes them.

    Few objects are kept for each dataset, since the garbage collector's work grows with their number.
    """

    def __init__(self, state: StageState) -> None:
        self._state = state
        self._reader: _Reader | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._blocks: list[Block] = []
        self._file_names: list[str] = []
        self._names: list[Numbers] = []
        self._sizes: list[int] = []  # of each record
        self._bytes = 0

    def read(self, results: list[Any]) -> bool:
        """If the last dataset is small and like those kept, keeps its elements and puts None in its place.

        Returns whether to go on.
        """
        node, state, reader = getattr(results[-1], "_node", None), self._state, self._reader
        if not isinstance(node, Node) or node.sharding or not node.may_be_small:
            return False
        if reader is None or node.name != reader.op.node.name or node.kind != reader.op.node.kind:
            if self._blocks:
                return False
            self.close()
            meter = state.executor.meter(op := state.executor.compile_inner(results[-1], state.op))
            self._reader = reader = _Reader(op, meter, Stopwatch(meter))
        _, meter, stopwatch = reader
        state.stopwatch.hand_over(STARVED, stopwatch)
        began = stopwatch.since
        try:
            contents = node.read_if_small()
        finally:
            stopwatch.hand_over(BLOCKED, state.stopwatch)
        if contents is None:
            return False
        block, sizes, nbytes, file_name, names = contents
        if meter.profile.is_on:
            meter.count_file(file_name, state.stopwatch.since - began)
        self._blocks.append(block)
        self._file_names.append(file_name)
        self._names.append(constant(0, len(block)) if names is None else names)
        self._sizes += sizes
        self._bytes += nbytes
        results[-1] = None
        warming = not meter.stats.chunks  # only the first dataset is warm-up
        return self._bytes < CHUNK_BYTES and not warming

    def take(self, path: tuple[int, ...], first: int) -> list[Input]:
        """An input for each dataset kept since the last call, made of the outer items from `first` on."""
        if not self._blocks:
            return []
        assert self._reader is not None
        op, meter, stopwatch = self._reader
        blocks, file_names, names, size = self._blocks, self._file_names, self._names, self._bytes
        sizes, lengths = np.array(self._sizes, np.int64), np.array(list(map(len, blocks)))
        self._start_over()
        bounds = running_total(lengths + 1)
        is_element = np.ones(bounds[-1], bool)
        is_element[bounds[1:] - 1] = False

        usage = stopwatch.take_work()
        share, warming = usage.wall / len(is_element), not meter.stats.chunks
        meter.count_work(usage, warming)
        if not warming:
            meter.count_times(constant(share, len(sizes)))
        meter.count_blocks(blocks, 0, size)
        meter.stats.passes += len(blocks)
        meter.stats.bytes_read += int(sizes.sum())

        ledger, offsets = Ledger(constant(share, len(is_element))), running_total(is_element)
        for label, amounts in ("records_read", constant(1, len(sizes))), ("bytes_read", sizes):
            ledger.add(Key(COUNTER, op.name, label, op.scope), Series(amounts, offsets))
        readings = [
            Reading(op.id, op.label, (*path, number), 0, name)
            for number, name in enumerate(file_names, first)
        ]
        codes, _ = ranges(np.arange(len(blocks)) << RECORD_BITS, lengths)
        ledger.origins = Origins(readings, codes, as_array(joined_names(names)), offsets)
        if not self._state.op.parent:
            taken = np.arange(1, len(ledger) + 1) - bounds[:-1].repeat(lengths + 1)
            taken[~is_element] = ENDED
            numbers = np.arange(first, first + len(blocks)).repeat(lengths + 1)
            ledger.add(taken_key(self._state.op, path), Series(inner_entry(numbers, taken)))
        group = _Group(ledger, op.qualified_name, self._state.meter.stats.used)
        group.used.setdefault(group.name, 0)
        return [
            SmallInput(block, group, start) for block, start in zip(blocks, bounds.tolist(), strict=False)
        ]

    def close(self) -> None:
        if self._reader is not None:
            self._reader.stopwatch.stop()
