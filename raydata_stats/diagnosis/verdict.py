"""The judgement of one tag: its ranks, their merge, and the sentences that say what was found."""

from dataclasses import dataclass, field
from statistics import median

from raydata_stats.diagnosis import runs as rates
from raydata_stats.diagnosis.advice import Advice, Adviser, can_be_parallel, label
from raydata_stats.diagnosis.formatting import counted, duration, times
from raydata_stats.diagnosis.model import Load, Model, calibrated, contention, measured, observed_period
from raydata_stats.diagnosis.sizing import burst_source
from raydata_stats.stats.telemetry import RunStats, StageStats
from raydata_stats.stats.traits import Trait

INPUT_BOUND = 0.15  # the waiting share from which a loop counts as input bound
_FEWEST_ELEMENTS = 5
_SHORTEST_RUN = 0.1
_BEHIND = 0.2  # the share of its time that a straggler loses against the other ranks
_STUCK_SECONDS = 2.0


@dataclass
class Verdict:
    tag: str
    runs: list[RunStats]
    total: RunStats
    """The ranks' merge."""
    model: Model
    """The measured model of `total`."""
    headline: str = ""
    enough_data: bool = False
    input_bound: bool = False
    bottleneck: StageStats | None = None
    straggler: RunStats | None = None
    findings: list[str] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def judge(tag: str, runs: list[RunStats]) -> Verdict:
    runs = sorted(runs, key=lambda run: -1 if run.rank is None else run.rank)
    plan = rates.plan_of(max(runs, key=lambda run: run.consumer.delivered))
    total = rates.merged(sorted(runs, key=lambda run: (rates.plan_of(run) != plan, -len(run.stages))))
    verdict = Verdict(tag, runs, total, measured(total, len(runs)))
    verdict.enough_data = any(map(_enough, runs))
    verdict.notes = _notes(total)
    if verdict.enough_data:
        _weigh(verdict)
    else:
        seen = f"{counted(total.consumer.delivered, 'element')} in {duration(rates.active(total))}"
        verdict.headline = (
            f"Too little data: {seen}. A verdict takes {_FEWEST_ELEMENTS} elements "
            f"and {duration(_SHORTEST_RUN)} after the first."
        )
    _name_stuck(verdict)
    return verdict


def shares(run: RunStats, model: Model, stage: StageStats) -> tuple[float, ...]:
    """The shares of its time that a stage spent working, starved, blocked and handing off."""
    consumer = run.consumer
    span = max(consumer.warmup + rates.active(run), 1e-9)
    copies = model.width(stage.parent) if stage.parent in model.loads else 1
    working = min((stage.work + stage.warmup) / model.width(stage.name) / span, 1.0)
    handoff = min(stage.handoff / copies / span, 1.0)
    idle, waited = max(1 - working - handoff, 0.0), stage.starved + max(stage.blocked - consumer.paused, 0.0)
    starved = stage.starved * min(1 / span, idle / max(waited, 1e-9))  # inner datasets idle together
    return working, starved, max(idle - starved, 0.0), handoff  # between its passes, a stage is blocked too


def _busy(run: RunStats, model: Model, stage: StageStats) -> float:
    working, _, _, handoff = shares(run, model, stage)
    return working + handoff


def _enough(run: RunStats) -> bool:
    return run.consumer.delivered >= _FEWEST_ELEMENTS and rates.active(run) >= _SHORTEST_RUN


def _weigh(verdict: Verdict) -> None:
    share, ranks = rates.waiting_share(verdict.total), len(verdict.runs)
    run, waited = verdict.total, f"{share:.0%} of the time"
    if ranks > 1:
        waited += f" over {ranks} ranks"
    verdict.straggler = _straggler(verdict)
    if verdict.straggler and rates.waiting_share(verdict.straggler) >= INPUT_BOUND:
        run = verdict.straggler  # ranks that synchronise all go at its pace
        waited += f", and {rates.waiting_share(run):.0%} on rank {run.rank}"
    verdict.input_bound = rates.waiting_share(run) >= INPUT_BOUND
    answer = "Input bound" if verdict.input_bound else "Not input bound"
    verdict.headline = f"{answer}: the loop waited for data {waited}."
    if verdict.input_bound and run.stages:
        _explain(verdict, run, measured(run, ranks))
    elif verdict.input_bound:
        most = times(1 / max(1 - rates.waiting_share(run), 1e-3))
        verdict.findings.append(f"A loader that never kept it waiting would make it up to {most} faster.")


def _straggler(verdict: Verdict) -> RunStats | None:
    """Ranks that synchronise take equally long over a step, so waits are compared first."""
    ranked = [run for run in verdict.runs if run.rank is not None and _enough(run)]
    if len(ranked) < 2:
        return None
    for what, total in (("waits", lambda run: run.consumer.waiting), ("takes", rates.active)):
        each = [total(run) / rates.timed_elements(run) for run in ranked]
        worst = each.index(max(each))
        usual = median(each[:worst] + each[worst + 1 :])
        if each[worst] - usual > _BEHIND * observed_period(ranked[worst]):
            verdict.findings.append(
                f"Straggler: rank {ranked[worst].rank} {what} {duration(each[worst])} an element, "
                f"against {duration(usual)} on the others."
            )
            return ranked[worst]
    return None


def _explain(verdict: Verdict, run: RunStats, model: Model) -> None:
    burst = burst_source(run, model)
    limits = [limit for limit in model.limits() if limit.stage]
    if not limits:
        return
    limit = max(limits, key=lambda limit: sum(limit.shares.values()))
    name = limit.stage or ""
    if limit.kind == "cores":  # on crowded cores every stage is slowed, and the busiest one sets the pace
        name = max(limit.shares, key=lambda each: _busy(run, model, model.loads[each].stage))
    slowest = burst or model.loads[name]
    stage = verdict.bottleneck = slowest.stage
    verdict.findings.append(_slowest(run, model, slowest))
    fitted = calibrated(model, observed_period(run), bursty=bool(burst))
    verdict.advice = Adviser(run, fitted, fitted.loads[stage.name], bool(burst)).advice()
    if burst:
        verdict.findings.append(
            f"It comes in bursts: its slowest element took {duration(stage.own_time.max)}."
        )
    elif slowest.handoff > slowest.own / model.width(stage.name):
        verdict.findings.append("Handing its elements from process to process takes longer than making them.")
    if any(advice.setting != "cache" for advice in verdict.advice):
        return
    if not can_be_parallel(stage) and slowest.own > slowest.handoff:
        verdict.findings.append("It cannot run in parallel: make it cheaper, or move its work into a map.")
    elif slowest.cpu > slowest.own / 2:
        cores = counted(run.cores, "core")
        verdict.findings.append(f"More parallel calls would gain little on {cores}: it needs to be cheaper.")


def _slowest(run: RunStats, model: Model, load: Load) -> str:
    stage = load.stage
    each = stage.own_time.mean if stage.own_time.count else stage.work / max(stage.elements_out, 1)
    busy = f"busy {min(_busy(run, model, stage), 1):.0%} of the time"
    if load.workers:
        busy += f" on {counted(load.parallelism, load.workers.removesuffix('s'))}"
    return f"Slowest stage: {_located(stage)}, {duration(each)} an element, {busy}."


def _located(stage: StageStats) -> str:
    return f"{label(stage)} at {stage.location}" if stage.location else label(stage)


def _name_stuck(verdict: Verdict) -> None:
    for run in verdict.runs:
        stuck = [
            stage
            for stage in run.stages
            if not stage.prefetches and stage.stuck > max(_STUCK_SECONDS, 3 * stage.own_time.max)
        ]
        for stage in stuck:
            if run.finished or any(inner.parent == stage.name for inner in stuck):
                continue
            rank = "" if run.rank is None else f" of rank {run.rank}"
            sentence = f"Stuck: {_located(stage)}{rank} has been on one element for {duration(stage.stuck)}."
            verdict.findings.insert(0, sentence)
            verdict.bottleneck = stage
            verdict.advice = [advice for advice in verdict.advice if advice.stage == label(stage)]


def _notes(run: RunStats) -> list[str]:
    notes = [
        f"{label(stage)} drops nearly everything: it kept {stage.elements_out:,} of {stage.elements_in:,}."
        for stage in run.stages
        if Trait.FILTERS in stage.traits
        and stage.elements_in >= 100
        and stage.elements_out <= 0.05 * stage.elements_in
    ]
    restarted = [f"{label(stage)} ({stage.restarts})" for stage in run.stages if stage.restarts]
    if restarts := max(run.restarts, sum(stage.restarts for stage in run.stages)):
        where = f": {', '.join(restarted)}" if restarted else ""
        notes.append(f"{counted(restarts, 'restart')} after a process died{where}.")
    if run.consumer.warmup > max(rates.active(run), 1.0) and run.consumer.delivered:
        shuffled = any(Trait.SHUFFLES in stage.traits for stage in run.stages)
        why = " A shuffle fills its buffer first." if shuffled else ""
        notes.append(f"The first element took {duration(run.consumer.warmup)}, more than all the rest.{why}")
    if contention(run) > 0.25:
        notes.append(f"The stages spent {contention(run):.0%} of their working time waiting for a free core.")
    return notes
