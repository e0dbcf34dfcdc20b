"""A verdict in words."""

from collections.abc import Iterator

from raydata_stats.diagnosis.hotspots import Hotspot
from raydata_stats.diagnosis.model import contention
from raydata_stats.diagnosis.runs import active, label, waiting_share
from raydata_stats.diagnosis.verdict import FEWEST_ELEMENTS, SHORTEST_RUN, Obstacle, SlowestStage, Verdict
from raydata_stats.report.advice import advice_of
from raydata_stats.report.formatting import counted, duration, size, times
from raydata_stats.stats.telemetry import CUDA, TRACKED, StageStats
from raydata_stats.stats.traits import Trait

_NOTABLE, _MOST_HOTSPOTS = 0.05, 4


def sentences(verdict: Verdict) -> list[str]:
    """All that there is to say, in reading order."""
    spots = [
        f"  {spot.share:4.0%}  {hotspot_text(spot)}" for spot in verdict.hotspots if spot.share >= _NOTABLE
    ]
    return [
        headline(verdict),
        *findings(verdict),
        *spots[:_MOST_HOTSPOTS],
        *obstacle(verdict),
        *map(str, advice_of(verdict)),
        *notes(verdict),
    ]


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
    who = "device" if total.consumer.device in (CUDA, TRACKED) else "loop"
    return f"{answer}: the {who} waited for data {waited}."


def hotspot_text(spot: Hotspot) -> str:
    return f"{spot.function} at {spot.location}" + (f", {how}" if (how := hotspot_detail(spot)) else "")


def hotspot_detail(spot: Hotspot) -> str:
    """Whether it computes or waits, and in which call."""
    share = spot.waiting_share
    state = (
        ""
        if share is None
        else "waiting"
        if share > 0.7
        else "computing"
        if share < 0.3
        else "computing and waiting"
    )
    return " ".join(filter(None, [state, spot.call and f"in {spot.call}"]))


def findings(verdict: Verdict) -> Iterator[str]:
    """What holds the loop up."""
    if verdict.is_upper_bound and verdict.enough_data:
        yield (
            "That is an upper bound: a device is in use, and may have been busy meanwhile. For the true "
            "figure, pass each step's result to track() on the iterator or the watched loader, or wait for "
            "the device after each step."
        )
    for index, (stage, rank) in enumerate(verdict.stuck):
        of_rank = "" if rank is None else f" of rank {rank}"
        yield f"Stuck: {_located(stage)}{of_rank} has been on one element for {duration(stage.stuck)}."
        if all(stage.stack != other.stack for other, _ in verdict.stuck[:index]):
            yield from (f"    in {line}" for line in stage.stack)
    if ends := verdict.uneven_ranks:
        parts = [f"{_ranks(ranks)} after {counted(length, 'step')}" for length, ranks in ends.items()]
        others = ["the others go on"] * (sum(map(len, ends.values())) < len(verdict.runs))
        yield (
            f"Uneven ranks: {'; '.join([*parts[:4], *others])}. Ranks that synchronise hang when one ends "
            'early: use from_source(..., even="drop"), or repeat() and take().'
        )
    if straggler := verdict.straggler:
        yield (
            f"Straggler: rank {straggler.run.rank} {'waits' if straggler.waits_longer else 'takes'} "
            f"{duration(straggler.seconds)} an element, "
            f"against {duration(straggler.usual_seconds)} on the others."
        )
    if verdict.slowest:
        yield from _slowest(verdict.slowest)
    elif verdict.input_bound:
        if verdict.pacesetter.stages:
            yield "Little of that is fetching or collating: look at the sampler, pinning and a batch's size."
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
    for rank, growth in verdict.growing:
        names = ", ".join(map(label, growth.stages)) + ("" if rank is None else f" on rank {rank}")
        where = (
            "your process, which runs" if growth.stages[0].memory_owner == "consumer" else "the process of"
        )
        where = "the workers of" if growth.stages[0].has_worker_processes else where
        yield (
            f"Memory keeps growing in {where} {names}: from {size(growth.first)} to {size(growth.last)} "
            f"in {duration(growth.seconds)}."
        )
    if verdict.crowded_cores:
        yield f"The stages spent {contention(run):.0%} of their working time waiting for a free core."


def _slowest(slowest: SlowestStage) -> Iterator[str]:
    load = slowest.load
    busy = f"busy {slowest.busy_share:.0%} of the time"
    if load.workers:
        busy += f" on {counted(load.parallelism, load.workers.removesuffix('s'))}"
    yield f"Slowest stage: {_located(load.stage)}, {duration(slowest.seconds)} an element, {busy}."
    if slowest.bursty:
        yield f"It comes in bursts: its slowest element took {duration(load.stage.own_time.max)}."
    elif slowest.mostly_handoff:
        yield "Handing its elements from process to process takes longer than making them."


def obstacle(verdict: Verdict) -> Iterator[str]:
    """Why more parallel calls are not advised."""
    slowest, cores = verdict.slowest, counted(verdict.pacesetter.cores, "core")
    if slowest and slowest.obstacle is Obstacle.SEQUENTIAL:
        yield "It cannot run in parallel: make it cheaper, or move its work into a map."
    elif slowest and slowest.obstacle is Obstacle.FULL_CORES:
        more = "workers" if slowest.load.workers == "workers" else "parallel calls"
        yield f"More {more} would gain little on {cores}: it needs to be cheaper."


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {', '.join(map(str, ranks[:8]))}{more} end" if len(ranks) > 1 else f"rank {ranks[0]} ends"


def _located(stage: StageStats) -> str:
    return f"{label(stage)} at {stage.location}" if stage.location else label(stage)
