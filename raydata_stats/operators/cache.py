"""`cache`, in memory or in a file."""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY, Block
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, End, Part, Position
from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.serialization import sendable
from raydata_stats.engine.history import (
    INNER_SHARD,
    RESHUFFLED,
    UNSEEDED,
    UNSEEDED_VALUES,
    History,
    PastFailure,
    shard_in_mark,
)
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import Node
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.locations import appended, shown
from raydata_stats.operators.cache_file import FileStore, Fingerprint
from raydata_stats.operators.cache_store import CacheStore, Filling, MemoryStore, Writer
from raydata_stats.stats.run_length import counting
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
    verify: bool = True
    auto_suffix: str = ""
    """The suffix of the file's name, for the shards that are "auto"."""
    suffix: str = ""
    """The suffix for all shards but those of inner datasets, which show only as elements arrive."""
    fingerprint: Fingerprint | None = None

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
        suffix = _suffix(shards)
        return replace(self, inputs=inputs, auto_suffix=suffix, storage=self.storage.part(suffix))

    def prepared(self, shards: tuple[int, ...], rank: str) -> Self:
        """For an op with these shards. `rank` tells ranks apart where inner datasets may be sharded."""
        return replace(
            self,
            storage=self.storage.part(rank) if rank else self.storage,
            suffix=_suffix(list(zip(shards[::2], shards[1::2], strict=True))),
            fingerprint=Fingerprint(self.inputs[0], self.verify) if self.filename else None,
        )

    def _store(self, inner_shard: int = 0) -> CacheStore:
        if self.fingerprint is None:
            return MemoryStore(self.storage)
        own = FileStore(self._path(inner_shard), self.fingerprint)
        if self.suffix != self.auto_suffix and not own.exists():
            shared = FileStore(appended(self.filename, self.auto_suffix), self.fingerprint)
            if shared.is_anonymous():  # it cannot tell whose it is, so it is served as it always was
                return shared
        return own

    def _path(self, inner_shard: int) -> str:
        return appended(
            self.filename, self.suffix + _suffix([shard_in_mark(inner_shard)] * bool(inner_shard))
        )

    def initial_fact(self) -> str | None:
        if self.fingerprint is not None:
            if fact := self.storage.fact:  # this dataset has used the file, and does not judge it again
                (self.fingerprint.stages,), filling = self.storage.contents, Filling.of(fact)
                if self._store(filling.inner_shard).has(filling):
                    return fact
            self.fingerprint.renew()
        if fact := self._store().completed():
            self.record_fact(fact)
        return fact

    def record_fact(self, fact: str) -> None:
        self._store(Filling.of(fact).inner_shard).complete(fact)
        if self.fingerprint is not None:
            self.storage.fact, self.storage.contents = fact, [self.fingerprint.stages]

    def run(self, context: Context, saved: Any) -> StageLoop:
        fact, position, *errors = saved or (context.epoch_context.facts.get(context.op.id), None)
        if fact is None:
            source = context.open(position)
            shard = _FirstInnerShard(source)
            while self.filename and not source.count and not source.peek():
                yield
            if not source.count and shard.position == 0 and self.filename:
                fact = self._store(shard.value).completed()
            if fact is None:
                yield from self._fill(context, source, shard, *errors)
                return
            source.close()
            fact, position = Filling.of(fact)._replace(inner_shard=shard.value).fact, 0
            context.announce(fact)
        filling, served = Filling.of(fact), position or 0
        context.saves(lambda: (fact, served))
        _mark_as_filled(context, filling)
        store = self._store(filling.inner_shard)
        for block in store.read(served) if store.has(filling) else self._refilled(context, filling, served):
            context.emit(block, context.numbered(counting(served, len(block))))
            served += len(block)
            yield

    def _writer(self, context: Context, filling: Filling, shard: "_FirstInnerShard") -> Writer:
        if self.fingerprint is None:
            return MemoryStore(self.storage).writer(filling)

        def on_error(error: OSError) -> None:
            context.warn(
                f"{context.op.label} could not write its file, and so keeps nothing of this pass: {error}. "
                "The next pass tries again."
            )

        return FileStore(self._path(0), self.fingerprint).writer(
            filling, lambda: self._path(shard.value), on_error
        )

    def _fill(
        self,
        context: Context,
        source: Input,
        shard: "_FirstInnerShard",
        passed_on: int = 0,
        ignored: int = 0,
        failures: Any = (),
    ) -> StageLoop:
        """`passed_on` and `ignored` count the errors of this pass, and `failures` says where they were."""
        epoch = context.epoch_context
        filling = Filling(epoch.seed, list(epoch.path), None, {}, epoch.quirks)
        # A replay does not record again the failures that it repeats.
        repeated = {each for each in epoch.history.listed() if each.path[: len(epoch.path)] == epoch.path}
        failures = sorted(repeated.union(History.of(failures, {}).listed()))
        context.saves(lambda: (None, source.position(), passed_on, ignored, failures))

        def note(new: list[PastFailure], dropped: int) -> None:
            nonlocal ignored, failures
            ignored, failures = ignored + dropped, (*failures, *new)

        context.watch_errors(source, note)
        with closing(Writer() if source.count else self._writer(context, filling, shard)) as writer:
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
                    f"{context.op.label} did not keep this pass, since {_errors(passed_on)} came in "
                    "place of elements. The next pass reads its input again. To keep a pass without "
                    "them, put ignore_errors() before the cache."
                )
                return
            if not writer.finish():
                return
        if ignored:
            context.warn(
                f"{context.op.label} kept a pass in which ignore_errors() dropped {_errors(ignored)}. "
                "Every later pass lacks the same elements."
            )
        marks = source.position().marks
        context.announce(filling._replace(failures=failures, marks=marks, inner_shard=shard.value).fact)

    def _refilled(self, context: Context, filling: Filling, skip: int) -> Iterator[Block]:
        """If some have been served already, the rest must be the very same, and so that is checked."""
        epoch_context = context.epoch_context._replace(
            seed=filling.seed,
            path=tuple(filling.path),
            history=History.of(filling.failures or [], filling.marks),
            quirks=tuple(filling.quirks),
        )
        source = context.open(None, 0, epoch_context)
        shard, end = (
            _FirstInnerShard(source),
            Position(sys.maxsize, None, 0, True, filling.marks if skip else {}),
        )
        with closing(self._writer(context, filling._replace(failures=None, marks={}), shard)) as writer:
            for got in context.replay(source, end):
                if isinstance(got, Failure) and (filling.failures is not None or self.filename):
                    raise got.exception()  # the pass that was kept had none
                if shard.value and not filling.inner_shard:  # as after another rank's state
                    _mark_as_filled(context, filling := filling._replace(inner_shard=shard.value))
                    context.announce(filling.fact)
                block = EMPTY if isinstance(got, Failure) else got
                writer.write(block)
                yield block.slice(min(skip, len(block)), len(block))
                skip = max(skip - len(block), 0)
            writer.finish()
        self.record_fact(filling._replace(inner_shard=shard.value).fact)


class _FirstInnerShard:
    """The first shard that an inner dataset of an earlier stage takes, as a mark, and where it came."""

    def __init__(self, source: Input) -> None:
        self.value, self.position = 0, -1
        source.watch_marks((INNER_SHARD,), self._note)

    def _note(self, position: int, _: str, value: float) -> None:
        if not self.value:
            self.value, self.position = int(value), position


def _written(context: Context, writer: Writer, block: Block) -> list[Part]:
    """The block, with a failure in the place of each element that cannot be pickled."""
    try:
        writer.write(block)
    except Exception:
        parts = sendable(block, context.op.label)
        if not any(isinstance(part, Failure) for part in parts):
            raise
        return parts
    return [block]


def _mark_as_filled(context: Context, filling: Filling) -> None:
    """Later stages learn from the cache what they would have learned from the inner datasets before it."""
    if filling.inner_shard:
        context.mark(INNER_SHARD, filling.inner_shard)
    for kind in UNSEEDED, UNSEEDED_VALUES, RESHUFFLED:
        if any(name.endswith(kind) for name in filling.marks):
            context.mark(kind)


def without_history(fact: str) -> str:
    """For another rank, whose pass had other elements and other errors."""
    filling = Filling.of(fact)
    return filling._replace(failures=filling.failures and [], marks={}, inner_shard=0).fact


def _suffix(shards: list[tuple[int, int]]) -> str:
    return "".join(f".{index}-of-{count}" for count, index in shards)


def _errors(count: int) -> str:
    return "1 error" if count == 1 else f"{count:,} errors"
