"""`cache`, in memory or in a file."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from raydata_stats.engine.blocks import EMPTY, Block
from raydata_stats.engine.chunk import CHUNK_ELEMENTS, End, Part, Position
from raydata_stats.engine.context import Context
from raydata_stats.engine.dataset_storage import DatasetStorage
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.history import History, PastFailure
from raydata_stats.engine.node import Node
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.serialization import sendable
from raydata_stats.locations import appended, shown
from raydata_stats.operators.cache_store import CacheStore, FileStore, MemoryStore, Writer
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Cache(Operator):
    """A cache is complete once the loop has used the end of the pass that filled it, which announces a fact.

    After a recovery or a resume, that fact may hold while the elements are gone. The filling pass is then
    replayed, and gives the same elements without recording anything.
    """

    traits = frozenset({Trait.CACHES})

    storage: DatasetStorage
    filename: str
    suffix: str = ""
    """Of the file's name, for one rank's part of the data."""

    @property
    def detail(self) -> str:
        return shown(self.filename).rpartition("/")[2]

    @property
    def identity(self) -> str:
        return f"Cache({self.detail})"

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def unbatched_cardinality(self) -> int:
        return self.inputs[0].unbatched_cardinality()

    def resharded(self, inputs: tuple[Node, ...]) -> Self:
        """With `shard="auto"` all ranks name the same cache, and each needs its own."""
        shards = [each.sharding.shard for each in inputs[0].walk() if each.sharding and each.sharding.auto]
        suffix = "".join(f".{index}-of-{count}" for count, index in shards)
        return replace(self, inputs=inputs, suffix=suffix, storage=self.storage.part(suffix))

    def _store(self) -> CacheStore:
        return FileStore(appended(self.filename, self.suffix)) if self.filename else MemoryStore(self.storage)

    def initial_fact(self) -> str | None:
        return self._store().completed()

    def record_fact(self, fact: str) -> None:
        self._store().complete(_pass_in(fact) if self.filename else fact)

    def run(self, context: Context, saved: Any) -> StageLoop:
        fact, position, *errors = saved or (context.epoch_context.facts.get(context.step.id), None)
        if fact is None:
            yield from self._fill(context, position, *errors)
            return
        served = position or 0
        context.saves(lambda: (fact, served))
        store, skip = self._store(), served
        blocks = store.read(skip) if store.has(_pass_in(fact)) else self._refilled(context, fact, skip)
        for block in blocks:
            context.emit(block)
            served += len(block)
            yield

    def _fill(
        self, context: Context, position: Any, passed_on: int = 0, ignored: int = 0, failures: Any = ()
    ) -> StageLoop:
        """`passed_on` and `ignored` count the errors of this pass, and `failures` says where they were."""
        this_pass = json.dumps([context.epoch_context.seed, context.epoch_context.path])
        path, history = context.epoch_context.path, context.epoch_context.history
        # A replay does not record again the failures that it repeats.
        repeated = {each for each in history.listed() if each.path[: len(path)] == path}
        failures = sorted(repeated.union(PastFailure(s, tuple(p), *rest) for s, p, *rest in failures))
        source = context.open(position)
        context.saves(lambda: (None, source.position(), passed_on, ignored, failures))

        def note(new: list[PastFailure], dropped: int) -> None:
            nonlocal ignored, failures
            ignored, failures = ignored + dropped, (*failures, *new)

        context.watch_errors(source, note)
        with closing(self._store().writer(this_pass, wanted=not source.count)) as writer:
            while not isinstance(got := source.read(CHUNK_ELEMENTS), End):
                parts = [got] if passed_on or isinstance(got, Failure) else _written(context, writer, got)
                for part in parts:
                    passed_on += isinstance(part, Failure)
                    context.one_each(source, part)
                yield
            is_empty = not source.count
            context.finish(source)
            if ignored and is_empty:  # every element failed, which the next pass should find out again
                return
            if passed_on:
                context.warn(
                    f"{context.step.label} did not keep this pass, since {_errors(passed_on)} came in "
                    "place of elements. The next pass reads its input again. To keep a pass without "
                    "them, put ignore_errors() before the cache."
                )
                return
            writer.finish()
        if ignored:
            context.warn(
                f"{context.step.label} kept a pass in which ignore_errors() dropped {_errors(ignored)}. "
                "Every later pass lacks the same elements."
            )
        repeating = failures, source.position().marks, context.epoch_context.quirks
        context.announce(json.dumps([*json.loads(this_pass), *repeating]))

    def _refilled(self, context: Context, fact: str, skip: int) -> Iterator[Block]:
        """If some have been served already, the rest must be the very same, and so that is checked."""
        seed, path, *rest = json.loads(fact)
        failures, marks, quirks = rest or ([], {}, context.epoch_context.quirks)
        epoch_context = context.epoch_context._replace(
            seed=seed, path=tuple(path), history=History.of(failures or [], marks), quirks=tuple(quirks)
        )
        source = context.open(None, 0, epoch_context)
        end = Position(sys.maxsize, None, 0, True, marks if skip else {})
        with closing(self._store().writer(_pass_in(fact), wanted=True)) as writer:
            for got in context.replay(source, end):
                if isinstance(got, Failure) and (
                    failures is not None or self.filename
                ):  # the pass that was kept had none
                    raise got.exception()
                block = EMPTY if isinstance(got, Failure) else got
                writer.write(block)
                yield block.slice(min(skip, len(block)), len(block))
                skip = max(skip - len(block), 0)
            writer.finish()
        self.record_fact(fact)


def _written(context: Context, writer: Writer, block: Block) -> list[Part]:
    """The block, with a failure in the place of each element that cannot be pickled."""
    try:
        writer.write(block)
    except Exception:
        parts = sendable(block, context.step.label)
        if not any(isinstance(part, Failure) for part in parts):
            raise
        return parts
    return [block]


def _pass_in(fact: str) -> str:
    """A fact is the seed and path of a pass and, once it has ended, the history needed to repeat it."""
    return json.dumps(json.loads(fact)[:2])


def without_history(fact: str) -> str:
    """For another rank, whose pass had other elements and other errors."""
    seed, path, *rest = json.loads(fact)
    return json.dumps([seed, path, [], {}, rest[-1]]) if rest else fact


def _errors(count: int) -> str:
    return "1 error" if count == 1 else f"{count:,} errors"
