"""What all ranks together have left of one source, from their states."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from raydata_stats.driver.saved_state import SavedSource, SavedState
from raydata_stats.engine.history import DAMAGED, DRAWS, NEXT, PASS, POSITION, SPLIT
from raydata_stats.plan.sources import CannotCarryError, Source
from raydata_stats.sources.backlog import Backlog
from raydata_stats.sources.dealing import Dealing, row_groups_of
from raydata_stats.sources.indexed import Indices
from raydata_stats.sources.parts import OPEN, Part, merged
from raydata_stats.stats.origins import RECORD_BITS
from raydata_stats.stats.undelivered import Record, repeat_in

_Layered = list[tuple[int, Part]]
"""The parts of one pass, each with its layer."""


class Begun(NamedTuple):
    """A record that has been delivered in part."""

    part: Part
    splitter: int
    done: int
    """How many of the record's tokens or elements have been delivered."""


@dataclass
class Left:
    last_pass: int
    """The latest pass that any rank had begun. The other ranks' shares of that pass are left too."""
    begun: list[Begun] = field(default_factory=list)
    layers: list[list[Part]] = field(default_factory=list)
    """First the records that stages held, then the unread records of each pass."""


class _Rank:
    """One rank's place in the source."""

    def __init__(self, state: SavedState, saved: SavedSource) -> None:
        self.state, self.saved = state, saved
        self.marks = marks = state.checkpoint.position.marks
        self.first_pass = self.carried(saved.repeat, (state.checkpoint.epoch,)) or 0
        has_read = f"{saved.op} {NEXT}" in marks
        self.repeat = repeat_in(marks[f"{saved.op} {PASS}"]) if has_read else self.first_pass
        self.part, self.record = divmod(int(marks.get(f"{saved.op} {NEXT}", 0)), 1 << RECORD_BITS)
        plain = self.carried(saved.op, self.path(self.first_pass))
        self.backlog = None if plain is None else Backlog.from_plain(plain)

    def carried(self, op: int | None, path: tuple[int, ...]) -> Any:
        return self.state.checkpoint.epoch_context._replace(path=path).carried(str(op))

    def path(self, repeat: int) -> tuple[int, ...]:
        epoch = self.state.checkpoint.epoch
        return (epoch,) if self.saved.repeat is None else (epoch, repeat)

    def reads_backlog(self, repeat: int) -> bool:
        return self.backlog is not None and repeat == self.first_pass

    def owns(self, record: Record) -> bool:
        return record.op == (self.saved.op if self.saved.reader is None else self.saved.reader)

    def splits(self) -> dict[Record, tuple[int, int]]:
        """The records that this rank has delivered in part, each with the splitting op and how much."""
        found = dict[Record, tuple[int, int]]()
        for (op, _, _), (reading, code, count) in self.state.undelivered.inner.items():
            if op in self.saved.splitters:
                found[Record.decoded(reading, code)] = op, count
        for op in self.saved.splitters:
            if mark := self.marks.get(f"{op} {SPLIT}"):
                *record, done = map(int, mark.split())
                found[Record(*record)] = op, done
        return {record: split for record, split in found.items() if self.owns(record)}

    def inherited_splits(self) -> Iterator[tuple[Record, tuple[int, int]]]:
        """The split records that this rank got from other ranks, and may have finished since."""
        for op in self.saved.splitters:
            for path in {self.path(self.first_pass), self.path(0)[:1]}:
                for *numbers, done in self.carried(op, path) or ():
                    if self.owns(record := Record(*numbers)):
                        yield record, (op, done)


class Leftovers:
    def __init__(self, source: Source, ranks: Sequence[tuple[SavedState, SavedSource]]) -> None:
        """`source` is of the plan that will go on, and reads the same data as the ranks did."""
        self._source, self._files = source, source.files
        self._ranks = [_Rank(*each) for each in ranks]
        self._saved = self._ranks[0].saved
        self._passes: dict[tuple[int, int], _Layered] = {}

    @property
    def last_pass(self) -> int:
        return max(rank.repeat for rank in self._ranks)

    def left(self, last_pass: int) -> Left:
        """`last_pass` may be later than this source's own, where other sources share its `repeat`."""
        left, held, unread = Left(last_pass), list[Part](), defaultdict[tuple[int, int], list[Part]](list)
        for rank in self._ranks:
            self._check(rank)
            records, splits = {each for each in rank.state.held if rank.owns(each)}, rank.splits()
            rest = dict(self._unread(rank, last_pass))
            for record, split in rank.inherited_splits():
                if rest.pop((record.repeat, record.part), (0, None))[1] or record in records:
                    splits[record] = max(splits.get(record, split), split)
            for record, (op, done) in splits.items():
                records.add(record)
                if done:
                    records.remove(record)
                    left.begun.append(Begun(self._listed(rank, *record[1:3], [record.number]), op, done))
            by_part = defaultdict[tuple[int, int], list[int]](list)
            for record in sorted(records):
                by_part[record.repeat, record.part].append(record.number)
            held += [self._listed(rank, *place, numbers) for place, numbers in by_part.items()]
            for (repeat, _), (layer, part) in rest.items():
                unread[repeat, layer].append(part)
        left.layers = [held, *filter(None, (self._bounded(merged(unread[key])) for key in sorted(unread)))]
        return left

    def _check(self, rank: _Rank) -> None:
        saved = rank.saved
        reader = saved.op if saved.reader is None else f"{saved.reader}/0"
        counts_items = self._is_strided or (saved.reader is not None and saved.kind == "Parquet")
        if (counts_items or saved.sharder) and f"{reader} {DAMAGED}" in rank.marks:
            raise CannotCarryError(
                f"{saved.label} has met damaged records, so which of the others each rank has read is not "
                "known. A reader with shuffle=True and no parallel reads does not have this limit"
            )

    def draws_inside(self) -> bool:
        """Whether the records are split into inner datasets that draw random numbers."""
        return any(f"{op} {DRAWS}" in rank.marks for rank in self._ranks for op in rank.saved.splitters)

    def _listed(self, rank: _Rank, repeat: int, part: int, numbers: list[int]) -> Part:
        return Part(self._parts(rank, repeat)[part][1].unit if self._files else (), (), tuple(numbers))

    def _unread(self, rank: _Rank, last_pass: int) -> Iterator[tuple[tuple[int, int], tuple[int, Part]]]:
        """Each unread part: its pass and its place in the pass, then its layer and the part."""
        reader, inner = rank.saved.reader, rank.state.undelivered.inner
        for repeat in range(rank.repeat, last_pass + 1):
            for index, (layer, part) in enumerate(self._parts(rank, repeat)):
                if repeat > rank.repeat:
                    pass
                elif reader is None:
                    part = part.starting_at(OPEN if index < rank.part else rank.record * (index == rank.part))
                elif index < rank.record:  # the file has been opened
                    is_open = (reader, repeat, index) in inner
                    part = part.after(inner[reader, repeat, index][2]) if is_open else part.starting_at(OPEN)
                if part:
                    yield (repeat, index), (layer, part)

    def _parts(self, rank: _Rank, repeat: int) -> _Layered:
        """All that a rank was to read in a pass."""
        if (key := (id(rank), repeat)) not in self._passes:
            layers = rank.backlog.layers if rank.backlog and rank.reads_backlog(repeat) else None
            layers = [self._share(rank, repeat)] if layers is None else layers
            self._passes[key] = [(number, part) for number, layer in enumerate(layers) for part in layer]
        return self._passes[key]

    def _share(self, rank: _Rank, repeat: int) -> list[Part]:
        saved, node = rank.saved, self._source.op.node
        epoch_context = rank.state.checkpoint.epoch_context._replace(path=rank.path(repeat))
        entropy = epoch_context.entropy(str(saved.op), saved.seed) if saved.shuffle else ()
        count, index = saved.shard
        if isinstance(node, Indices):
            first = int(epoch_context.facts.get(str(saved.op), 0))
            return [Part(entropy, (replace(node, shard=saved.shard, even=saved.even).places(first),))]
        if self._files is None:
            return [Part((), (range(index, self._source.op.cardinality, count),))]
        if saved.shuffle:
            return Dealing(saved.seed, self._row_groups).share(len(self._paths), saved.shard, entropy)
        if not self._is_strided:
            return list(map(Part, range(index, len(self._paths), count)))
        # Every count-th record of the files together, or with parallel reads, of each file.
        reached = max(
            (len(self._paths) if each.repeat > repeat else each.part if each.repeat == repeat else 0)
            for each in self._ranks
        )
        needs_start = range(rank.part * (repeat == rank.repeat), (reached + 1) * (saved.reader is None))
        starts = (self._start(file) if file in needs_start else 0 for file in range(len(self._paths)))
        return [Part(at, (range((index - start) % count, OPEN, count),)) for at, start in enumerate(starts)]

    @cached_property
    def _paths(self) -> tuple[str, ...]:
        return self._files.all_paths if self._files else ()

    @cached_property
    def _is_strided(self) -> bool:
        saved = self._saved
        is_whole = saved.shard[0] == 1 or (len(self._paths) >= saved.shard[0] and not saved.sharder)
        return self._files is not None and not saved.shuffle and not is_whole

    @cached_property
    def _row_groups(self) -> tuple[Part, ...] | None:
        if (files := self._files) is None:
            return None
        if files.dealing:
            return files.dealing.row_groups
        return row_groups_of(files.format, self._paths, files.storage_options)

    @cached_property
    def _starts(self) -> dict[int, int]:
        """For some files, the number of records before them."""
        op = self._saved.op
        return {0: 0} | {
            rank.part: int(rank.marks[f"{op} {POSITION}"]) - rank.part - rank.record
            for rank in self._ranks
            if rank.record and not rank.reads_backlog(rank.repeat)
        }

    def _start(self, file: int) -> int:
        """The number of records before a file. Only files between two ranks' places have to be read."""
        starts = self._starts
        for each in range(max(known for known in starts if known <= file), file):
            starts[each + 1] = starts[each] + cast(Any, self._files).count_records(self._paths[each])
        return starts[file]

    def _bounded(self, parts: list[Part]) -> list[Part]:
        """The parts, with their files' lengths filled in, where the footers tell."""
        if not any(part.is_open for part in parts) or self._row_groups is None:
            return parts
        lengths = {group.unit: group.ranges[0].stop for group in self._row_groups}
        return list(filter(None, (part.within(lengths.get(part.unit, 0)) for part in parts)))
