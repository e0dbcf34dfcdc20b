"""The changes worth making to the DataLoaders of one loop, each tried on a simulation of their passes.

The loop's own thread asks the sampler for each batch and sends that to the workers in turn, at most
`prefetch_factor` batches ahead for each. A worker fetches and collates a whole batch.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from raydata_stats.diagnosis.advice import WORTHWHILE, Change, NextLimit, Remedy
from raydata_stats.diagnosis.model import USABLE_CORES, free_cores
from raydata_stats.diagnosis.runs import active, timed_elements
from raydata_stats.diagnosis.sizing import NEAR_ENOUGH, memory_budget
from raydata_stats.stats.telemetry import CUDA, SAMPLER, TRACKED, LineTime, RunStats, StageStats

# CPU time to pass a batch from a worker, on each side. Each tensor's memory comes over a new connection.
_BATCH_SECONDS, _TENSOR_SECONDS = 2e-4, 8e-4
_BYTES_PER_SECOND = 1.5e9  # into shared memory
_FORK_SECONDS, _SPAWN_SECONDS = 0.03, 2.0  # to start and end one worker
_MOST_SIMULATED = 400  # batches of a pass
_PREFETCH_FACTORS = (4, 8, 16, 32, 64)
_FEWEST_FOR_SHARDS = 4  # batches of the busiest worker, after which one with far fewer has run out


def working_workers(run: RunStats) -> float:
    """How many equally busy workers would have made the batches. An iterable dataset may leave some idle."""
    counts, workers = run.worker_batches, max(run.settings.get("num_workers", 0), 1)
    if not run.settings.get("iterable") or max(counts, default=0) < _FEWEST_FOR_SHARDS:
        return float(workers)
    working = sum(counts) / max(counts)
    return working if min(counts) < max(counts) / 2 else float(workers)


def batches_at_once(run: RunStats) -> int:
    """How many batches the loop takes before it does their work, told from how uneven its steps are."""
    steps = run.consumer.steps
    count = min(steps.count, run.consumer.delivered)
    uneven = count * steps.sum_squares / steps.sum**2 if steps.sum > run.consumer.stepping / 2 else 1.0
    return max(round(uneven), 1)


def idle_workers(run: RunStats) -> int:
    return run.worker_batches.count(0) if working_workers(run) < len(run.worker_batches) else 0


@dataclass(frozen=True, eq=False)
class _DataLoader:
    """A DataLoader's settings and costs on a mean rank. Costs are seconds for a batch, given a free core."""

    run: RunStats
    batches: float
    passes: float
    sampler: float
    fetch: float
    """The cost of fetching a batch, collating included."""
    spread: tuple[float, ...]
    """Each batch's part of the mean time to fetch one, drawn from what was measured."""
    cpu: float
    passing: float
    """The cost of sending a batch from a worker."""
    receiving: float
    at_once: int
    """The batches that the loop takes before it does their work."""
    workers: int
    working: float
    prefetch: int
    persistent: bool
    restart: float
    """For one worker to start and end."""

    @classmethod
    def of(cls, run: RunStats, ranks: int) -> "_DataLoader":
        loop, settings = run.consumer, run.settings
        sampler, made = (
            [s for s in run.stages if s.name == SAMPLER],
            [s for s in run.stages if s.name != SAMPLER],
        )
        count, workers = max(made[-1].elements_out, 1), settings.get("num_workers", 0)
        cpu = sum(min(stage.cpu, _own(stage)) for stage in made) / count
        overhead = max(made[-1].process_cpu / count - cpu, 0.0) if workers and loop.passes <= ranks else 0.0
        receiving = _BATCH_SECONDS + _TENSOR_SECONDS * made[-1].tensors
        least = receiving + made[-1].bytes_out / count / _BYTES_PER_SECOND
        times, chance = made[0].own_time, random.Random(0)
        drawn = [times.quantile((at + 0.5) / 100) if times.count else 1.0 for at in range(100)]
        chance.shuffle(drawn)
        return cls(
            run,
            batches=loop.delivered / ranks,
            passes=max(loop.passes / ranks, 1),
            sampler=sum(_own(stage) / max(stage.elements_out, 1) for stage in sampler),
            fetch=sum(map(_own, made)) / count,
            spread=tuple(100 * each / sum(drawn) if sum(drawn) else 1.0 for each in drawn),
            cpu=cpu,
            passing=min(max(overhead, least), 2 * least),
            receiving=receiving,
            at_once=batches_at_once(run),
            workers=workers,
            working=working_workers(run),
            prefetch=settings.get("prefetch_factor", 2),
            persistent=settings.get("persistent_workers", False),
            restart=_SPAWN_SECONDS / run.machine_cores
            if "multiprocessing_context" in settings
            else _FORK_SECONDS,
        )

    @property
    def begins_job(self) -> bool:
        """Whether its first batch is part of the start-up. That of a validation loader is not."""
        return self.run.consumer.untimed > 0

    @property
    def starts(self) -> float:
        """How often a worker is started after start-up."""
        return ((1 if self.persistent else self.passes) - self.begins_job) * self.workers

    @property
    def restarting(self) -> float:
        return self.starts * self.restart

    @property
    def in_loop(self) -> float:
        """The seconds for which it takes the loop's own thread, however fast its workers are."""
        each = self.sampler + (self.receiving if self.workers else self.fetch)
        return (self.batches - self.begins_job) * each + self.restarting

    def seconds(self, rest: float) -> float:
        """The loop's time from the end of its first step on, if all else in the loop takes `rest` seconds."""
        if not self.workers:
            return rest + self.in_loop
        length, step = self.batches / self.passes, rest / max(self.batches - self.begins_job, 1)
        simulated = max(min(round(length), _MOST_SIMULATED), 1)
        ends = self._ends_of_steps(simulated, step)
        half = simulated // 2
        pace = (ends[-1] - ends[half - 1]) / (simulated - half) if half else 0.0
        one_pass = ends[-1] + (length - simulated) * pace
        return max(self.passes * one_pass - ends[0] * self.begins_job + self.restarting, rest + self.in_loop)

    def _ends_of_steps(self, count: int, step: float) -> list[float]:
        workers = max(round(self.working), 1)
        fetch = (self.fetch + self.passing) * workers / self.working
        now, free, ready, ends = 0.0, [0.0] * workers, list[float](), []

        def send() -> None:
            nonlocal now
            if (batch := len(ready)) < count:
                now += self.sampler
                free[batch % workers] = max(free[batch % workers], now) + fetch * self.spread[batch % 100]
                ready.append(free[batch % workers])

        for _ in range(self.workers * self.prefetch):
            send()
        for batch in range(count):
            now = max(now, ready[batch]) + self.receiving
            send()
            if (batch + 1) % self.at_once == 0 or batch + 1 == count:
                now += step * (batch % self.at_once + 1)
            ends.append(now)
        return ends

    def with_workers(self, count: int) -> "_DataLoader":
        """Where some workers already find no data, no more will."""
        is_limited = self.workers and self.working < self.workers
        return replace(self, workers=count, working=self.working if is_limited else count)


def _own(stage: StageStats) -> float:
    return max(stage.work - stage.runnable, 0.0)


def _computing_share(lines: list[LineTime]) -> float:
    seconds = sum(line.seconds for line in lines)
    return 1 - sum(line.waiting for line in lines) / seconds if seconds else 1.0


class _Loop:
    def __init__(self, runs: list[RunStats], ranks_on_machine: int, ranks: int) -> None:
        lead, loaders = runs[0], [_DataLoader.of(run, ranks) for run in runs]
        self._observed = max(map(active, runs)) / ranks
        self._step = max(self._observed - sum(run.consumer.waiting for run in runs) / ranks, 0.0)
        self._overlaps = lead.consumer.device in (CUDA, TRACKED)
        inline = sum(each.batches * (each.receiving if each.workers else each.cpu) for each in loaders)
        # Threads that a step leaves spinning would give way to workers.
        most = self._step * lead.machine_cores + sum(each.batches * each.sampler for each in loaders)
        measured = lead.consumer.cpu / ranks - inline
        # Starting workers takes some of that CPU time, but not the part in which steps were seen to compute.
        starting = sum(run.consumer.restarting for run in runs if run.settings.get("num_workers")) / ranks
        least = min(self._step * _computing_share(lead.step_lines), measured)
        self._loop_cpu = min(max(measured - starting, least, 0.0), most)
        in_use = self._cpu(loaders) / self._observed
        allowed = min(lead.machine_cores / ranks_on_machine, free_cores(lead, in_use, ranks_on_machine))
        self._cores = max(allowed * USABLE_CORES, in_use)
        self.loaders = [self._with_measured_restart(each, ranks) for each in loaders]
        if lead.fed and not self._overlaps:  # a thread may load ahead, or only when the loop asks
            in_turn = self._seconds(self.loaders)
            self._overlaps = True
            self._overlaps = self._observed < (in_turn + self._seconds(self.loaders)) / 2
        self._simulated = self._seconds(self.loaders)

    def _with_measured_restart(self, loader: _DataLoader, ranks: int) -> _DataLoader:
        if not loader.workers or loader.persistent or loader.passes < 2:
            return loader
        each_pass = loader.run.consumer.restarting / ranks / (loader.passes - loader.begins_job)
        first_batch = loader.fetch + loader.sampler * min(loader.workers * loader.prefetch, loader.batches)
        return replace(loader, restart=max(each_pass - first_batch, 0.0) / loader.workers)

    def _cpu(self, loaders: list[_DataLoader]) -> float:
        passed = (
            each.batches * (each.cpu + (each.passing + each.receiving) * bool(each.workers))
            for each in loaders
        )
        started = (each.starts * min(each.restart, _FORK_SECONDS) for each in loaders)
        return self._loop_cpu + sum(passed) + sum(started)

    def _seconds(self, loaders: list[_DataLoader]) -> float:
        rest = sum(each.in_loop for each in loaders) + (0.0 if self._overlaps else self._step)
        slowest = max(each.seconds(rest - each.in_loop) for each in loaders)
        return max(slowest, self._step, self._cpu(loaders) / self._cores, 1e-9)

    def speedup(self, loaders: list[_DataLoader], keeps_rest: bool = True) -> float:
        """Time that the simulation does not explain stays, but for a little that shrinks in proportion."""
        stretch = min(self._observed / self._simulated, 1.1)
        rest = (self._observed - stretch * self._simulated) * keeps_rest
        return self._observed / max(stretch * self._seconds(loaders) + rest, self._step, 1e-9)

    def next_limit(self, loaders: list[_DataLoader]) -> NextLimit:
        limits: list[tuple[float, NextLimit]] = [
            (self._step, "loop"),
            (self._cpu(loaders) / self._cores, "cores"),
        ]
        for each in loaders:
            stages = each.run.stages
            made = max((s for s in stages if s.name != SAMPLER), key=lambda stage: stage.work)
            limits.append((each.batches * each.fetch / max(each.working, 1), made))
            limits += [(each.batches * each.sampler, stage) for stage in stages if stage.name == SAMPLER]
        return max(limits, key=lambda limit: limit[0])[1]

    def change(
        self, remedy: Remedy, setting: str, value: Any, after: list[_DataLoader], **more: Any
    ) -> Change:
        tags = tuple(new.run.tag for old, new in zip(self.loaders, after, strict=True) if old is not new)
        speedup = self.speedup(after, keeps_rest=remedy is not Remedy.KEEP_ITERATOR)
        return Change(remedy, None, setting, value, speedup, self.next_limit(after), tags=tags, **more)

    def least(self, values: list[int], changed: Callable[[int], list[_DataLoader]]) -> int | None:
        """The first of `values` that gains nearly as much as the best."""
        gains = [self.speedup(changed(value)) for value in values]
        return next(
            (value for value, gain in zip(values, gains, strict=True) if gain * NEAR_ENOUGH >= max(gains)),
            None,
        )

    def is_notable(self, loader: _DataLoader) -> bool:
        return loader.batches * loader.fetch / max(loader.working, 1) > 0.05 * self._observed


def changes(runs: list[RunStats], ranks_on_machine: int, ranks: int) -> list[Change]:
    """The best first. `runs` are those of one loop, each the sum of `ranks` ranks."""
    runs = [run for run in runs if timed_elements(run) > 1 and active(run)]
    if not runs:
        return []
    loop = _Loop(runs, ranks_on_machine, ranks)
    for kinds in (_one_iterator,), (_more_workers, _more_shards, _more_prefetch, _lasting_workers):
        if found := [each for kind in kinds for each in kind(loop) if each.predicted_speedup >= WORTHWHILE]:
            return sorted(found, key=_preference)
    return []


def _preference(change: Change) -> float:
    """Sorts changes by the time saved. Workers take cores and memory, so their saving counts for less."""
    return (1 / change.predicted_speedup - 1) * (0.55 if change.setting == "num_workers" else 1)


def _worker_counts(loop: _Loop) -> list[int]:
    """The worker counts worth trying: every small count, and fewer of the large counts."""
    fewest = min((each.workers for each in loop.loaders if loop.is_notable(each)), default=None)
    if fewest is None:
        return []
    most = max(4 * int(loop.loaders[0].run.machine_cores), 16, 2 * fewest)
    return [count for count in range(fewest + 1, most + 1) if count <= 16 or count % (count // 16 * 2) == 0]


def _with_workers(loop: _Loop, loaders: list[_DataLoader], count: int) -> list[_DataLoader]:
    return [
        each.with_workers(count) if each.workers < count and loop.is_notable(each) else each
        for each in loaders
    ]


def _more_workers(loop: _Loop) -> Iterator[Change]:
    """Over short passes, workers pay only if they last."""

    def fresh(count: int) -> list[_DataLoader]:
        return _with_workers(loop, loop.loaders, count)

    def lasting(count: int) -> list[_DataLoader]:
        after = zip(loop.loaders, fresh(count), strict=True)
        return [new if new is old else replace(new, persistent=True) for old, new in after]

    iterable = any(each.run.settings.get("iterable") for each in loop.loaders)
    remedy = Remedy.MORE_WORKERS_EACH_ITS_PART if iterable else Remedy.MORE_WORKERS
    found = [
        loop.change(remedy, "num_workers", count, changed(count), also=also)
        for changed, also in ((fresh, {}), (lasting, {"persistent_workers": True}))
        if (count := loop.least(_worker_counts(loop), changed))
    ]
    if found:
        plain, both = found
        is_enough = plain.predicted_speedup >= max(both.predicted_speedup / WORTHWHILE, WORTHWHILE)
        yield plain if is_enough else both


def _more_shards(loop: _Loop) -> Iterator[Change]:
    if uneven := [each for each in loop.loaders if each.workers and each.working < each.workers]:
        after = [replace(each, working=each.workers) if each in uneven else each for each in loop.loaders]
        yield loop.change(Remedy.MORE_SHARDS, "shards", max(each.workers for each in uneven), after)


def _more_prefetch(loop: _Loop) -> Iterator[Change]:
    def changed(factor: int) -> list[_DataLoader]:
        return [
            replace(each, prefetch=factor) if each.workers and each.prefetch < factor else each
            for each in loop.loaders
        ]

    def memory(factor: int) -> float:
        lasts = [(each.workers, each.run.stages[-1]) for each in loop.loaders]
        return sum(factor * workers * last.bytes_out / max(last.elements_out, 1) for workers, last in lasts)

    affordable = [
        factor for factor in _PREFETCH_FACTORS if memory(factor) <= memory_budget(loop.loaders[0].run)
    ]
    if factor := loop.least(affordable, changed):
        yield loop.change(
            Remedy.MORE_PREFETCH, "prefetch_factor", factor, changed(factor), memory=memory(factor)
        )


def _lasting_workers(loop: _Loop) -> Iterator[Change]:
    after = [
        replace(each, persistent=True) if each.workers and each.passes > 1 and not each.persistent else each
        for each in loop.loaders
    ]
    yield loop.change(Remedy.KEEP_WORKERS, "persistent_workers", True, after)


def _one_iterator(loop: _Loop) -> Iterator[Change]:
    """For a loop that begins a pass for each batch. Alone that may gain nothing, but it lets workers help."""
    restarted = [each for each in loop.loaders if each.run.length != 1 and each.batches < 1.5 * each.passes]
    if not restarted:
        return
    kept = [replace(each, passes=1, sampler=0.0) if each in restarted else each for each in loop.loaders]
    alone = loop.change(Remedy.KEEP_ITERATOR, "iterator", "keep", kept)
    if alone.predicted_speedup >= WORTHWHILE:
        yield alone
    elif count := loop.least(_worker_counts(loop), lambda count: _with_workers(loop, kept, count)):
        after = _with_workers(loop, kept, count)
        yield loop.change(Remedy.KEEP_ITERATOR, "iterator", "keep", after, also={"num_workers": count})
