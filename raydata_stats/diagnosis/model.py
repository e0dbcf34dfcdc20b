"""How long a delivered element takes, now and with other settings.

A pipeline goes at the pace of its scarcest resource: a thread, a pool of workers, a process's GIL or the
cores. Every time here is in seconds per element delivered to the loop.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raydata_stats.diagnosis.runs import active, timed_elements
from raydata_stats.engine.data.blocks.sealed import LARGE_BYTES
from raydata_stats.engine.data.chunk import CHUNK_SECONDS
from raydata_stats.stats.telemetry import CUDA, TRACKED, RunStats, StageStats
from raydata_stats.stats.traits import Trait

CONSUMER = "consumer"
USABLE_CORES = 0.93  # the rest goes to Ray's own processes and to imperfect scheduling
_FAIR_SHARE = 0.5  # of a core
_CALL_SECONDS = 0.001  # CPU time of one task for an actor, on each side
_BYTES_PER_SECOND = 5e9  # copying into or out of shared memory, on each side
_CHUNK_WORK = 1e-4  # a stage's own time for a chunk, besides its calls
_ITEM_SECONDS = 1e-6
_PASSING_ON = {Trait.PARALLEL_CALLS, Trait.FILTERS, Trait.SHUFFLES}
_GIL_BOUND = (0.75, 1.15)  # threads that together use this many cores are taking turns
_HELD_UP = (
    0.1  # the share of its time that a stage must lose to a full reorder buffer, for that to be its limit
)
_MOST_STRETCH = 1.25  # how much slower than measured a stage is taken to be, to match the loop's pace


@dataclass(frozen=True)
class Load:
    """What one stage costs, and where it runs."""

    stage: StageStats
    outputs: float
    """Elements it makes for each one delivered."""
    own: float
    """The stage's own time, given a free core."""
    cpu: float
    handoff: float
    overhead: float
    """CPU time of its actors outside any stage's work: hand-off and Ray's calls."""
    process: str
    parallelism: int
    workers: str
    holds_gil: bool = True
    loop_busy: float = 0.0
    """The time for which its coroutines keep their event loop busy."""
    held_pace: float = 0.0
    """If its reorder buffer is too small, the pace that the buffer allows."""

    @property
    def element_bytes(self) -> float:
        return self.stage.bytes_out / max(self.stage.elements_out, 1)


class Limit(NamedTuple):
    """How long one resource is in use for each delivered element."""

    seconds: float
    resource: str
    """`loop` for the consumer's thread, `thread` for any other thread or a pool, `gil`, `cores`, `event loop`
    or `reorder buffer`."""
    by_stage: dict[str, float]
    """Each stage's part of `seconds`. A prefetch has none."""

    @property
    def stage(self) -> str | None:
        return max(self.by_stage, key=self.by_stage.__getitem__, default=None)


@dataclass(frozen=True)
class Model:
    loads: dict[str, Load]
    """By stage name, upstream first."""
    step: float
    """The loop's own time."""
    loop_cpu: float
    """CPU time of the consumer's process outside any stage's work."""
    cores: float
    """The cores that this run has to itself."""
    machine_cores: float
    stall: float = 0.0
    """Waiting that no resource accounts for: bursts, and the latency of hand-offs."""
    overlapped: bool = False
    """Whether the last stage works during the step: a prefetch has been added, or a device does the step."""

    @property
    def period(self) -> float:
        return max(self.limits()[0].seconds + self.stall, 1e-9)

    def limits(self) -> list[Limit]:
        """Every resource, the scarcest first."""
        limits = [*self._threads(), *self._processes(), *self._reorder_buffers(), self._cores()]
        return sorted(limits, key=lambda limit: -limit.seconds)

    @property
    def held_up(self) -> Load | None:
        """The stage, if any, whose workers are often idle because its reorder buffer is full."""
        held = [load for load in self.loads.values() if load.held_pace]
        return max(held, key=lambda load: load.stage.held_up, default=None)

    def concurrency(self, name: str) -> float:
        """How many of a stage's calls can run at once."""
        load = self.loads[name]
        calls = float(load.parallelism if load.workers else 1)
        if load.stage.parent not in self.loads:
            return calls
        per_dataset = load.stage.elements_out / max(load.stage.passes, 1)
        return min(calls, max(per_dataset, 1)) * self.concurrency(load.stage.parent)

    def changed(self, name: str, **changes: Any) -> "Model":
        return replace(self, loads=self.loads | {name: replace(self.loads[name], **changes)})

    def parallel(self, name: str, calls: int, workers: str) -> "Model":
        """The model with `calls` parallel calls of a stage on `workers`."""
        load = self.loads[name]
        if workers != "actors" or load.workers == "actors":
            return self.changed(name, parallelism=calls, workers=workers)
        moved = [load, *(self.loads[source] for source in load.stage.inputs if source in self.loads)]
        cost = _CALL_SECONDS * min(load.own / CHUNK_SECONDS, load.outputs)
        cost += sum(each.outputs * (_ITEM_SECONDS + each.element_bytes / _BYTES_PER_SECOND) for each in moved)
        costs = {"handoff": load.handoff + cost, "overhead": load.overhead + 2 * cost}
        return self.changed(name, parallelism=calls, workers=workers, **costs)

    def fused(self) -> "Model":
        """The model with all actors' stages in one actor, whose only edge leads to the consumer."""
        remote = [name for name, load in self.loads.items() if load.process != CONSUMER]
        senders = [name for name in remote if not self.loads[name].stage.prefetches]
        if not senders:
            return self
        model = replace(self, stall=self.stall / len(remote))
        for name in remote:
            load = self.loads[name]
            kept = 1.0 if load.workers == "actors" else self._sent_share(load) if name == senders[-1] else 0.0
            costs = {"handoff": load.handoff * kept, "overhead": load.overhead * kept}
            if self._takes_objects(load):
                costs["own"] = own = min(load.own, self._without_copies(load))
                costs["cpu"] = max(load.cpu - (load.own - own), 0.0)
            model = model.changed(name, process="fused", **costs)
        return model

    def cached(self, name: str) -> "Model":
        """The model with a complete cache after a stage."""
        model = self.changed(
            name, own=self.loads[name].outputs * _ITEM_SECONDS, cpu=0.0, workers="", held_pace=0.0
        )
        for upstream in self.upstream(name):
            model = model.changed(
                upstream, own=0.0, cpu=0.0, handoff=0.0, overhead=0.0, loop_busy=0.0, held_pace=0.0
            )
        return model

    def upstream(self, name: str) -> list[str]:
        """The stages that a stage's elements come from, those of its inner datasets included."""
        found = {name}
        for other, load in reversed(self.loads.items()):
            if other in found or load.stage.parent in found:
                found |= {other, *load.stage.inputs}
        return [other for other in self.loads if other in found and other != name]

    def _takes_objects(self, load: Load) -> bool:
        """Whether the stage copies large arrays out of hand-offs, which it would not do in one process."""
        inputs = [self.loads[name] for name in load.stage.inputs if name in self.loads]
        passes_on = not _PASSING_ON.isdisjoint(load.stage.traits) and load.workers != "actors"
        return passes_on and any(
            each.element_bytes >= LARGE_BYTES
            and each.workers != "actors"
            and (Trait.PARALLEL_CALLS in each.stage.traits or self._takes_objects(each))
            for each in inputs
        )

    def _without_copies(self, load: Load) -> float:
        stage = load.stage
        calls = 0.0 if Trait.SHUFFLES in stage.traits else stage.own_time.sum
        return (calls + stage.chunks * _CHUNK_WORK) * load.outputs / max(stage.elements_out, 1)

    def _sent_share(self, load: Load) -> float:
        """The part of an actor's overhead that is due to its output rather than its inputs."""
        taken = sum(self.loads[name].handoff for name in load.stage.inputs if name in self.loads)
        return load.handoff / (load.handoff + taken) if load.handoff else 0.0

    def _threads(self) -> Iterable[Limit]:
        threads: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        thread_of: dict[str, str] = {}
        takers = {source: load for load in self.loads.values() for source in load.stage.inputs}
        for name, load in reversed(self.loads.items()):
            taker, parent = takers.get(name), self.loads.get(load.stage.parent)
            if taker:
                own_thread = taker.process != load.process or taker.stage.prefetches
                thread = f"thread {name}" if own_thread else thread_of[taker.stage.name]
            elif parent:
                thread = f"pool {parent.stage.name}" if parent.workers else thread_of[parent.stage.name]
            else:
                thread = "loop" if load.process == CONSUMER and not self.overlapped else f"thread {name}"
            thread_of[name] = thread
            if not load.stage.prefetches:
                threads[thread][name] += load.handoff
                threads[f"pool {name}" if load.workers else thread][name] += load.own / self.concurrency(name)
        inline = threads.pop("loop", {})
        yield Limit(self.step + sum(inline.values()), "loop", inline)
        yield from (Limit(sum(by_stage.values()), "thread", by_stage) for by_stage in threads.values())

    def _processes(self) -> Iterable[Limit]:
        for loads in _by_process(self.loads.values()):
            if awaiting := {
                load.stage.name: load.loop_busy for load in loads if load.workers == "coroutines"
            }:
                yield Limit(sum(awaiting.values()), "event loop", awaiting)
            if any(load.workers in ("threads", "coroutines") for load in loads):
                held = {load.stage.name: load.cpu for load in loads if load.holds_gil}
                yield Limit(sum(held.values()), "gil", held)
                cores = min(self.machine_cores, self.cores) * USABLE_CORES
                by_stage = {load.stage.name: load.cpu / max(cores, 1) for load in loads}
                yield Limit(sum(by_stage.values()), "cores", by_stage)

    def _reorder_buffers(self) -> Iterable[Limit]:
        """The slow calls are those of the stage, or of the slowest stage of its inner datasets."""
        if load := self.held_up:
            calling = [load, *(each for each in self.loads.values() if each.stage.parent == load.stage.name)]
            slowest = max(calling, key=lambda each: each.own)
            yield Limit(load.held_pace, "reorder buffer", {slowest.stage.name: load.held_pace})

    def _cores(self) -> Limit:
        cores = self.cores * USABLE_CORES
        by_stage = {name: (load.cpu + load.overhead) / cores for name, load in self.loads.items()}
        seconds = sum(by_stage.values()) + self.loop_cpu / cores
        working = {name: part for name, part in by_stage.items() if not self.loads[name].stage.prefetches}
        return Limit(seconds, "cores", working)


def observed_period(run: RunStats) -> float:
    return max(active(run) / timed_elements(run), 1e-9)


def contention(run: RunStats) -> float:
    """The share of the stages' working time that was spent waiting for a core."""
    work = sum(stage.work for stage in run.stages)
    return min(sum(stage.runnable for stage in run.stages) / work, 0.9) if work else 0.0


def free_cores(run: RunStats, in_use: float, ranks: int) -> float:
    """The cores that a run could have had, of which it used `in_use`. On a full machine it gets a share."""
    if run.idle_cores is None:
        return run.machine_cores
    return max((in_use + run.idle_cores / ranks) / USABLE_CORES, _FAIR_SHARE)


def measured(run: RunStats, ranks: int = 1) -> Model:
    """The model of a run that shares its cores with `ranks - 1` others like it."""
    period, elements = observed_period(run), timed_elements(run)
    weights, overheads = _weights(run.stages), _overheads(run.stages)
    loads = {}
    for stage in run.stages:
        scale = weights[stage.name] / max(
            stage.elements_out - bool(stage.warmup) * max(run.consumer.passes, 1), 1
        )
        own = 0.0 if stage.prefetches else max(stage.work - stage.runnable, 0.0)
        times = (
            own * scale,
            min(stage.cpu, own) * scale,
            stage.handoff * scale,
            overheads[stage.name] * scale,
        )
        loads[stage.name] = Load(
            stage,
            weights[stage.name],
            *times,
            stage.process,
            max(stage.workers_present, 1),
            stage.workers,
            loop_busy=stage.loop_busy * scale,
            held_pace=period if stage.held_up > _HELD_UP * period * elements else 0.0,
        )
    inline_cpu = sum(s.cpu for s in run.stages if s.process == CONSUMER and s.workers != "actors")
    loop_cpu = max(run.consumer.cpu - inline_cpu, 0.0) / elements
    in_use = (loop_cpu + sum(load.cpu + load.overhead for load in loads.values())) / period
    cores = run.cores / ranks
    if run.placement == "local" and run.machine_cores > 1:  # the ranks may each have a machine
        cores = max(cores, min(in_use, run.cores))
    free = max(cores * (1 - contention(run)), min(in_use / USABLE_CORES, run.cores), 0.01)
    if run.cores <= run.machine_cores:
        free = min(free, free_cores(run, in_use, ranks))
    model = Model(loads, run.consumer.stepping / elements, loop_cpu, free, run.machine_cores)
    model = replace(model, overlapped=run.consumer.device in (CUDA, TRACKED) or run.fed)
    return _with_gil(model, period)


def calibrated(model: Model, period: float, bursty: bool) -> Model:
    """Makes a model as slow as the run was: a little by stretching its limit, and the rest as a stall."""
    limit = model.limits()[0]
    if not bursty and limit.resource in ("thread", "loop") and sum(limit.by_stage.values()) > 0:
        stretch = min(1 + max(period - limit.seconds, 0) / sum(limit.by_stage.values()), _MOST_STRETCH)
        for name in limit.by_stage:
            load = model.loads[name]
            model = model.changed(name, own=load.own * stretch, handoff=load.handoff * stretch)
    return replace(model, stall=max(period - model.period, 0.0))


def _weights(stages: list[StageStats]) -> dict[str, float]:
    """Each stage's outputs per delivered element, from its ratio of in to out, which read-ahead keeps."""
    weights = dict.fromkeys((stage.name for stage in stages), 0.0) | {s.name: 1.0 for s in stages[-1:]}
    for stage in reversed(stages):
        used = stage.used or dict.fromkeys(stage.inputs, stage.elements_in // max(len(stage.inputs), 1))
        for name, count in used.items():
            one_for_one = stage.prefetches or Trait.SHUFFLES in stage.traits  # whatever is in its buffer
            ratio = 1.0 if one_for_one else count / max(stage.elements_out, 1)
            weights[name] = weights.get(name, 0.0) + weights[stage.name] * ratio
    return weights


def _overheads(stages: list[StageStats]) -> dict[str, float]:
    """Each stage's part of the CPU time that its actors spent outside `work`, over the whole run."""
    overheads = {}
    for process in {stage.process for stage in stages}:
        group = [stage for stage in stages if stage.process == process]
        counted = [stage for stage in group if process != CONSUMER or stage.workers == "actors"]
        spare = max(sum(stage.process_cpu - stage.cpu for stage in counted), 0.0)
        handoff = sum(stage.handoff for stage in group)
        for stage in group:
            overheads[stage.name] = spare * (stage.handoff / handoff if handoff else stage is group[-1])
    return overheads


def _by_process(loads: Iterable[Load]) -> Iterable[list[Load]]:
    """The stages whose work is done inside each process."""
    groups = defaultdict(list)
    for load in loads:
        if load.workers not in ("actors", "workers") and not load.stage.prefetches:
            groups[load.process].append(load)
    return groups.values()


def _with_gil(model: Model, period: float) -> Model:
    """Tells from the cores that a process's threads used whether they hold the GIL, and wait for it."""
    fewest_cores, most_cores = _GIL_BOUND
    for loads in _by_process(model.loads.values()):
        cores = sum(load.cpu for load in loads) / period
        for load in loads:
            name = load.stage.name
            if model.concurrency(name) > 1 and cores > most_cores:
                model = model.changed(name, holds_gil=False)
            elif model.concurrency(name) > 1 and cores > fewest_cores and model.machine_cores > 1:
                model = model.changed(name, own=load.cpu)
    return model
