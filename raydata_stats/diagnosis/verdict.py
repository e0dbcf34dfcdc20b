"""The judgement of one loader on all ranks: which stage its loop waits for, and what to change."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from statistics import median
from typing import NamedTuple

from raydata_stats.diagnosis import dataloader
from raydata_stats.diagnosis.advice import WORTHWHILE, Adviser, Change, can_be_parallel, diluted
from raydata_stats.diagnosis.growth import Growth, growing
from raydata_stats.diagnosis.hotspots import Hotspot, hotspots, hotspots_among
from raydata_stats.diagnosis.model import Load, Model, calibrated, contention, measured, observed_period
from raydata_stats.diagnosis.runs import (
    active,
    in_one_pass,
    label,
    merged,
    plan_of,
    timed_elements,
    waiting_share,
    within_passes,
)
from raydata_stats.diagnosis.sizing import burst_source
from raydata_stats.stats.telemetry import (
    DATALOADER,
    SAMPLER,
    UNSEEN,
    DroppedError,
    RunStats,
    SlowCall,
    StageStats,
    latest_of,
)
from raydata_stats.stats.traits import Trait

INPUT_BOUND = 0.15  # the waiting share from which a loop counts as input bound
FEWEST_ELEMENTS = 5
SHORTEST_RUN = 0.1
_BEHIND = 0.2  # the share of its time that a straggler loses against the other ranks
_STUCK_SECONDS, _SLOW_CALL_SECONDS = 2.0, 0.05
_BUSY_LOOP = 0.75  # the share of its time from which an event loop counts as the limit
_CROWDED = 0.25  # the share of working time without a core that is worth a mention


class TimeShares(NamedTuple):
    """The parts of a stage's time, each from 0 to 1."""

    working: float
    starved: float
    blocked: float
    handoff: float


class Straggler(NamedTuple):
    """A rank that is clearly behind the others."""

    run: RunStats
    waits_longer: bool
    """Whether the figures are of waiting alone, or else of waiting and stepping."""
    seconds: float
    """For each element."""
    usual_seconds: float
    """The median of the other ranks."""


class Obstacle(Enum):
    """Why more parallel calls of a stage are not advised."""

    SEQUENTIAL = auto()
    FULL_CORES = auto()
    IN_THE_LOOP = auto()
    BUSY_EVENT_LOOP = auto()


class SlowestStage(NamedTuple):
    load: Load
    seconds: float
    """The stage's own time for one call or element."""
    busy_share: float
    bursty: bool
    mostly_handoff: bool
    obstacle: Obstacle | None
    held_up: StageStats | None = None
    """The stage whose reorder buffer is the limit."""


class StuckStage(NamedTuple):
    stage: StageStats
    rank: int | None


@dataclass
class Verdict:
    tag: str
    runs: list[RunStats]
    """By rank."""
    total: RunStats
    """All of `runs`, merged."""
    model: Model
    """The measured model of `total`."""
    name: str = ""
    """The tag, with more if that alone does not tell the loader from the others."""
    enough_data: bool = False
    holds_up_loop: bool = False
    """Whether its loop is input bound, and this loader has a notable part in that."""
    is_recent: bool = False
    """Whether the loop has been input bound only lately, so that the last minute is what is judged."""
    straggler: Straggler | None = None
    slowest: SlowestStage | None = None
    changes: list[Change] = field(default_factory=list)
    stuck: list[StuckStage] = field(default_factory=list)

    @property
    def pacesetter(self) -> RunStats:
        """The run that is judged. Ranks that synchronise all go at the pace of a straggler that waits."""
        if self.is_recent:
            return merged([recent for run in self.runs for recent in run.recent])
        if self.straggler and waiting_share(self.straggler.run) >= INPUT_BOUND:
            return self.straggler.run
        return self.total

    @property
    def ranks_on_machine(self) -> int:
        machines = [run.origin.get("machine") for run in self.runs]
        return max(map(machines.count, machines))

    @property
    def restarts_in_each_step(self) -> bool:
        """Whether the loop waits since it begins a new pass for each batch, as `next(iter(loader))` does."""
        loop = self.total.consumer
        return self.holds_up_loop and self.total.length != 1 and loop.delivered < 1.5 * loop.passes

    @property
    def bottleneck(self) -> StageStats | None:
        if self.stuck:
            return self.stuck[0].stage
        return self.slowest.load.stage if self.slowest else None

    @property
    def hotspots(self) -> list[Hotspot]:
        if self.restarts_in_each_step and self.total.iterated_at and not self.stuck:
            function, location = self.total.iterated_at
            return [Hotspot(function, location, 1.0, "iter", None)]
        if self.bottleneck:
            return hotspots(self.bottleneck)
        return [spot for spot in self._while_waiting if spot.function]

    @property
    def unseen_share(self) -> float:
        """The share of the waiting for a loader without stages during which no Python code worked for it."""
        return sum(spot.share for spot in self._while_waiting if not spot.function)

    @property
    def _while_waiting(self) -> list[Hotspot]:
        is_opaque = (self.holds_up_loop or self.total.consumer.failed) and not self.total.stages
        # Samples that fall in a pipeline inside the loader go to that pipeline. The few others would mislead.
        run = self.pacesetter
        is_seen = sum(line.seconds for line in run.wait_lines) > run.consumer.waiting / 4
        return hotspots_among(run.wait_lines) if is_opaque and is_seen else []

    @property
    def slow_calls(self) -> list[tuple[StageStats, SlowCall]]:
        """The calls that took far longer than their stage's usual call, the slowest first."""
        found = [
            (stage, call)
            for stage in self.total.stages
            for call in stage.slowest
            if call.seconds > max(5 * stage.own_time.quantile(0.5), _SLOW_CALL_SECONDS)
        ]
        return sorted(found, key=lambda each: -each[1].seconds)

    @property
    def slow_files(self) -> list[tuple[StageStats, SlowCall]]:
        """The files that took far longer to read than their stage's others, the slowest first."""
        found = []
        for stage in self.total.stages:
            slowest = stage.slowest_files[: stage.files_read // 2]
            rest = stage.file_seconds - sum(file.seconds for file in slowest)
            usual = rest / max(stage.files_read - len(slowest), 1)
            found += [(stage, file) for file in slowest if file.seconds > max(2 * usual, _SLOW_CALL_SECONDS)]
        return sorted(found, key=lambda each: -each[1].seconds)

    @property
    def dropped_errors(self) -> list[DroppedError]:
        return latest_of([error for stage in self.total.stages for error in stage.dropped])

    @property
    def waits_for_starts(self) -> bool:
        """Whether most waiting is for the first elements of passes, which take far longer than the others."""
        loop = self.pacesetter.consumer
        first, later = loop.restarting / max(loop.passes - 1, 1), loop.waiting - loop.restarting
        return loop.restarting > later and first > 3 * later / max(loop.delivered - loop.passes, 1)

    @property
    def unequal_epochs(self) -> dict[int, list[int]]:
        """The ranks by their epoch, if their latest passes began together and yet are different epochs."""
        runs = [run for run in self.runs if run.rank is not None and run.epoch is not None]
        by_epoch: dict[int, list[int]] = {}
        for run in runs:
            by_epoch.setdefault(run.epoch or 0, []).append(run.rank or 0)
        if len(by_epoch) < 2:
            return {}
        first, last = (choose(runs, key=lambda run: run.epoch or 0) for choose in (min, max))
        only_lags = last.pass_began - first.pass_began > (first.ended - first.pass_began) / 2
        return (
            {}
            if only_lags and len(by_epoch) == 2 and not self.total.finished
            else dict(sorted(by_epoch.items()))
        )

    @property
    def is_upper_bound(self) -> bool:
        """Whether a device may have been busy while the loop waited."""
        return any(run.consumer.device == UNSEEN for run in self.runs)

    @property
    def growing(self) -> list[tuple[int | None, Growth]]:
        """Each growth of memory, with its rank. Each process is named once."""
        found = {
            each.stages[0].name: (run.rank, each) for run in reversed(self.runs) for each in growing(run)
        }
        return list(found.values())

    @property
    def harsh_filters(self) -> list[StageStats]:
        """The filters that drop nearly everything."""
        return [
            stage
            for stage in self.total.stages
            if Trait.FILTERS in stage.traits
            and stage.elements_in >= 100
            and stage.elements_out <= 0.05 * stage.elements_in
        ]

    @property
    def short_of_workers(self) -> list[tuple[int | None, StageStats]]:
        """The stages with workers that are waiting for resources, each with its rank."""
        return [(run.rank, stage) for run in self.runs for stage in run.stages if stage.workers_waiting]

    @property
    def uneven_ranks(self) -> dict[int, list[int]]:
        """If the ranks' epochs differ in length, those whose length is known, by length."""
        ranked = [(run.rank, run) for run in self.runs if run.rank is not None]
        ends: dict[int, list[int]] = {}
        for rank, run in ranked:
            if run.length >= 0:
                ends.setdefault(run.length, []).append(rank)
        longest = max((run.length if run.length >= 0 else in_one_pass(run) for _, run in ranked), default=0)
        return dict(sorted(ends.items())) if ends and min(ends) < longest else {}

    @property
    def restarts(self) -> int:
        return max(self.total.restarts, sum(stage.restarts for stage in self.total.stages))

    @property
    def mostly_warmup(self) -> bool:
        """Whether the first element took longer than all the rest."""
        loop = self.total.consumer
        return loop.delivered > 0 and loop.warmup > max(active(self.total), 1.0)

    @property
    def crowded_cores(self) -> bool:
        return contention(self.total) > _CROWDED

    def is_straggler(self, run: RunStats) -> bool:
        return self.straggler is not None and run is self.straggler.run


def judge(tag: str, runs: list[RunStats]) -> Verdict:
    """What can be said of a loader alone. `explain` adds the rest, once its loop has been judged."""
    runs = sorted(runs, key=lambda run: -1 if run.rank is None else run.rank)
    plan = plan_of(max(runs, key=lambda run: run.consumer.delivered))
    total = merged(sorted(runs, key=lambda run: (plan_of(run) != plan, -len(run.stages))))
    verdict = Verdict(tag, runs, total, measured(within_passes(total), len(runs)), name=tag)
    verdict.enough_data = any(map(_enough_data, runs))
    verdict.straggler = _straggler(runs)
    verdict.stuck = [stuck for run in runs for stuck in _stuck_stages(run)][::-1]
    return verdict


def explain(loop: list[Verdict]) -> None:
    """Finds the slowest stages and the changes worth making, for loaders that take turns in one loop."""
    dataloaders = [each for each in loop if each.total.placement == DATALOADER and each.total.stages]
    for verdict in (each for each in loop if each.holds_up_loop and each.pacesetter.stages):
        if verdict.total.placement == DATALOADER:
            verdict.slowest = _slowest_of_dataloader(verdict.pacesetter, verdict.ranks_on_machine)
        elif not verdict.restarts_in_each_step:
            verdict.slowest, verdict.changes = _slowest_and_changes(verdict.pacesetter, len(verdict.runs))
    if lead := next((each for each in dataloaders if each.holds_up_loop), None):
        runs = [each.pacesetter for each in dataloaders]
        ranks = len(lead.runs) if lead.pacesetter.rank is None else 1
        lead.changes = dataloader.changes(runs, lead.ranks_on_machine, ranks)
        if lead.slowest and lead.slowest.load.workers and not lead.changes:
            lead.slowest = lead.slowest._replace(obstacle=_obstacle(lead.slowest.load, parallel=True))
    for verdict in loop:
        for stage, _ in verdict.stuck:  # a change to any other stage would not help
            if verdict.slowest and label(verdict.slowest.load.stage) != label(stage):
                verdict.slowest = None
            verdict.changes = [
                each for each in verdict.changes if each.stage and label(each.stage) == label(stage)
            ]


def _slowest_of_dataloader(run: RunStats, ranks: int) -> SlowestStage | None:
    """None if the time goes elsewhere: to starting workers, or to passing or pinning batches."""
    model, workers = measured(run, ranks), dataloader.working_workers(run)
    busy = {name: load.stage.work / (workers if load.workers else 1) for name, load in model.loads.items()}
    if sum(busy.values()) <= 0.3 * run.consumer.waiting:
        return None
    load = model.loads[max(busy, key=busy.__getitem__)]
    share = min(_busy_share(run, model, load.stage), 1)
    obstacle = Obstacle.IN_THE_LOOP if load.stage.name == SAMPLER else None
    return SlowestStage(load, load.stage.own_time.mean, share, False, False, obstacle)


def time_shares(run: RunStats, model: Model, stage: StageStats) -> TimeShares:
    consumer = run.consumer
    span = max(consumer.warmup + active(run), 1e-9)
    copies = model.concurrency(stage.parent) if stage.parent in model.loads else 1
    working = min((stage.work + stage.warmup + stage.stuck) / model.concurrency(stage.name) / span, 1.0)
    handoff = min(stage.handoff / copies / span, 1.0)
    idle, waited = max(1 - working - handoff, 0.0), stage.starved + max(stage.blocked - consumer.paused, 0.0)
    # The waits of inner datasets that run together add up to more than the time that passed.
    starved = stage.starved * min(1 / span, idle / max(waited, 1e-9))
    blocked = max(idle - starved, 0.0)  # this includes the time between the stage's passes
    return TimeShares(working, starved, blocked, handoff)


def _busy_share(run: RunStats, model: Model, stage: StageStats) -> float:
    shares = time_shares(run, model, stage)
    return shares.working + shares.handoff


def _enough_data(run: RunStats) -> bool:
    return run.consumer.delivered >= FEWEST_ELEMENTS and active(run) >= SHORTEST_RUN


def _straggler(runs: list[RunStats]) -> Straggler | None:
    """Ranks that synchronise take equally long over a step, so waits are compared first."""
    ranked = [run for run in runs if run.rank is not None and _enough_data(run)]
    if len(ranked) < 2:
        return None
    for waits_only in (True, False):
        each = [(run.consumer.waiting if waits_only else active(run)) / timed_elements(run) for run in ranked]
        worst = each.index(max(each))
        usual = median(each[:worst] + each[worst + 1 :])
        if each[worst] - usual > _BEHIND * observed_period(ranked[worst]):
            return Straggler(ranked[worst], waits_only, each[worst], usual)
    return None


def _slowest_and_changes(whole: RunStats, ranks: int) -> tuple[SlowestStage | None, list[Change]]:
    run = within_passes(whole)
    model = measured(run, ranks)
    burst = burst_source(run, model)
    limits = [limit for limit in model.limits() if limit.stage]
    if not limits:
        return None, []
    limit = max(limits, key=lambda limit: sum(limit.by_stage.values()))
    name = limit.stage or ""
    if limit.resource == "cores":  # crowded cores slow every stage, and the busiest one sets the pace
        name = max(limit.by_stage, key=lambda each: _busy_share(run, model, model.loads[each].stage))
    load = burst or model.loads[name]
    stage, bursty = load.stage, burst is not None
    fitted = calibrated(model, observed_period(run), bursty)
    changes = Adviser(run, fitted, fitted.loads[stage.name], bursty).changes()
    part = 1 - whole.consumer.restarting / max(active(whole), 1e-9)
    changes = [replace(each, predicted_speedup=diluted(each.predicted_speedup, part)) for each in changes]
    changes = [each for each in changes if each.predicted_speedup >= WORTHWHILE]
    slowest = SlowestStage(
        load,
        seconds=stage.own_time.mean if stage.own_time.count else stage.work / max(stage.elements_out, 1),
        busy_share=min(_busy_share(run, model, stage), 1),
        bursty=bursty,
        mostly_handoff=load.handoff > load.own / model.concurrency(stage.name),
        obstacle=_obstacle(load) if all(change.setting == "cache" for change in changes) else None,
        held_up=model.held_up.stage if model.held_up else None,
    )
    if load.loop_busy > _BUSY_LOOP * model.period and load.workers == "coroutines":
        slowest = slowest._replace(obstacle=Obstacle.BUSY_EVENT_LOOP)
        changes = [each for each in changes if each.setting != "num_parallel_calls"]
    return slowest, changes


def _obstacle(load: Load, parallel: bool = False) -> Obstacle | None:
    if not (parallel or can_be_parallel(load.stage)) and load.own > load.handoff:
        return Obstacle.SEQUENTIAL
    return Obstacle.FULL_CORES if load.cpu > load.own / 2 and not load.stage.workers_waiting else None


def _stuck_stages(run: RunStats) -> list[StuckStage]:
    """The stages that have been on one element unusually long, unless an inner dataset's stage is why."""
    if run.finished and not run.consumer.failed:
        return []
    shortest = _STUCK_SECONDS / 4 if run.consumer.failed else _STUCK_SECONDS  # it may have timed out
    late = [
        stage
        for stage in run.stages
        if not stage.prefetches and stage.stuck > max(shortest, 3 * stage.own_time.max)
    ]
    parents = {stage.parent for stage in late}
    return [StuckStage(stage, run.rank) for stage in late if stage.name not in parents]
