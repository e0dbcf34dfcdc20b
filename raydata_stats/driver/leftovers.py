"""What all ranks together have left of one source, from their states."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from raydata_stats.driver.saved_state import SavedSource, SavedState
from raydata_stats.engine.begun import WHOLE, Rest, begun_in
from raydata_stats.engine.history import DAMAGED, DRAWS, NEXT, PASS, POSITION
from raydata_stats.operators.shuffle import shuffled_numbers
from raydata_stats.plan.sources import CannotCarryError, Source
from raydata_stats.sources.backlog import Backlog
from raydata_stats.sources.dealing import Dealing, row_groups_of
from raydata_stats.sources.indexed import Indices
from raydata_stats.sources.parts import OPEN, Part, merged
from raydata_stats.stats.origins import RECORD_BITS
from raydata_stats.stats.undelivered import ENDED, Record, repeat_in

_Layered = list[tuple[int, Part]]
"""The parts of one pass, each with its layer."""


class Held(NamedTuple):
    """A record that has been read, and of which some or all is undelivered."""

    unit: Any
    """As in `Part`."""
    number: int
    rest: Rest


@dataclass
class Left:
    last_pass: int
    """The latest pass that any rank had begun. The other ranks' shares of that pass are left too."""
    held: list[Held] = field(default_factory=list)
    layers: list[list[Part]] = field(default_factory=list)
    """The unread records of each pass."""


class _Rank:
    """One rank's place in the source."""

    def __init__(self, state: SavedState, saved: SavedSource) -> None:
        self.state, self.saved = state, saved
        self.owner = saved.owner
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

    def used(self, repeat: int) -> dict[int, int]:
        """For a reader of several files at once: how many records it has given of each open part."""
        rows = self.state.undelivered.inner.get((self.owner, repeat))
        return {} if rows is None else {number: used for number, used, *_ in rows.tolist() if used != ENDED}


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
        left, unread = Left(last_pass), defaultdict[tuple[int, int], list[Part]](list)
        for rank in self._ranks:
            self._check(rank)
            rests = {each: rest for each, rest in rank.state.rests.items() if self._is_its_own(rank, each)}
            for (repeat, index), (layer, part) in self._unread(rank, last_pass):
                if rank.reads_backlog(repeat) and not layer:  # the records that earlier ranks had held
                    rests |= {Record(rank.owner, repeat, index, number): WHOLE for number in part.listed}
                else:
                    unread[repeat, layer].append(part)
            inherited = begun_in(rank.state.checkpoint.epoch_context)
            for record, rest in rests.items():
                rest = rest.within(inherited[record]) if record in inherited else rest
                unit = self._parts(rank, record.repeat)[record.part][1].unit if self._files else ()
                left.held += [Held(unit, record.number, rest)] * bool(rest.pieces)
        left.layers = list(filter(None, (self._bounded(merged(unread[key])) for key in sorted(unread))))
        return left

    def _is_its_own(self, rank: _Rank, record: Record) -> bool:
        """A shuffle before the `shard` holds the records of all ranks."""
        if record.op != rank.owner:
            return False
        if rank.saved.shuffler is None or rank.reads_backlog(record.repeat):
            return True
        return self._parts(rank, record.repeat)[0][1].first_from(record.number) == record.number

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

    def _unread(self, rank: _Rank, last_pass: int) -> Iterator[tuple[tuple[int, int], tuple[int, Part]]]:
        """Each unread part: its pass and its place in the pass, then its layer and the part."""
        reader, used = rank.saved.reader, rank.used(rank.repeat)
        for repeat in range(rank.repeat, last_pass + 1):
            for index, (layer, part) in enumerate(self._parts(rank, repeat)):
                if repeat > rank.repeat:
                    pass
                elif reader is None:
                    part = part.starting_at(OPEN if index < rank.part else rank.record * (index == rank.part))
                elif index < rank.record:  # the file has been opened
                    part = part.after(used[index]) if index in used else part.starting_at(OPEN)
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
        if saved.shuffler is not None:
            op, size, seed, reshuffles = saved.shuffler
            entropy = epoch_context.entropy(str(op), seed, reshuffles, has_inputs=True)
            order = shuffled_numbers(self._source.op.cardinality, size, entropy)
            return [Part((), (), tuple(sorted(order[index::count].tolist())))]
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
