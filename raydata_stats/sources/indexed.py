"""`from_source`: a list of indices, and a map that looks each one up."""

import functools
import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import PYTHON, Array, Block, Columns, Objects
from raydata_stats.engine.data.ownership import overlap, taken
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.operators.map import Map
from raydata_stats.operators.seekable_rng import SeekableRng
from raydata_stats.sources.backlog import backlog_of, read_backlog
from raydata_stats.sources.parts import Part
from raydata_stats.sources.thread_copies import for_thread, is_hugging_face
from raydata_stats.stats.run_length import counting
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Indices(Operator):
    """This operator's fact, if any, is how much of the epoch another number of ranks had already taken."""

    traits = frozenset({Trait.RUNS_DOWNSTREAM})
    internal = True

    length: int
    shuffle: bool
    seed: int | None
    even: str | None = None

    @property
    def identity(self) -> str:
        even = f", even={self.even!r}" if self.even else ""
        return f"Indices({self.length}, shuffle={self.shuffle}, seed={self.seed}, shard={self.shard}{even})"

    @property
    def unseeded(self) -> bool:
        return self.shuffle and self.seed is None

    @property
    def reshuffles(self) -> bool:
        return self.shuffle

    def cardinality(self) -> int:
        return len(self.places(0))

    def places(self, first: int) -> range:
        """This shard's, in the epoch's order. Those past its end are padding, from its start again."""
        (count, index), stop = self.shard, self.length
        if self.even and first < stop:
            stop += (first - stop) % count if self.even == "pad" else -((stop - first) % count)
        return range(first + index, stop, count)

    def run(self, context: Context, saved: Any) -> StageLoop:
        label = f"from_source at {self.location}"
        order = functools.lru_cache(1)(lambda entropy: SeekableRng(entropy).permutation(0, self.length))

        def ordered(part: Part, places: np.ndarray) -> np.ndarray:
            places = places % self.length
            return order(part.unit)[places] if part.unit else places

        if (parts := backlog_of(context, saved)) is not None:
            yield from read_backlog(
                context, parts, saved, lambda some: Array(some, PYTHON), "index", label, ordered
            )
            return
        done, progress = saved or 0, context.progress()
        context.saves(lambda: done)
        whole = Part(context.entropy(self.seed) if self.shuffle else ())
        own = self.places(int(context.epoch_context.facts.get(context.op.id, 0)))
        while some := own[done : done + context.room]:
            places = np.arange(some.start, some.stop, some.step)
            indices = ordered(whole, places)
            entries = context.emit(Array(indices, PYTHON), context.numbered(indices, "index", label))
            entries.read_up_to(
                progress, counting(some.start + 1, len(some)) if some.step == 1 else places + 1
            )
            done += len(some)
            yield


class Fetch:
    """Looks up a source's items, while it holds `lock` if there is one."""

    def __init__(self, source: Any, lock: AbstractContextManager[Any] | None = None) -> None:
        self.source, self._lock = source, lock

    def for_thread(self) -> "Fetch":
        return Fetch(*for_thread(self.source))

    def __call__(self, index: int) -> Any:
        if self._lock is None:
            return self.source[index]
        with self._lock:
            return taken([self.source[index]])  # before another thread can change it

    def many(self, indices: list[int]) -> Block | None:
        source = self.source
        if is_hugging_face(source.__getitems__) and source.format["type"] is None:
            # It reads by column, into new Python objects, which its `__getitems__` only turns into rows.
            batch = source[indices]
            return Columns(dict, tuple(batch), list(map(Objects, batch.values()))) if batch else None
        with self._lock or nullcontext():
            items = [source.__getitems__(indices)]
            if not isinstance(items[0], list) or len(items[0]) != len(indices):  # some return a whole batch
                return None
            if len(set(indices)) > 1 and overlap(items[0][0], items[0][-1]):
                return None  # it may have refilled one buffer for each item, which single calls are safe from
            return Objects(taken(items))


def fetches_many(source: Any) -> bool:
    """Whether its `__getitems__` gives what `__getitem__` would, for which a subclass may have its own."""
    for kind in type(source).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            if kind.__module__.startswith("torch.") and kind.__name__ == "Subset":
                return fetches_many(source.dataset)
            # A Hugging Face transform sees all the rows of a call, and may pad each to the longest.
            if is_hugging_face(kind) and source.format["type"] == "custom":
                return False
            return bool(vars(kind).get("__getitems__"))
    return False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Lookup(Map):
    source_type: str
    in_bulk: bool = False

    @property
    def kind(self) -> str:
        return "Source"

    @property
    def detail(self) -> str:
        return self.source_type

    @property
    def identity(self) -> str:
        return f"Source({self.source_type})"

    @property
    def data(self) -> Mapping[str, Any]:
        return {"the source": cast(Fetch, self.function).source}

    @property
    def settings(self) -> Mapping[str, Any]:
        lookup = cast(Fetch, self.function).source.__getitem__
        return {"__getitem__": lookup} if inspect.ismethod(lookup) else {}

    def call(self, op: PlannedOp) -> CallSpec:
        """An inner dataset may be read on one thread of several."""
        call, fetch = replace(super().call(op), in_bulk=self.in_bulk), cast(Fetch, self.function)
        if op.parent and not self.workers.kind:
            return replace(call, function=fetch.for_thread())
        return replace(call, for_thread=Fetch.for_thread)
