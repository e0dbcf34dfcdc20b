"""`cache`, in memory or in a file."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.blocks import (
    EMPTY,
    Block,
)
from raydata_stats.engine.context import Context
from raydata_stats.engine.dataset_storage import DatasetStorage
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.stream import EpochContext
from raydata_stats.locations import shown
from raydata_stats.operators.cache_store import CacheStore, FileStore, MemoryStore


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Cache(Operator):
    """Whether a pass counts as cached is a fact that travels with the end of the pass that filled it.

    That is apart from whether this process still has the elements. If it has not, the filling pass is run
    again without its entries, and gives the same elements.
    """

    storage: DatasetStorage
    filename: str

    @property
    def detail(self) -> str:
        return shown(self.filename).rpartition("/")[2]

    @property
    def identity(self) -> str:
        return f"Cache({self.detail})"

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def _store(self) -> CacheStore:
        return FileStore(self.filename) if self.filename else MemoryStore(self.storage)

    def known(self) -> str | None:
        return self._store().completed()

    def learn(self, fact: str) -> None:
        self._store().complete(fact)

    def run(self, context: Context, saved: Any) -> StageLoop:
        fact, position = saved or (context.epoch_context.facts.get(context.step.id), None)
        if fact is None:
            yield from self._fill(context, position)
            return
        served = position or 0
        context.saves(lambda: (fact, served))
        store, skip = self._store(), served
        blocks = store.read(skip) if store.has(fact) else self._refilled(context, fact, skip)
        for block in blocks:
            context.emit(block)
            served += len(block)
            yield

    def _fill(self, context: Context, position: Any) -> StageLoop:
        fact = json.dumps([context.epoch_context.seed, context.epoch_context.path])
        source = context.open(position)
        context.saves(lambda: (None, source.position()))
        with closing(self._store().writer(fact, wanted=not source.count)) as writer:
            for block in context.blocks(source):
                writer.write(block)
                context.one_each(source, block)
                yield
            writer.finish()
        context.announce(fact)

    def _refilled(self, context: Context, fact: str, skip: int) -> Iterator[Block]:
        seed, path = json.loads(fact)
        source = context.open(
            None, epoch_context=EpochContext(seed, tuple(path), context.epoch_context.facts)
        )
        with closing(self._store().writer(fact, wanted=True)) as writer:
            for got in context.replay(source):
                block = EMPTY if isinstance(got, Failure) else got
                writer.write(block)
                yield block.slice(min(skip, len(block)), len(block))
                skip = max(skip - len(block), 0)
            writer.finish()
        self.learn(fact)
