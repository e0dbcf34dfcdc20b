"""The verdict on one loader, in words."""

from collections.abc import Iterator
from datetime import datetime

from raydata_stats.diagnosis import dataloader
from raydata_stats.diagnosis.hotspots import Hotspot
from raydata_stats.diagnosis.job import Job
from raydata_stats.diagnosis.model import contention
from raydata_stats.diagnosis.runs import active, label, unit
from raydata_stats.diagnosis.savings import savings
from raydata_stats.diagnosis.sources import ran_out_early, unequal_shards
from raydata_stats.diagnosis.verdict import Obstacle, SlowestStage, Verdict
from raydata_stats.report.advice import advice_of
from raydata_stats.report.formatting import counted, duration, one, size, times
from raydata_stats.stats.telemetry import DATALOADER, MOST_SLOW_CALLS, RunStats, StageStats
from raydata_stats.stats.traits import Trait

_NOTABLE, _MOST_HOTSPOTS, _MOST_SHORTAGES = 0.05, 4, 4


def sentences(job: Job, verdict: Verdict) -> list[str]:
    """All that there is to say, in reading order."""
    return [
        *findings(verdict),
        *hotspot_lines(verdict.hotspots),
        *obstacle(verdict),
        *most_gain(job, verdict),
        *(str(advice_of(verdict, change)) for change in verdict.changes),
        *notes(verdict),
    ]


def hotspot_lines(spots: list[Hotspot]) -> list[str]:
    return [
        f"  {spot.share:4.0%}  {hotspot_text(spot)}"
        for spot in spots[:_MOST_HOTSPOTS]
        if spot.share >= _NOTABLE
    ]


def hotspot_text(spot: Hotspot) -> str:
    return f"{spot.function} at {spot.location}" + (f", {how}" if (how := hotspot_detail(spot)) else "")


def hotspot_detail(spot: Hotspot) -> str:
    """Whether the line computes or waits, and in which call."""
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
    run = verdict.pacesetter
    for index, (stage, rank) in enumerate(verdict.stuck):
        of_rank = "" if rank is None else f" of rank {rank}"
        word = unit(run) if run.placement == DATALOADER else unit(run, stage)
        yield f"Stuck: {_located(stage)}{of_rank} has been on one {word} for {duration(stage.stuck)}."
        if stage.stuck_on:
            yield f"    on {stage.stuck_on}"
        if all(stage.stack != other.stack for other, _ in verdict.stuck[:index]):
            yield from (f"    in {line}" for line in stage.stack)
    if ends := verdict.uneven_ranks:
        parts = [
            f"{_numbered(ranks)} end{'s' * (len(ranks) == 1)} after {counted(length, 'step')}"
            for length, ranks in ends.items()
        ]
        others = ["the others go on"] * (sum(map(len, ends.values())) < len(verdict.runs))
        yield (
            f"Uneven ranks: {'; '.join([*parts[:4], *others])}. Ranks that synchronise hang when one ends "
            'early: use from_source(..., even="drop"), or repeat() and take().'
        )
    for name, (small, fewest), (large, most) in unequal_shards(verdict.runs)[:_MOST_HOTSPOTS]:
        yield (
            f"Unequal shards: {name} has {counted(fewest, 'record')} on rank {small}, and at least {most:,} "
            f"on rank {large}. Ranks in step repeat the small shards and cut the large ones: give the reader "
            "shuffle=True and a seed, which deals the files out afresh in each pass."
        )
    for name in ran_out_early(verdict.runs):
        yield f"Ran out: {name} has ended, and the mixture went on. To keep its weight, repeat() it."
    if epochs := verdict.unequal_epochs:
        parts = [f"epoch {epoch} on {_numbered(ranks)}" for epoch, ranks in epochs.items()]
        yield (
            f"Unequal epochs: {'; '.join(parts[:4])}. Their shards then overlap and miss rows: give every "
            "rank the same epoch, with initialize(epoch) or set_epoch(epoch)."
        )
    if straggler := verdict.straggler:
        yield (
            f"Straggler: rank {straggler.run.rank} {'waits' if straggler.waits_longer else 'takes'} "
            f"{duration(straggler.seconds)} {one(unit(run))}, "
            f"against {duration(straggler.usual_seconds)} on the others."
        )
    if verdict.holds_up_loop:
        yield from _causes(verdict, run)


def _causes(verdict: Verdict, run: RunStats) -> Iterator[str]:
    loop = run.consumer
    restart = duration(loop.restarting / max(loop.passes - 1, 1))
    if idle := dataloader.idle_workers(run):
        workers = counted(len(run.worker_batches), "worker")
        yield f"{idle} of {workers} produced nothing: the dataset has too few shards."
    if verdict.restarts_in_each_step:
        yield f"The loop begins a pass for each {unit(run)}, as next(iter(loader)) does, at {restart} each."
    elif verdict.waits_for_starts:
        yield f"{loop.restarting / loop.waiting:.0%} of the waiting is for a pass to start: {restart} each."
        if run.stages and run.placement != DATALOADER:
            slowest = max(run.stages, key=lambda stage: stage.warmup)
            yield f"{_located(slowest)} is slowest to start. With repeat(), a pipeline runs on across epochs."
        elif run.settings.get("num_workers") and not verdict.changes:
            yield "The workers begin only when a pass does. With an endless sampler they would keep ahead."
    elif run.stages and not verdict.slowest and not verdict.stuck:
        yield "Little of that is sampling, fetching or collating: look at pinning and a batch's size."
    if verdict.unseen_share > 0.5:
        yield (
            f"For {verdict.unseen_share:.0%} of the waiting, no Python code worked for the loader here: "
            "its work is in native code or in another process."
        )
    if verdict.slowest and not verdict.restarts_in_each_step:
        yield from _slowest(verdict.slowest, run, verdict.is_recent)


def most_gain(job: Job, verdict: Verdict) -> Iterator[str]:
    """For a loader that holds its loop up, if no change can be named."""
    is_advised = any(verdict.tag in change.tags for _, change in job.changes)
    if verdict.holds_up_loop and not is_advised and not verdict.stuck:
        most = times(job.most_gain(verdict))
        yield f"A loader that never kept it waiting would make the job up to {most} faster."


def notes(verdict: Verdict) -> Iterator[str]:
    """What else is worth knowing."""
    run = verdict.total
    if run.fed:
        yield "A thread passes this loader's batches on, so the waiting is that of the thread taking them."
    yield from _samples(verdict)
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
        yield f"The first {unit(run)} took {duration(run.consumer.warmup)}, more than all the rest.{why}"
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


def _samples(verdict: Verdict) -> Iterator[str]:
    for what, calls in ("samples", verdict.slow_calls), ("files", verdict.slow_files):
        if calls:
            yield f"The slowest {what}:"
        for stage, call in calls[:MOST_SLOW_CALLS]:
            at = _time_of_day(call.began)
            yield f"    {duration(call.seconds)} in {label(stage)}, at {at}: {call.what}"
    if verdict.dropped_errors:
        yield "The latest errors that ignore_errors dropped:"
    for each in verdict.dropped_errors:
        sample = each.what and f"{each.what}: "
        yield f"    In {each.stage}, at {_time_of_day(each.at)}: {sample}{each.error}"


def _time_of_day(seconds: float) -> str:
    """With the date, unless it is today."""
    then = datetime.fromtimestamp(seconds)
    return f"{then:%H:%M:%S}" + ("" if then.date() == datetime.now().date() else f" on {then:%Y-%m-%d}")


def _slowest(slowest: SlowestStage, run: RunStats, is_recent: bool) -> Iterator[str]:
    load = slowest.load
    busy = f"busy {slowest.busy_share:.0%} of the time"
    if load.workers:
        busy += f" on {counted(load.parallelism, load.workers.removesuffix('s'))}"
    word, lately = unit(run, load.stage), " in the last minute" * is_recent
    if {Trait.BATCHES, Trait.PARALLEL_CALLS} <= set(load.stage.traits):
        word = "sample"  # the stage makes batches, but times its calls
    yield f"Slowest stage{lately}: {_located(load.stage)}, {duration(slowest.seconds)} {one(word)}, {busy}."
    if held := slowest.held_up:
        idle = min(held.held_up / max(active(run), 1e-9), 1)
        yield (
            f"The reorder buffer of {label(held)} is the limit: results that wait behind a slow call fill "
            f"its {size(held.reorder_bytes)}, which leaves the workers idle {idle:.0%} of the time."
        )
    elif slowest.bursty:
        yield f"It comes in bursts: its slowest {word} took {duration(load.stage.own_time.max)}."
    elif slowest.mostly_handoff:
        yield "Handing its elements from process to process takes longer than making them."


def obstacle(verdict: Verdict) -> Iterator[str]:
    """Why more parallel calls are not advised, and what would help instead."""
    slowest, cores = verdict.slowest, counted(verdict.pacesetter.cores, "core")
    if slowest and slowest.obstacle is Obstacle.SEQUENTIAL:
        yield "It cannot run in parallel: make it cheaper, or move its work into a map."
    elif slowest and slowest.obstacle is Obstacle.IN_THE_LOOP:
        yield "The sampler runs in the loop's own thread, where no worker can help it: make it cheaper."
    elif slowest and slowest.obstacle is Obstacle.BUSY_EVENT_LOOP:
        yield (
            "Its event loop is busy, so more calls in flight would gain little. Move what blocks to "
            "asyncio.to_thread, and what computes to a later map."
        )
    elif slowest and slowest.obstacle is Obstacle.FULL_CORES:
        more = "workers" if slowest.load.workers == "workers" else "parallel calls"
        idle = verdict.pacesetter.idle_cores
        busy = ", which are already busy" if idle is not None and idle < 0.5 else ""
        yield f"More {more} would gain little on {cores}{busy}: it needs to be cheaper."
    if verdict.holds_up_loop and all(change.next_limit == "cores" for change in verdict.changes):
        yield from savings(verdict.pacesetter)
    for rank, stage in verdict.short_of_workers[:_MOST_SHORTAGES]:
        waiting, of_rank = stage.workers_waiting, "" if rank is None else f" on rank {rank}"
        yield (
            f"{label(stage)}{of_rank}: {waiting} of {waiting + stage.workers_present} workers "
            f"{'is' if waiting == 1 else 'are'} waiting for resources. Add nodes, or ask less for each."
        )


def _numbered(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _located(stage: StageStats) -> str:
    return f"{label(stage)} at {stage.location}" if stage.location else label(stage)
