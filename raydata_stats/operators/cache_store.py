"""Where a cache keeps its elements: pickled or read-only, so that no reader can change them for the next."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from raydata_stats.engine.data.blocks import Block, packed
from raydata_stats.engine.data.dataset_storage import DatasetStorage


class Filling(NamedTuple):
    """The pass that filled a cache, with what it takes to repeat it. As JSON, it is the cache's fact."""

    seed: int
    path: list[int]
    failures: Any
    """Where calls failed, or None if that is not known."""
    marks: Mapping[str, Any]
    quirks: Sequence[str]
    inner_shard: int = 0

    @classmethod
    def of(cls, fact: str) -> "Filling":
        return cls(*json.loads(fact))

    @property
    def fact(self) -> str:
        return json.dumps(self)

    def is_same_pass(self, other: "Filling | None") -> bool:
        return other is not None and (self.seed, self.path) == (other.seed, other.path)


class Writer:
    """Collects one pass. This one drops it, for a pass that resumes in the middle."""

    def write(self, block: Block) -> None:
        pass

    def finish(self) -> bool:
        """The pass reached its end, though nobody may use that end. Returns whether all went well."""
        return True

    def close(self) -> None:
        pass


class CacheStore(Protocol):
    def completed(self) -> str | None:
        """The fact of the pass that it holds, once that is complete."""

    def complete(self, fact: str) -> None: ...

    def has(self, filling: Filling) -> bool: ...

    def read(self, skip: int) -> Iterator[Block]:
        """All elements but the first `skip`."""


class MemoryStore:
    def __init__(self, storage: DatasetStorage) -> None:
        self._storage = storage
        contents: list[Any] = storage.contents or [None, []]  # another iterator may replace them
        self._filling, self._blocks = contents

    def completed(self) -> str | None:
        return self._storage.fact

    def complete(self, fact: str) -> None:
        self._storage.fact = self._storage.fact or fact

    def has(self, filling: Filling) -> bool:
        return filling.is_same_pass(self._filling)

    def writer(self, filling: Filling) -> Writer:
        return _MemoryWriter(self._storage, filling)

    def read(self, skip: int) -> Iterator[Block]:
        for block in self._blocks:
            yield block.slice(min(skip, len(block)), len(block))
            skip = max(skip - len(block), 0)


class _MemoryWriter(Writer):
    def __init__(self, storage: DatasetStorage, filling: Filling) -> None:
        self._storage = storage
        self._filling = filling
        self._blocks: list[Block] = []

    def write(self, block: Block) -> None:
        if block:
            self._blocks.append(packed(block).detached())

    def finish(self) -> bool:
        self._storage.contents = [self._filling, self._blocks]
        return True
