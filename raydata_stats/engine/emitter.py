"""How an operator says what it made of what. Each call both uses input items and outputs the result.

Entries of an item that gave no output go with the next output, as they would in a single thread.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from raydata_stats.engine.data.blocks import EMPTY, Block, concatenate
from raydata_stats.engine.data.chunk import Chunk, Part, sliced
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.history import CONTENT, NEXT, OVERTAKEN, Progress, mark_key
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.passes.small_datasets import use_each
from raydata_stats.engine.passes.stage_state import StageState
from raydata_stats.stats.ledger import (
    COUNTER,
    FACT,
    HISTOGRAM,
    IGNORED,
    IGNORED_ERROR,
    TALLY,
    WARNING,
    Key,
    Ledger,
    Series,
)
from raydata_stats.stats.origins import Origins, concatenated
from raydata_stats.stats.run_length import Numbers, constant, counting, running_total

_MOST_SHARED = 1 << 16  # members in all, if each of several outputs gets one item's members

Results = Chunk
"""What a function returned for some elements, with what each call cost and recorded."""


class Entries:
    """Records statistics for the items of one call to the `Emitter`. Each entry counts when its item does."""

    __slots__ = ("_ledger", "_op")

    def __init__(self, ledger: Ledger, op: PlannedOp) -> None:
        self._ledger = ledger
        self._op = op

    def count(self, label: str, amounts: Numbers | None = None) -> None:
        """Increments the stage's counter for each item: by 1, or by that item's amount."""
        self._add(COUNTER, label, Series(constant(1, self._ledger.items) if amounts is None else amounts))

    def histogram(self, name: str, values: np.ndarray) -> None:
        """Adds one value for each item to the stage's histogram of this name."""
        self._ledger.add(Key(HISTOGRAM, f"{self._op.name}::{name}", "", self._op.scope), Series(values))

    def tally(self, label: str, offsets: np.ndarray, before: int) -> int:
        """Continues a running count from `before`, by `offsets[i]` before item i. Returns the new count."""
        self._add(TALLY, label, Series(counting(before + 1, int(offsets[-1])), offsets))
        return before + int(offsets[-1])

    def dropped_error(self, reported: Failure | None) -> None:
        """The loop gets the `reported` failure after all, if its epoch gives it nothing else."""
        if reported is not None:
            self._ledger.add(Key(IGNORED_ERROR, ""), Series(np.fromiter([reported], object, 1)))
        self._ledger.add(Key(IGNORED, ""), Series(constant(1, self._ledger.items)))

    def reached(self, progress: Progress, first: int, failure: Failure | None = None) -> None:
        """For a source: these items are at the positions from `first` on, or its read failed there."""
        progress.record(self._ledger, first, {} if failure is None else {first: failure})

    def read_up_to(self, progress: Progress, following: Numbers) -> None:
        """For a source: each item's part of the pass, above `RECORD_BITS` for its record's number plus 1."""
        progress.mark(self._ledger, NEXT, following)

    def _add(self, kind: str, label: str, series: Series) -> None:
        self._ledger.add(Key(kind, self._op.name, label, self._op.scope), series)


class Emitter:
    def __init__(self, state: StageState) -> None:
        self._state = state
        self._output = state.output
        self._overtaken: list[tuple[Origins | None, int]] = []  # origins of the unfinished group's items

    def emit(self, made: Part, origins: Origins | None = None) -> Entries:
        """Outputs what was made of no input item, or of items that have been used before."""
        self._output.add([made], ledger := Ledger.blank(len(made)), origins)
        return Entries(ledger, self._state.op)

    def emit_results(self, results: Results, checksums: list[int], origins: Origins | None) -> None:
        """Outputs one result for each checksum. The other calls gave nothing.

        Each checksum covers the elements up to and including its result. A later stage's replay may end at
        any result, and compares that result's checksum.
        """
        count = len(checksums)
        results.ledger.add(mark_key(self._state.op, CONTENT), Series(np.array(checksums)))
        self._output.add(sliced(results.parts, 0, count), results.ledger.slice(0, count), origins)
        if count < len(results):
            self._output.add_together([], results.ledger.slice(count, len(results)))

    def one_each(self, source: Input | Sequence[Input], made: Part) -> None:
        """Each output was made of one item of `source`, or of one item of each of several."""
        if not (count := len(made)):
            return
        if isinstance(source, Input):
            ledger = source.use(count)
        else:
            ledger = functools.reduce(Ledger.joined, [each.use(count) for each in source])
        self._output.add([made], ledger, ledger.origins)

    def exchanged(self, source: Input, made: Block, origins: Origins | None) -> None:
        """Each output takes the place of one item, but may have been made of an earlier item."""
        if made:
            self._output.add([made], source.use(len(made)), origins)

    def selected(self, source: Input | Origins | None, block: Block, mask: np.ndarray) -> Entries:
        """Outputs the elements of `block` for which `mask` is true. A source gives the block's origins."""
        if isinstance(source, Input):
            ledger = source.use(len(block))
        else:
            ledger = Ledger(constant(0.0, len(block)), origins=source)
        (kept,) = mask.nonzero()
        self._line_up(ends := kept + 1, len(block))
        self._output.add([block.select(mask)], ledger, ledger.origins and ledger.origins.take(kept), ends)
        return Entries(ledger, self._state.op)

    def grouped(self, source: Input, size: int, made: Part | Results) -> None:
        """Each output was made of `size` items, the end counting as one."""
        if not (count := len(made)):
            return
        ledger, bounds = source.use(count * size), np.arange(0, count * size + 1, size)
        self._line_up(bounds[1:], count * size)
        origins, member_bounds = ledger.origins, bounds
        if self._overtaken:
            ledger.add(mark_key(self._state.op, OVERTAKEN), Series(constant(0, 1)))
            origins, self._overtaken = concatenated([*self._overtaken, (origins, len(ledger))]), []
            member_bounds = np.append(0, bounds[1:] + (origins.items - len(ledger) if origins else 0))
        origins = origins and origins.regrouped(member_bounds)
        if isinstance(made, Results):
            self._output.add(made.parts, ledger.regrouped(bounds).joined(made.ledger), origins)
        else:
            self._output.add([made], ledger, origins, bounds[1:])

    def overtaking(self, source: Input, held: int, failure: Failure) -> None:
        """Passes on a failure of the input, ahead of `held` items that the next group will be made of."""
        self._overtaken.append((source.origins(source.count, held), held))
        if held:
            self.mark(OVERTAKEN)
        self.replaced(source, held + 1, failure)

    def replaced(self, source: Input, count: int, made: Part = EMPTY) -> Entries:
        """`made`, which may be nothing, takes the place of `count` items, and has the last item's origins."""
        ledger = source.use(count) if count else Ledger.blank(0)
        self._line_up(np.full(len(made), count), count)
        last = ledger.origins.slice(count - 1, count) if len(made) and ledger.origins else None
        self._output.add_together([made], ledger, last and _shared_out(last, len(made)))
        return Entries(ledger, self._state.op)

    def finish(self, source: Input, made: Part | Results = EMPTY) -> None:
        """Uses the end of `source`, and any items before it, of which one last output may have been made."""
        if source.ended:
            return
        count = source.read_count - source.count + 1
        if len(made):
            self.grouped(source, count, made)
        else:
            if self._overtaken:
                self.mark(OVERTAKEN, 0)
            self.replaced(source, count)

    def gathered(self, sources: Sequence[Input], blocks: Sequence[Block], picks: np.ndarray) -> None:
        """Uses the next item of `sources[pick]` for each pick, and outputs the next of `blocks[pick]`.

        Once a block is used up, the picks of its source output nothing.
        """
        counts, lengths = np.bincount(picks, minlength=len(sources)), np.array(list(map(len, blocks)))
        places = np.empty(len(picks), np.int64)  # of each pick, if the sources' items lay end to end
        places[picks.argsort(kind="stable")] = np.arange(len(picks))
        within = places - running_total(counts)[picks]
        (outputs,) = (within < lengths[picks]).nonzero()
        made = concatenate(blocks).take((running_total(lengths)[picks] + within)[outputs])
        ends = None if len(outputs) == len(picks) else outputs + 1
        if ends is not None:
            self._line_up(ends, len(picks))
        whole, firsts = use_each(sources, counts)
        places = firsts[picks] + within
        origins = whole.origins and whole.origins.take(places[outputs])
        self._output.add([made], whole.reordered(places), origins, ends)

    def _line_up(self, ends: np.ndarray, items: int) -> None:
        """Adds to the replay's checksum. Called before outputs that were not made of one item each."""
        if self._state.checksum is not None:
            self._state.checksum.add(self._output.count, ends, items)

    def dropped(self, origins: Origins | None) -> None:
        """For a node that `holds_elements`: the elements of these origins will never go out."""
        if origins is not None and self._state.op.tells_held:
            (ledger := Ledger.blank(origins.items)).add_held(origins, -1)
            self._output.add_together([], ledger)

    def announce(self, fact: str) -> None:
        """`fact` becomes true of this op when its next output, which may be its end, is used."""
        self._note(Key(FACT, self._state.op.id, fact))

    def warn(self, message: str) -> None:
        """Shows a warning in the loop's process when the next output gets there, once for each `Dataset`."""
        self._note(Key(WARNING, self._state.op.id, message))

    def count(self, label: str, amount: int) -> None:
        """Adds to the stage's counter for something that belongs to no item, when the next output is used."""
        Entries(ledger := Ledger.blank(1), self._state.op).count(label, constant(amount, 1))
        self._output.add_together([], ledger)

    def mark(self, kind: str, value: int = 1) -> None:
        """Puts a mark of this op on its next output, for later stages to see."""
        self._note(mark_key(self._state.op, kind), value)

    def mark_items(self, source: Input, kind: str, values: Callable[[int], list[int | None]]) -> None:
        """Marks the items of `source` as they are used. `values(n)` gives a value or None for the next n."""
        key = mark_key(self._state.op, kind)

        def on_use(ledger: Ledger, count: int) -> None:
            if (given := values(count)).count(None) < count:
                counts = np.array([value is not None for value in given] + [False] * (len(ledger) - count))
                ledger.add(key, Series.counted(np.array([v for v in given if v is not None]), counts))

        source.on_use.append(on_use)

    def _note(self, key: Key, value: int = 1) -> None:
        self._output.add_together([], Ledger(constant(0.0, 1), {key: Series(constant(value, 1))}))


def _shared_out(origins: Origins, count: int) -> Origins | None:
    """The origins of `count` outputs made of one item. A batch's rows get one member each, in order."""
    if count == 1:
        return origins
    members = len(origins.codes)
    if members == count:
        return origins.members()
    if members == 1 or members * count <= _MOST_SHARED:
        return origins.repeated(count)
    return origins.regrouped(np.append(np.zeros(count, np.int64), 1))  # the last output gets them all
