"""What a checkpoint holds, once it has been read."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, cast

from raydata_stats.driver.begun_records import rests_of
from raydata_stats.driver.undelivered import Undelivered
from raydata_stats.engine.begun import Rest
from raydata_stats.engine.checksums.pipelines import Checksums
from raydata_stats.engine.data.chunk import Position
from raydata_stats.engine.epoch import CARRIED, EpochContext
from raydata_stats.engine.node import PlannedOp, Shard
from raydata_stats.formats.paths import checksum_of_names
from raydata_stats.operators.shuffle import Shuffle
from raydata_stats.operators.take import Take
from raydata_stats.plan.sources import CannotCarryError, Source, sources_of
from raydata_stats.sources.indexed import Indices
from raydata_stats.stats.undelivered import Record

TAKEN_BEFORE = "taken before"
"""The fact that an epoch of `from_source` began on another number of ranks."""


class Checkpoint(NamedTuple):
    epoch_context: EpochContext
    position: Position
    errors: int = 0
    """How many errors the loop has got in this epoch."""
    undelivered: Undelivered | None = Undelivered()
    """None for the rest of an epoch that went on from a state which did not say."""

    @property
    def epoch(self) -> int:
        return self.epoch_context.path[0]

    @property
    def is_beginning(self) -> bool:
        """Whether no rank had taken anything of the epoch, as far as this rank knows."""
        facts = self.epoch_context.facts
        return not (self.position.used or self.position.ended or CARRIED in facts or TAKEN_BEFORE in facts)


class SavedSource(NamedTuple):
    """Enough to tell which records a rank was to read, when its pipeline is gone. Ops are given by id."""

    op: int
    label: str
    kind: str
    contents: str
    """A checksum of the source's file names, or else the source's length or identity."""
    shard: Shard
    sharder: bool
    shuffle: bool
    seed: int | None
    even: str | None
    repeat: int | None
    reader: int | None
    splitters: list[int]
    scatters: str
    opening: str
    shuffler: tuple[int, int, int | None, bool] | None
    """The id, size, seed and `reshuffle` of a shuffle before the source's `shard`."""

    @property
    def owner(self) -> int:
        """The op that the source's records are known by."""
        return self.op if self.reader is None else self.reader

    @classmethod
    def of(cls, source: Source) -> "SavedSource":
        node, files = source.op.node, source.files
        shuffling = node if isinstance(node, Indices) and node.shuffle else files and files.dealing
        return cls(
            int(source.op.id),
            source.label,
            (files or node).kind,
            checksum_of_names(files.paths)
            if files
            else str(node.length)
            if isinstance(node, Indices)
            else node.identity,
            source.shard,
            source.sharder is not None and source.shard[0] > 1,
            bool(shuffling),
            shuffling.seed if shuffling else None,
            node.even if isinstance(node, Indices) else None,
            int(source.repeat.id) if source.repeat else None,
            int(source.reader.id) if source.reader else None,
            [int(each.id) for each in source.splitters],
            source.scatters,
            source.opening,
            _described(source.shuffler) if source.shuffler else None,
        )


def _described(shuffler: PlannedOp) -> tuple[int, int, int | None, bool]:
    node = cast(Shuffle, shuffler.node)
    return int(shuffler.id), node.buffer_size, node.seed, node.reshuffle


class SavedTake(NamedTuple):
    """The `take` that ends an endless pipeline."""

    op: int
    length: int
    per_output: int
    """How many of the `take`'s elements go into each element that the loop gets."""

    @classmethod
    def of(cls, source: Source) -> "SavedTake | None":
        for place, each in enumerate(source.later):
            if isinstance(each.node, Take) and not each.node.does_nothing:
                later = source.later[place + 1 :]
                return cls(int(each.id), each.node.count, prod(op.node.items_per_output for op in later))
        return None


class Layout(NamedTuple):
    sources: list[SavedSource]
    take: SavedTake | None
    refusal: str = ""
    """Why the state only fits the very same pipeline and ranks."""

    @classmethod
    def of(cls, op: PlannedOp) -> "Layout":
        try:
            sources = sources_of(op)
        except CannotCarryError as error:
            return cls([], None, str(error))
        return cls(list(map(SavedSource.of, sources)), SavedTake.of(sources[0]))

    @classmethod
    def from_plain(cls, plain: Any) -> "Layout":
        if plain is None:
            return cls([], None, "it is from an earlier release, which did not save what the buffers hold")
        sources, take, refusal = plain
        sources = [
            source._replace(shard=(source.shard[0], source.shard[1]))
            for source in map(SavedSource._make, sources)
        ]
        return cls(sources, take and SavedTake(*take), str(refusal))


@dataclass
class SavedState:
    pipeline: list[str]
    data: list[Checksums]
    shards: list[Shard]
    rank: Shard
    layout: Layout
    checkpoint: Checkpoint

    @property
    def moment(self) -> tuple[int, int, str | None]:
        """A value that is equal for ranks that saved at the same training step."""
        checkpoint = self.checkpoint
        return checkpoint.epoch, checkpoint.position.used, checkpoint.epoch_context.facts.get(CARRIED)

    @property
    def undelivered(self) -> Undelivered:
        if self.checkpoint.undelivered is None:
            raise CannotCarryError(
                "this epoch has gone on from an earlier release's state, or from one rank's state alone, so "
                "which records the buffers hold is not known until the next epoch"
            )
        return self.checkpoint.undelivered

    @cached_property
    def rests(self) -> dict[Record, Rest]:
        """What is left of each record that had been read and not delivered."""
        readers = {source.reader for source in self.layout.sources if source.reader is not None}
        return rests_of(self.undelivered, readers)
