"""Inner datasets that are so small that running a stage for each would cost far more than reading them.

Each dataset is read whole, right after the call that made it. The entries and telemetry are what the
datasets' stages would have recorded, but are made once for all datasets of a run of calls. With a stage for
each, interleaving files of ten lines takes 5 times the CPU time.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import CHUNK_BYTES, END, End, Part, Position
from raydata_stats.engine.input import Input
from raydata_stats.engine.measuring.meter import BLOCKED, STARVED, Stopwatch
from raydata_stats.engine.node import Contents, Node, PlannedOp
from raydata_stats.engine.passes.inner_entries import inner_entry, taken_key
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.stats.ledger import COUNTER, Key, Ledger, Series
from raydata_stats.stats.origins import RECORD_BITS, Origins, Reading, joined_names
from raydata_stats.stats.run_length import RunLength, as_array, constant, running_total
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


def use_each(sources: Sequence[Input], counts: Sequence[int]) -> list[Ledger]:
    """What `use` gives for each source, but one ledger for small datasets whose items lie side by side."""
    spans: list[list[Any]] = []
    for source, count in zip(sources, counts, strict=True):
        if not count:
            continue
        if not isinstance(source, SmallInput):
            spans.append([source.use(count), 0, count])
            continue
        ledger, start = source._group.ledger, source._advance(count)
        if spans and spans[-1][0] is ledger and spans[-1][2] == start:
            spans[-1][2] += count
        else:
            spans.append([ledger, start, start + count])
    return [ledger.slice(start, stop) for ledger, start, stop in spans]


class SmallDatasets:
    """Reads small inner datasets for one pass of the stage whose function makes them."""

    def __init__(self, state: StageState) -> None:
        self._state = state
        self._op: PlannedOp | None = None
        self._stopwatch: Stopwatch | None = None
        self._contents: list[Contents] = []
        self._bytes = 0

    def read(self, dataset: Any) -> bool:
        """Keeps the elements of a dataset that is small and like those kept. Returns whether to go on."""
        node, state = getattr(dataset, "_node", None), self._state
        if not isinstance(node, Node) or node.sharding or not node.may_be_small:
            return False
        if self._op is None or (node.name, node.kind) != (self._op.node.name, self._op.node.kind):
            if self._contents:
                return False
            self.close()
            self._op = state.executor.compile_inner(dataset, state.op)
            self._stopwatch = Stopwatch(state.executor.meter(self._op))
        assert self._stopwatch is not None
        state.stopwatch.hand_over(STARVED, self._stopwatch)
        began = self._stopwatch.since
        try:
            contents = node.read_if_small()
        finally:
            self._stopwatch.hand_over(BLOCKED, state.stopwatch)
        if contents is None:
            return False
        if (meter := state.executor.meter(self._op)).profile.is_on:
            meter.count_file(contents.file_name, state.stopwatch.since - began)
        self._contents.append(contents)
        self._bytes += contents.nbytes
        warming = not meter.stats.chunks  # only the first dataset is warm-up
        return self._bytes < CHUNK_BYTES and not warming

    def take(self, path: tuple[int, ...], first: int) -> list[Input]:
        """An input for each dataset kept since the last call, made of the outer items from `first` on."""
        contents, size, self._contents, self._bytes = self._contents, self._bytes, [], 0
        if not contents:
            return []
        op, stopwatch = self._op, self._stopwatch
        assert op is not None and stopwatch is not None
        blocks = [each.block for each in contents]
        sizes = np.fromiter(chain.from_iterable([each.sizes for each in contents]), np.int64)
        bounds = running_total(np.array(list(map(len, blocks))) + 1)
        is_element = np.ones(bounds[-1], bool)
        is_element[bounds[1:] - 1] = False

        meter, usage = self._state.executor.meter(op), stopwatch.take_work()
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
            Reading(op.id, op.label, (*path, number), 0, each.file_name)
            for number, each in enumerate(contents, first)
        ]
        ends = (bounds[1:] - np.arange(1, len(bounds))).tolist()
        codes = as_array(RunLength([index << RECORD_BITS for index in range(len(ends))], ends, 1))
        names = [constant(0, len(each.block)) if each.names is None else each.names for each in contents]
        ledger.origins = Origins(readings, codes, as_array(joined_names(names)), offsets)
        if not self._state.op.parent:
            taken = np.arange(1, len(ledger) + 1) - bounds[:-1].repeat(np.diff(bounds))
            taken[~is_element] = ENDED
            numbers = np.arange(first, first + len(contents)).repeat(np.diff(bounds))
            ledger.add(taken_key(self._state.op, path), Series(inner_entry(numbers, taken)))
        group = _Group(ledger, op.qualified_name, self._state.meter.stats.used)
        group.used.setdefault(group.name, 0)
        return [
            SmallInput(block, group, start) for block, start in zip(blocks, bounds.tolist(), strict=False)
        ]

    def close(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.stop()
