"""What lies between each source of a plan and the loop, which decides if its place can be carried over."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.node import Shard as Share
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.bucket import BucketBySequenceLength
from raydata_stats.operators.concatenate import Concatenate
from raydata_stats.operators.filter import Filter
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.map import Map, RandomMap
from raydata_stats.operators.map_and_batch import MapAndBatch
from raydata_stats.operators.pack import Pack
from raydata_stats.operators.prefetch import Prefetch
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.sample import SampleFromDatasets
from raydata_stats.operators.shard import Shard
from raydata_stats.operators.shuffle import Shuffle
from raydata_stats.operators.take import Take
from raydata_stats.options import INFINITE_CARDINALITY
from raydata_stats.sources.files import Files
from raydata_stats.sources.indexed import Indices
from raydata_stats.sources.memory import Range, TensorSlice
from raydata_stats.sources.parallel_reads import FilesToRead
from raydata_stats.sources.parts import OPEN
from raydata_stats.stats.traits import Trait

_FORGETFUL = (
    *(Map, Filter, IgnoreErrors, Prefetch, Batch, MapAndBatch, Shuffle, BucketBySequenceLength, Pack),
    *(Interleave, Repeat, Concatenate, SampleFromDatasets),
)
"""Operators that lose nothing by starting anew, once they get the records that they held again."""


class CannotCarryError(Exception):
    """Its text is the reason."""


class Source(NamedTuple):
    op: PlannedOp
    later: tuple[PlannedOp, ...]
    """The ops after the source's own op, in order."""

    @property
    def files(self) -> Files | None:
        node = self.op.node
        return node.files if isinstance(node, FilesToRead) else node if isinstance(node, Files) else None

    @property
    def reader(self) -> PlannedOp | None:
        """The op that reads several of the source's files at once."""
        return self.later[0] if isinstance(self.op.node, FilesToRead) else None

    @property
    def sharder(self) -> PlannedOp | None:
        """The `shard` that comes right after the source, or after a shuffle of all of a source in memory."""
        later, node = self.later, self.op.node
        if later and isinstance(shuffle := later[0].node, Shuffle) and isinstance(node, Range | TensorSlice):
            later = later[shuffle.buffer_size >= self.op.cardinality :]
        return later[0] if later and isinstance(later[0].node, Shard) and node.shard[0] == 1 else None

    @property
    def shuffler(self) -> PlannedOp | None:
        """The shuffle between the source and its `shard`, as `list_files` makes."""
        return (
            self.later[0]
            if self.shard[0] > 1 and self.sharder and self.sharder is not self.later[0]
            else None
        )

    @property
    def shard(self) -> Share:
        return (self.sharder or self.op).node.shard

    @property
    def repeat(self) -> PlannedOp | None:
        return next((each for each in self.later if isinstance(each.node, Repeat)), None)

    @property
    def named(self) -> PlannedOp:
        """The op that stands for the source in statistics."""
        return self.later[0] if self.op.node.internal or self.reader else self.op

    @property
    def label(self) -> str:
        if files := self.files:
            return f"{files.kind}({files.detail})"
        return self.named.label

    @property
    def splitters(self) -> list[PlannedOp]:
        """The ops that may deliver a record in several elements."""
        return [
            each
            for each in self.later[bool(self.reader) :]
            if isinstance(each.node, Interleave) or (isinstance(each.node, Pack) and each.node.split)
        ]

    @property
    def scatters(self) -> str:
        """Why what is left of a record that was delivered in part cannot be made again, or ""."""
        if not (splitters := self.splitters):
            return ""
        last = splitters[-1]
        for each in self.later[: [each.id for each in self.later].index(last.id)]:
            if isinstance(each.node, RandomMap):
                return f"{each.label} would draw other numbers for a record that {last.label} has split"
            if isinstance(each.node, Batch | MapAndBatch | BucketBySequenceLength | Pack):
                return f"{last.label} splits what {each.label} has joined"
        return ""

    @property
    def opening(self) -> str:
        """If the source's records are names of files: the functions that make a dataset of each. Else ""."""
        node, first = self.op.node, next(iter(self.splitters), None)
        if self.reader or not isinstance(node, TensorSlice) or not node.has_names or not first:
            return ""
        ops = self.later[: [each.id for each in self.later].index(first.id) + 1]
        if not isinstance(first.node, Interleave) or any(
            isinstance(op.node, RandomMap) or Trait.BATCHES in op.node.traits for op in ops
        ):
            return ""
        return " ".join(op.node.detail for op in ops if isinstance(op.node, Map | Interleave))


def sources_of(op: PlannedOp) -> list[Source]:
    """Raises `CannotCarryError` unless the plan's whole state follows from what is left of each."""
    sources = all_sources(op)
    for source in sources:
        _check(source)
    return sources


def all_sources(op: PlannedOp) -> list[Source]:
    return list(_sources(op, ()))


def _sources(op: PlannedOp, later: tuple[PlannedOp, ...]) -> Iterator[Source]:
    if not op.inputs:
        yield Source(op, later)
    for each in op.inputs:
        yield from _sources(cast(PlannedOp, each), (op, *later))


def _check(source: Source) -> None:
    op, node = source.op, source.op.node
    if not isinstance(node, Files | Indices | Range | TensorSlice) or op.cardinality >= OPEN:
        raise CannotCarryError(f"{_named(op)} cannot go to a record by its number")
    repeat = source.repeat
    for place, each in enumerate(source.later):
        node, rest = each.node, source.later[place + 1 :]
        is_repeated = any(isinstance(other.node, Repeat) for other in rest)
        if isinstance(node, Shard) and not node.does_nothing:
            if each is not source.sharder or op.node.reshuffles:
                raise CannotCarryError(
                    f"{_named(each)} does not come right after its source; give that shard="
                )
        elif isinstance(node, Take) and not node.does_nothing:
            if not ends_epoch(each, rest):
                raise CannotCarryError(
                    f"{_named(each)} chooses elements by their place. It may only end an endless pipeline, "
                    "before maps, batches and prefetches"
                )
        elif isinstance(node, Repeat) and each is not repeat:
            raise CannotCarryError(f"{_named(each)} repeats what is repeated already")
        elif isinstance(node, SampleFromDatasets) and node.stop_on_empty_dataset and is_repeated:
            raise CannotCarryError(f"{_named(each)} ends each pass early, by stop_on_empty_dataset")
        elif not isinstance(node, _FORGETFUL) and not node.does_nothing:
            raise CannotCarryError(f"{_named(each)} depends on the elements that came before")


def ends_epoch(take: PlannedOp, later: tuple[PlannedOp, ...]) -> bool:
    """Whether a `take` only says how long an epoch is, so that its count follows from the loop's."""
    is_endless = cast(PlannedOp, take.inputs[0]).cardinality == INFINITE_CARDINALITY or any(
        isinstance(each.node, Repeat) and each.node.count < 0 for each in take.walk()
    )
    return is_endless and all(each.node.items_per_output for each in later)


def _named(op: PlannedOp) -> str:
    return f"{op.label} at {op.node.location}"
