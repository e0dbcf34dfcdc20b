"""The changes worth making to an input-bound run, each tried on the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from raydata_stats.diagnosis import sizing
from raydata_stats.diagnosis.formatting import counted, size, times
from raydata_stats.diagnosis.model import CONSUMER, Load, Model
from raydata_stats.stats.telemetry import RunStats, StageStats
from raydata_stats.stats.traits import Trait

_PARALLEL = {Trait.PARALLEL_CALLS, Trait.PARALLEL_READS, Trait.PARALLEL_DATASETS}
_WORTHWHILE = 1.1


@dataclass(frozen=True)
class Advice:
    """One change, and how many times faster the loop should go with it."""

    stage: str | None
    """The stage to change or to add something after. None for an option of the whole pipeline."""
    setting: str
    """An argument's name, `placement`, or the method to add: `prefetch` or `cache`."""
    value: int | str
    predicted_speedup: float
    workers: str | None = None
    """With `num_parallel_calls`, the `workers` to pass as well, where the default would not do."""
    _text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def label(stage: StageStats) -> str:
    return stage.label or stage.name


def can_be_parallel(stage: StageStats) -> bool:
    return not _PARALLEL.isdisjoint(stage.traits)


@dataclass
class Adviser:
    run: RunStats
    model: Model
    slowest: Load
    bursty: bool

    def advice(self) -> list[Advice]:
        """The best change first. A cache comes last, since it does nothing for the first epoch."""
        changes = _worthwhile([*self._buffer(), *self._parallel(), *self._off_the_gil(), *self._fused()])
        changes.sort(key=lambda advice: -advice.predicted_speedup)
        return (changes or _worthwhile(list(self._together()))) + _worthwhile(list(self._cache()))

    def _advice(
        self, load: Load | None, setting: str, value: int | str, after: Model, action: str, caveat: str = ""
    ) -> Advice:
        speedup = self.model.period / after.period
        text = f"Try {action}: about {times(speedup)} faster{caveat}. {self._next_limit(after)}"
        return Advice(label(load.stage) if load else None, setting, value, speedup, _text=text)

    def _next_limit(self, after: Model) -> str:
        limit = after.limits()[0]
        if limit.kind == "cores":
            return f"The next limit is then the {counted(self.run.cores, 'core')}."
        if limit.stage is None or (limit.kind == "loop" and after.step > limit.seconds / 2):
            return "The next limit is then the loop itself."
        if limit.stage == self.slowest.stage.name:
            return "That stage is then still the limit."
        return f"The next limit is then {label(after.loads[limit.stage].stage)}."

    def _place(self, load: Load) -> str:
        return "there" if load.stage is self.slowest.stage else f"on {label(load.stage)}"

    def _threads_only(self, stage: StageStats) -> bool:
        return self.run.placement == "local" or bool(stage.parent) or Trait.PARALLEL_CALLS not in stage.traits

    def _workers(self, load: Load) -> str:
        if load.workers:
            return load.workers
        mostly_waits = load.cpu < 0.1 * load.own
        return "threads" if mostly_waits or self._threads_only(load.stage) else "actors"

    def _ceiling(self, load: Load) -> int:
        ceiling = max(16, 4 * load.parallelism, int(self.run.cores))
        if self._workers(load) == "actors":
            ceiling = min(ceiling, sizing.most_actors(self.run), load.stage.most_workers or ceiling)
            return max(ceiling, load.parallelism)
        return ceiling

    def _widened(self, model: Model, loads: list[Load]) -> Model:
        for load in loads:
            model = model.parallel(load.stage.name, load.parallelism, self._workers(load))
        ceilings = {load.stage.name: self._ceiling(load) for load in loads}
        for name, calls in sizing.fewest_calls(model, ceilings).items():
            model = model.changed(name, parallelism=calls)
        return model

    def _calls(self, load: Load, after: Model, caveat: str = "") -> Advice:
        stage, calls = load.stage, after.loads[load.stage.name].parallelism
        setting = "num_parallel_reads" if Trait.PARALLEL_READS in stage.traits else "num_parallel_calls"
        action, workers = f"{setting}={calls}", None
        if self._workers(load) == "threads" and not load.workers and not self._threads_only(stage):
            action, workers = f'{action}, workers="threads"', "threads"
        if Trait.PARALLEL_READS in stage.traits:
            caveat += f", given {calls} files or more (their records then alternate)"
        elif Trait.PARALLEL_DATASETS in stage.traits:
            caveat += f", given a cycle_length of {calls} or more"
        advice = self._advice(load, setting, calls, after, f"{action} {self._place(load)}", caveat)
        return replace(advice, workers=workers)

    def _parallel(self) -> Iterator[Advice]:
        """More calls of the slowest stage, or of the interleave that runs it."""
        for load in (self.model.loads.get(self.slowest.stage.parent), self.slowest):
            if load is None or not can_be_parallel(load.stage):
                continue
            model, caveat = self.model, ""
            untried = Trait.PARALLEL_CALLS in load.stage.traits and model.width(load.stage.name) == 1
            if untried and self._workers(load) == "threads" and load.cpu > load.own / 2:
                model = model.changed(load.stage.name, holds_gil=False)
                caveat = ", if the function releases the GIL"
            after = self._widened(model, [load])
            if after.loads[load.stage.name].parallelism > load.parallelism:
                yield self._calls(load, after, caveat)

    def _together(self) -> Iterator[Advice]:
        """Where stages are about equally slow, none gains alone."""
        loads = [load for load in self.model.loads.values() if can_be_parallel(load.stage)]
        loads = [
            load for load in loads if load.own / self.model.width(load.stage.name) > self.model.period / 2
        ]
        after = self._widened(self.model, loads)
        raised = [load for load in loads if after.loads[load.stage.name].parallelism > load.parallelism]
        if len(raised) > 1:
            for load in raised:
                others = " and ".join(label(other.stage) for other in raised if other is not load)
                yield self._calls(load, after, f", together with the change to {others}")

    def _off_the_gil(self) -> Iterator[Advice]:
        load, stage = self.slowest, self.slowest.stage
        if (
            load.workers != "threads"
            or load.parallelism < 2
            or stage.parent
            or Trait.PARALLEL_CALLS not in stage.traits
        ):
            return
        after = self.model.parallel(stage.name, load.parallelism, "actors")
        why = ", as its threads take turns holding the GIL"
        if self.run.placement == "local":
            action = 'options.placement = "fused", with workers="actors" there'
            yield self._advice(None, "placement", "fused", after, action, why)
        else:
            yield self._advice(load, "workers", "actors", after, 'workers="actors" there', why)

    def _fused(self) -> Iterator[Advice]:
        if self.run.placement == "actors" and not self.bursty:
            why = ", as it saves the hand-offs between stages"
            yield self._advice(
                None, "placement", "fused", self.model.fused(), 'options.placement = "fused"', why
            )

    def _buffer(self) -> Iterator[Advice]:
        last = list(self.model.loads.values())[-1]
        after = replace(self.model, overlapped=True, stall=0.0 if self.bursty else self.model.stall)
        elements = last.stage.capacity if last.stage.prefetches else 2
        why = ", as the pipeline then works while the loop does"
        if self.bursty:
            missing = sizing.bridging_buffer(self.run, after, last)
            room = sizing.affordable_buffer(last, sizing.memory_budget(self.run)) - elements
            if room < 1 or missing < 1:
                return
            after = replace(after, stall=self.model.stall * max(1 - room / missing, 0))
            elements += min(missing, room)
            why = f", as {size(elements * last.element_bytes)} of buffer then bridges the bursts"
        if last.stage.prefetches:
            if self.bursty:
                action = f"buffer_size={elements} on {label(last.stage)}"
                yield self._advice(last, "buffer_size", elements, after, action, why)
        elif self.bursty or last.process == CONSUMER:
            yield self._advice(last, "prefetch", elements, after, f".prefetch({elements}) at the end", why)

    def _cache(self) -> Iterator[Advice]:
        load = self.slowest
        while load.stage.parent in self.model.loads:
            load = self.model.loads[load.stage.parent]
        stage = load.stage
        before = [self.model.loads[name].stage for name in (stage.name, *self.model.upstream(stage.name))]
        cached = any(Trait.CACHES in other.stage.traits for other in self.model.loads.values())
        if cached or any(Trait.UNCACHEABLE in other.traits for other in before):
            return
        elements = float(stage.cardinality)
        if stage.cardinality == -2 and (stage.passes > 1 or self.run.finished):
            elements = stage.elements_out / max(stage.passes - (not self.run.finished), 1)
        needed = elements * load.element_bytes
        if elements > 0 and needed <= 2 * sizing.memory_budget(self.run):
            caveat = (
                f" from the second epoch on, for {size(needed)} of memory, if nothing before it is random"
            )
            after = self.model.cached(stage.name)
            yield self._advice(load, "cache", True, after, f".cache() after {label(stage)}", caveat)


def _worthwhile(changes: list[Advice]) -> list[Advice]:
    return [advice for advice in changes if advice.predicted_speedup >= _WORTHWHILE]
