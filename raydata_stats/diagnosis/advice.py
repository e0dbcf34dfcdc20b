"""The changes worth making to an input-bound run, each tried on the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal

from raydata_stats.diagnosis import sizing
from raydata_stats.diagnosis.model import CONSUMER, Load, Model
from raydata_stats.options import UNKNOWN_CARDINALITY
from raydata_stats.stats.telemetry import RunStats, StageStats
from raydata_stats.stats.traits import Trait

_PARALLEL = {Trait.PARALLEL_CALLS, Trait.PARALLEL_READS, Trait.PARALLEL_DATASETS}
WORTHWHILE = 1.1
_RESULT_BYTES = 1000  # what the engine holds beside a result that is a task of its own

NextLimit = StageStats | Literal["cores", "loop"]


class Remedy(Enum):
    """How a change helps."""

    MORE_CALLS = auto()
    AVOID_GIL = auto()
    SAVE_HANDOFFS = auto()
    OVERLAP_LOOP = auto()
    BRIDGE_BURSTS = auto()
    HOLD_MORE_RESULTS = auto()
    CACHE = auto()
    MORE_WORKERS = auto()
    MORE_WORKERS_EACH_ITS_PART = auto()
    KEEP_WORKERS = auto()
    KEEP_ITERATOR = auto()
    MORE_PREFETCH = auto()
    MORE_SHARDS = auto()


@dataclass(frozen=True)
class Change:
    """What `report.advice.Advice` puts into words. The fields that they share are described there."""

    remedy: Remedy
    stage: StageStats | None
    setting: str
    value: int | str
    predicted_speedup: float
    """The loop's speed-up, until `Job` turns it into the whole job's."""
    next_limit: NextLimit
    """What sets the pace once the change is made."""
    workers: str | None = None
    adds_threads: bool = False
    """Whether a function that one thread has called so far is to be called by several."""
    assumes_gil_released: bool = False
    together_with: tuple[StageStats, ...] = ()
    """The other stages that must change too."""
    memory: float = 0.0
    """The bytes of the buffer or cache."""
    tags: tuple[str, ...] = ()
    also: dict[str, Any] = field(default_factory=dict)


def diluted(speedup: float, part: float) -> float:
    """The speed-up of a whole, of which only `part` becomes `speedup` times faster."""
    return 1 / max(1 - part * (1 - 1 / speedup), 1e-9)


def can_be_parallel(stage: StageStats) -> bool:
    return not _PARALLEL.isdisjoint(stage.traits)


@dataclass
class Adviser:
    run: RunStats
    model: Model
    slowest: Load
    bursty: bool

    def changes(self) -> list[Change]:
        """The best first. A cache comes last, since it does nothing for the first epoch."""
        changes = _worthwhile(
            [
                *self._buffer(),
                *self._reorder_buffer(),
                *self._parallel(),
                *self._off_the_gil(),
                *self._fused(),
            ]
        )
        changes.sort(key=lambda change: -change.predicted_speedup)
        return (changes or _worthwhile(list(self._together()))) + _worthwhile(list(self._cache()))

    def _change(
        self,
        remedy: Remedy,
        load: Load | None,
        setting: str,
        value: int | str,
        after: Model,
        memory: float = 0,
    ) -> Change:
        stage, speedup = load.stage if load else None, self.model.period / after.period
        return Change(remedy, stage, setting, value, speedup, _next_limit(after), memory=memory)

    def _threads_only(self, stage: StageStats) -> bool:
        return self.run.placement == "local" or bool(stage.parent) or Trait.PARALLEL_CALLS not in stage.traits

    def _workers(self, load: Load) -> str:
        if load.workers:
            return load.workers
        mostly_waits = load.cpu < 0.1 * load.own
        return "threads" if mostly_waits or self._threads_only(load.stage) else "actors"

    def _ceiling(self, load: Load) -> int:
        ceiling = max(64 if load.workers == "coroutines" else 16, 4 * load.parallelism, int(self.run.cores))
        if self._workers(load) == "actors":
            ceiling = min(ceiling, sizing.most_actors(self.run), load.stage.most_workers or ceiling)
            return max(ceiling, load.parallelism)
        return ceiling

    def _with_enough_calls(self, model: Model, loads: list[Load]) -> Model:
        for load in loads:
            model = model.parallel(load.stage.name, load.parallelism, self._workers(load))
        ceilings = {load.stage.name: self._ceiling(load) for load in loads}
        for name, calls in sizing.fewest_calls(model, ceilings).items():
            model = model.changed(name, parallelism=calls)
        return model

    def _more_calls(self, load: Load, after: Model) -> Change:
        stage, calls = load.stage, after.loads[load.stage.name].parallelism
        setting = "num_parallel_reads" if Trait.PARALLEL_READS in stage.traits else "num_parallel_calls"
        change = self._change(Remedy.MORE_CALLS, load, setting, calls, after)
        if self._workers(load) == "threads" and not load.workers and Trait.PARALLEL_CALLS in stage.traits:
            return replace(
                change, adds_threads=True, workers=None if self._threads_only(stage) else "threads"
            )
        return change

    def _parallel(self) -> Iterator[Change]:
        """More calls of the slowest stage, or of the interleave that runs it."""
        for load in (self.model.loads.get(self.slowest.stage.parent), self.slowest):
            if load is None or not can_be_parallel(load.stage):
                continue
            name = load.stage.name
            # Whether a function holds the GIL shows only once several threads have called it.
            untried = Trait.PARALLEL_CALLS in load.stage.traits and self.model.concurrency(name) == 1
            assumed = untried and self._workers(load) == "threads" and load.cpu > load.own / 2
            model = self.model.changed(name, holds_gil=False) if assumed else self.model
            after = self._with_enough_calls(model, [load])
            if after.loads[name].parallelism > load.parallelism:
                yield replace(self._more_calls(load, after), assumes_gil_released=assumed)

    def _together(self) -> Iterator[Change]:
        """Where stages are about equally slow, none gains alone."""
        loads = [
            load
            for name, load in self.model.loads.items()
            if can_be_parallel(load.stage) and load.own / self.model.concurrency(name) > self.model.period / 2
        ]
        after = self._with_enough_calls(self.model, loads)
        raised = [load for load in loads if after.loads[load.stage.name].parallelism > load.parallelism]
        if len(raised) > 1:
            for load in raised:
                others = tuple(other.stage for other in raised if other is not load)
                yield replace(self._more_calls(load, after), together_with=others)

    def _off_the_gil(self) -> Iterator[Change]:
        load, stage = self.slowest, self.slowest.stage
        could_use_actors = Trait.PARALLEL_CALLS in stage.traits and not stage.parent
        if load.workers != "threads" or load.parallelism < 2 or not could_use_actors:
            return
        after = self.model.parallel(stage.name, load.parallelism, "actors")
        if self.run.placement == "local":
            yield self._change(Remedy.AVOID_GIL, None, "placement", "fused", after)
        else:
            yield self._change(Remedy.AVOID_GIL, load, "workers", "actors", after)

    def _fused(self) -> Iterator[Change]:
        if self.run.placement == "actors" and not self.bursty:
            yield self._change(Remedy.SAVE_HANDOFFS, None, "placement", "fused", self.model.fused())

    def _buffer(self) -> Iterator[Change]:
        last = list(self.model.loads.values())[-1]
        after = replace(self.model, overlapped=True, stall=0.0 if self.bursty else self.model.stall)
        elements = last.stage.capacity if last.stage.prefetches else 2
        if self.bursty:
            missing = sizing.bridging_buffer(self.run, after, last)
            room = sizing.affordable_buffer(last, sizing.memory_budget(self.run)) - elements
            if room < 1 or missing < 1:
                return
            after = replace(after, stall=self.model.stall * max(1 - room / missing, 0))
            elements += min(missing, room)
            setting = "buffer_size" if last.stage.prefetches else "prefetch"
            memory = elements * last.element_bytes
            yield self._change(Remedy.BRIDGE_BURSTS, last, setting, elements, after, memory)
        elif last.process == CONSUMER and not last.stage.prefetches:
            yield self._change(Remedy.OVERLAP_LOOP, last, "prefetch", elements, after)

    def _reorder_buffer(self) -> Iterator[Change]:
        """Room for what the workers make during the slowest call, or as much of that as memory allows."""
        if (load := self.model.held_up) is None:
            return
        stage, free = load.stage, self.model.changed(load.stage.name, held_pace=0.0)
        each = max(stage.reorder_bytes / max(stage.reorder_elements, 1), load.element_bytes + _RESULT_BYTES)
        wanted = max(1.25 * sizing.reordered_elements(free, load) * each, 2 * stage.reorder_bytes)
        size = float(f"{min(wanted, sizing.memory_budget(self.run)):.2g}")
        if size > stage.reorder_bytes:
            # Short of that, the gain is between none and the ratio of the sizes: take the middle.
            pace = 0.0 if size > 0.8 * wanted else load.held_pace * (stage.reorder_bytes / size) ** 0.5
            after = self.model.changed(stage.name, held_pace=pace)
            yield self._change(Remedy.HOLD_MORE_RESULTS, load, "reorder_buffer_bytes", int(size), after, size)

    def _cache(self) -> Iterator[Change]:
        load = self.slowest
        while load.stage.parent in self.model.loads:
            load = self.model.loads[load.stage.parent]
        stage = load.stage
        before = [self.model.loads[name].stage for name in (stage.name, *self.model.upstream(stage.name))]
        cached = any(Trait.CACHES in other.stage.traits for other in self.model.loads.values())
        if cached or any(Trait.UNCACHEABLE in other.traits or other.draws for other in before):
            return
        elements = stage.pass_length if stage.cardinality == UNKNOWN_CARDINALITY else stage.cardinality
        memory = elements * load.element_bytes
        if elements > 0 and memory <= 2 * sizing.memory_budget(self.run):
            yield self._change(Remedy.CACHE, load, "cache", True, self.model.cached(stage.name), memory)


def _next_limit(model: Model) -> NextLimit:
    limit = model.limits()[0]
    if limit.resource == "cores":
        return "cores"
    if limit.stage is None or (limit.resource == "loop" and model.step > limit.seconds / 2):
        return "loop"
    return model.loads[limit.stage].stage


def _worthwhile(changes: list[Change]) -> list[Change]:
    return [change for change in changes if change.predicted_speedup >= WORTHWHILE]
