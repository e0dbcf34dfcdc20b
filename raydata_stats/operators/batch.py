"""`batch`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY, Array, Block, Columns, Objects, concatenate
from raydata_stats.engine.data.chunk import End, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.emitter import Results
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.operators.stacking import batched_spec, stack, stack_block
from raydata_stats.options import UNKNOWN_CARDINALITY
from raydata_stats.stats.origins import Origins
from raydata_stats.stats.traits import Trait


def batches_in(elements: int, size: int, drop_remainder: bool) -> int:
    if elements < 0:
        return elements
    return elements // size if drop_remainder else -(-elements // size)


def elements_batched(elements: int, size: int, drop_remainder: bool) -> int:
    return elements - elements % size if drop_remainder and elements > 0 else elements


def open_for_batches(context: Context, position: Position | None, size: int) -> Input:
    guess = context.sparing.guess(position, lambda batches, _: batches.in_groups(size), lambda n: n // size)
    return context.open(position, unwanted=guess)


def wanted_runs(context: Context, source: Input, count: int) -> list[tuple[bool, int]]:
    """The next so many batches, in runs: whether they are wanted, and how many they are."""
    unwanted, first = source.epoch_context.unwanted and context.sparing.unwanted, context.sparing.number
    if not unwanted or first >= unwanted.until:
        return [(True, count)]
    return [(key, len(list(run))) for key, run in groupby(unwanted.are_wanted(first, first + count).tolist())]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Batch(Operator):
    traits = frozenset({Trait.BATCHES})

    checks_replay = passes_unwanted = True

    batch_size: int
    drop_remainder: bool
    collate_fn: Callable[[list[Any]], Any] | None = None
    error_costs_batch: bool = False
    """Whether an error takes the elements of its batch with it."""

    @property
    def detail(self) -> str:
        return str(self.batch_size)

    @property
    def identity(self) -> str:
        return f"Batch({self.batch_size}, drop_remainder={self.drop_remainder})"

    @property
    def items_per_output(self) -> int:
        return self.batch_size

    @property
    def runs_users_code(self) -> bool:
        return self.collate_fn is not None

    def cardinality(self) -> int:
        return batches_in(self.inputs[0].cardinality(), self.batch_size, self.drop_remainder)

    def unbatched_cardinality(self) -> int:
        if self.collate_fn is not None:
            return UNKNOWN_CARDINALITY
        return elements_batched(self.inputs[0].cardinality(), self.batch_size, self.drop_remainder)

    def spec(self) -> Any:
        if self.collate_fn is not None:
            return None
        return batched_spec(self.inputs[0].spec(), self.batch_size if self.drop_remainder else None)

    def collate(self, elements: list[Any]) -> Any:
        return (self.collate_fn or stack)(elements)

    @property
    def stacks(self) -> bool:
        """Whether `collate` is plain stacking, which whole columns can do at once."""
        return self.collate_fn is None

    def run(self, context: Context, saved: Any) -> StageLoop:
        """Elements are used when their batch is made, so only the input's position needs saving.

        An error goes out ahead of the batch begun, whose elements are then used early. No savepoint is taken
        until that batch is made.
        """
        source, size = open_for_batches(context, saved, self.batch_size), self.batch_size
        held, count, used = list[Block](), 0, 0  # the batch begun, its elements, and how many are used
        context.saves(source.position, when=lambda: not used)

        def origins_at(first: int, batches: int) -> Origins | None:
            start = max(source.count + first * size - used, source.count)
            return source.origins(start, min(batches * size, source.read_count - start))

        collate = context.caller(self.collate, origins_at)

        def batches(block: Block, size: int) -> Iterator[Block | Results]:
            start = 0
            for is_wanted, number in wanted_runs(context, source, len(block) // size):
                if is_wanted:
                    yield from wanted_batches(block.slice(start, start + number * size), size)
                else:
                    yield Objects([None] * number)
                start += number * size

        def wanted_batches(block: Block, size: int) -> Iterator[Block | Results]:
            if self.stacks and (stacked := stack_block(block, size)) is not None:
                yield stacked
                return
            rows = block.rows()
            groups = [rows[start : start + size] for start in range(0, len(rows), size)]
            while groups:
                results = collate(Objects(groups))
                if any([isinstance(part, Failure) for part in results.parts]):
                    context.sparing.failing(source.read_count - 1)
                yield results
                groups = groups[len(results) :]

        # Joining arrays copies them, so of those only enough is read to complete a batch that is begun.
        joins = False
        while not source.ended:
            got = source.read(size - count if used or (count and not joins) else size * context.room - count)
            if isinstance(got, Failure):
                context.overtaking(source, count - used, got)
                if self.error_costs_batch:
                    held, count = [], 0
                used = count
            elif isinstance(got, End):
                wanted = count and not self.drop_remainder
                context.finish(source, next(batches(concatenate(held), count)) if wanted else EMPTY)
            elif got:
                held.append(got)
                joins = not isinstance(got, Array | Columns)
                if (count := count + len(got)) >= size:
                    block, whole = concatenate(held), count - count % size
                    held, count = [block.slice(whole, count)], count - whole
                    for made in batches(block.slice(0, whole), size):
                        context.grouped(source, size - used, made)
                        used = 0
                        yield
                    continue
            yield
