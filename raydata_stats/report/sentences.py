"""A verdict in words."""

from collections.abc import Iterator

from raydata_stats.diagnosis.model import contention
from raydata_stats.diagnosis.runs import active, label, waiting_share
from raydata_stats.diagnosis.verdict import FEWEST_ELEMENTS, SHORTEST_RUN, Obstacle, SlowestStage, Verdict
from raydata_stats.report.advice import advice_of
from raydata_stats.report.formatting import counted, duration, times
from raydata_stats.stats.telemetry import StageStats
from raydata_stats.stats.traits import Trait


def sentences(verdict: Verdict) -> list[str]:
    """All that there is to say, in reading order."""
    return [headline(verdict), *findings(verdict), *map(str, advice_of(verdict)), *notes(verdict)]


def headline(verdict: Verdict) -> str:
    total, pacesetter = verdict.total, verdict.pacesetter
    if not verdict.enough_data:
        seen = f"{counted(total.consumer.delivered, 'element')} in {duration(active(total))}"
        needed = f"{FEWEST_ELEMENTS} elements and {duration(SHORTEST_RUN)} after the first"
        return f"Too little data: {seen}. A verdict takes {needed}."
    waited = f"{waiting_share(total):.0%} of the time"
    if len(verdict.runs) > 1:
        waited += f" over {len(verdict.runs)} ranks"
    if pacesetter is not total:
        waited += f", and {waiting_share(pacesetter):.0%} on rank {pacesetter.rank}"
    answer = "Input bound" if verdict.input_bound else "Not input bound"
    return f"{answer}: the loop waited for data {waited}."


def findings(verdict: Verdict) -> Iterator[str]:
    """What holds the loop up."""
    for stage, rank in verdict.stuck:
        of_rank = "" if rank is None else f" of rank {rank}"
        yield f"Stuck: {_located(stage)}{of_rank} has been on one element for {duration(stage.stuck)}."
    if straggler := verdict.straggler:
        yield (
            f"Straggler: rank {straggler.run.rank} {'waits' if straggler.waits_longer else 'takes'} "
            f"{duration(straggler.seconds)} an element, "
            f"against {duration(straggler.usual_seconds)} on the others."
        )
    if verdict.slowest:
        yield from _slowest(verdict.slowest, verdict.pacesetter.cores)
    elif verdict.input_bound and not verdict.pacesetter.stages:
        most = times(1 / max(1 - waiting_share(verdict.pacesetter), 1e-3))
        yield f"A loader that never kept it waiting would make it up to {most} faster."


def notes(verdict: Verdict) -> Iterator[str]:
    """What else is worth knowing."""
    run = verdict.total
    for stage in verdict.harsh_filters:
        kept = f"{stage.elements_out:,} of {stage.elements_in:,}"
        yield f"{label(stage)} drops nearly everything: it kept {kept}."
    if verdict.restarts:
        restarted = [f"{label(stage)} ({stage.restarts})" for stage in run.stages if stage.restarts]
        where = f": {', '.join(restarted)}" if restarted else ""
        yield f"{counted(verdict.restarts, 'restart')} after a process died{where}."
    if verdict.mostly_warmup:
        shuffled = any(Trait.SHUFFLES in stage.traits for stage in run.stages)
        why = " A shuffle fills its buffer first." if shuffled else ""
        yield f"The first element took {duration(run.consumer.warmup)}, more than all the rest.{why}"
    if verdict.crowded_cores:
        yield f"The stages spent {contention(run):.0%} of their working time waiting for a free core."


def _slowest(slowest: SlowestStage, cores: float) -> Iterator[str]:
    load = slowest.load
    busy = f"busy {slowest.busy_share:.0%} of the time"
    if load.workers:
        busy += f" on {counted(load.parallelism, load.workers.removesuffix('s'))}"
    yield f"Slowest stage: {_located(load.stage)}, {duration(slowest.seconds)} an element, {busy}."
    if slowest.bursty:
        yield f"It comes in bursts: its slowest element took {duration(load.stage.own_time.max)}."
    elif slowest.mostly_handoff:
        yield "Handing its elements from process to process takes longer than making them."
    if slowest.obstacle is Obstacle.SEQUENTIAL:
        yield "It cannot run in parallel: make it cheaper, or move its work into a map."
    elif slowest.obstacle is Obstacle.FULL_CORES:
        yield f"More parallel calls would gain little on {counted(cores, 'core')}: it needs to be cheaper."


def _located(stage: StageStats) -> str:
    return f"{label(stage)} at {stage.location}" if stage.location else label(stage)
