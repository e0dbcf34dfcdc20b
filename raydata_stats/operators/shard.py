"""`shard`."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.chunk import Chunk
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.history import PASSING, passing_errors
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.errors import InvalidArgumentError

UNSEEDED_SHARD = (
    "has no seed, so each rank would shard a different order and elements would be repeated and lost. Give "
    "it a seed, the same on every rank"
)
EMPTY_SHARD_REMEDY = (
    "Give every shard a file, or pass the paths to a reader with shard=, which deals out the records of too "
    "few files"
)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shard(Operator):
    passes_unwanted = True

    refused_marks: tuple[str, ...] = ()
    """The marks by which an earlier stage says that its inner datasets differ from rank to rank."""
    in_step: int = 0
    """How many of the ops just before this one have an item for each of its input's elements."""

    @property
    def num_shards(self) -> int:
        return self.shard[0]

    @property
    def index(self) -> int:
        return self.shard[1]

    @property
    def detail(self) -> str:
        return f"{self.num_shards}, {self.index}"

    @property
    def identity(self) -> str:
        return f"Shard({self.num_shards}, {self.index})"

    @property
    def does_nothing(self) -> bool:
        return self.num_shards == 1

    def cardinality(self) -> int:
        elements = self.inputs[0].cardinality()
        return elements if elements < 0 else len(range(self.index, elements, self.num_shards))

    def run(self, context: Context, saved: Any) -> StageLoop:
        """An error takes no turn if all ranks meet it. One that may pass takes that of its element."""
        count, index = (1, 0) if context.carried() else self.shard  # a backlog is this rank's already
        position, ahead = saved or (None, index)  # elements before the next that is ours
        first = ahead

        def needed(outputs: Unwanted, _: int | None) -> Unwanted | None:
            if any(PASSING in each.values() for each in context.epoch_context.history.failures.values()):
                return None
            until = outputs.until and (outputs.until - 1) * count + first + 1
            return outputs._replace(until=until, wanted=outputs.wanted * count + first)

        guess = context.sparing.guess(position, needed, lambda elements: -((first - elements) // count))
        source = context.open(position, unwanted=guess)
        source.watch_marks(self.refused_marks, self._refuse)
        context.saves(lambda: (source.position(), ahead))
        missed = Counter[int]()  # by an item's number, the turns that errors take before it
        if count > 1:
            source.on_arrival.append(functools.partial(self._note_errors, context.op.id, missed))
        for block in context.blocks(source):
            mask = every_nth(len(block), count, ahead)
            for item in sorted(item for item in missed if item < source.count + len(block)):
                ahead, start = (ahead - missed.pop(item)) % count, max(item - source.count, 0)
                mask[start:] = every_nth(len(block), count, ahead)[start:]
            context.selected(source, block, mask)
            ahead = (ahead - len(block)) % count
            yield

    def _note_errors(self, op_id: str, missed: Counter[int], chunk: Chunk, first: int) -> None:
        """Raises if the turn of an error that may pass cannot be told, as behind a filter or a shuffle."""
        found = Counter[int]()
        for failed_op, label, turns in passing_errors(chunk.ledger):
            parent, slash, number = op_id.rpartition("/")
            in_step = [f"{parent}{slash}{int(number) - 1 - back}" for back in range(self.in_step)]
            if failed_op not in in_step:
                raise self._out_of_step(label, chunk)
            found.update({first + item: int(turns[item]) for item in turns.nonzero()[0].tolist()})
        missed |= found

    def _out_of_step(self, label: str, chunk: Chunk) -> Exception:
        errors = (part.error for part in chunk.parts if isinstance(part, Failure) and part.may_pass)
        error = next(errors, None) or ConnectionError(f"{label} failed, as by a timeout or a lost connection")
        error.add_note(
            "This ends the run: other ranks may not have met this error, and after it the shard at "
            f"{self.location} would repeat and lose elements. Resume from a checkpoint, or shard before "
            f"{label}."
        )
        return error

    def _refuse(self, *_: Any) -> None:
        raise InvalidArgumentError(
            f"a shuffle or random_map inside an interleave or flat_map before the shard at {self.location} "
            + UNSEEDED_SHARD
        )


def every_nth(length: int, n: int, first: int) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    mask[first::n] = True
    return mask
