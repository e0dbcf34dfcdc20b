"""The job in words: its verdict, its wall time in parts, and its loops."""

from collections.abc import Iterator

from raydata_stats.diagnosis.job import Job, Loop
from raydata_stats.diagnosis.runs import RECENT_SECONDS, active, timed_elements, unit
from raydata_stats.diagnosis.verdict import FEWEST_ELEMENTS, INPUT_BOUND, SHORTEST_RUN
from raydata_stats.report.formatting import counted, duration, one
from raydata_stats.report.sentences import hotspot_lines
from raydata_stats.report.tables import Table
from raydata_stats.stats.telemetry import CUDA, TRACKED

_MOST_NAMES = 3
_MOSTLY = 2 / 3  # of the job in waiting and steps, below which the headline's share would mislead


def headline(job: Job) -> str:
    lead, parts = job.lead, job.parts
    assert lead is not None
    if not job.enough_data:
        word = unit(lead.total)
        seen = f"{counted(lead.total.consumer.delivered, word)} in {duration(active(lead.total))}"
        needed = f"{counted(FEWEST_ELEMENTS, word)} and {duration(SHORTEST_RUN)} after the first"
        return f"Too little data: {seen}. A verdict takes {needed}."
    who = "loop" if len(job.loops) == 1 else "job"
    who = "device" if lead.total.consumer.device in (CUDA, TRACKED) else who
    waited = f"{parts.waiting_share:.0%} of the time" + f" over {job.ranks} ranks" * (job.ranks > 1)
    if job.straggler:
        waited += f", and {job.straggler[1].waiting_share:.0%} on rank {job.straggler[0]}"
    if job.is_bound_lately and job.recent and not parts.is_input_bound:
        lately = f"{job.recent.waiting_share:.0%} of the last minute"
        return f"Input bound now: the {who} waited for data {lately}, and {waited} over the whole run."
    if parts.waiting_share >= INPUT_BOUND and not job.input_bound:
        of_job = f"{parts.waiting / parts.after_startup:.0%} of the time"
        return f"Not input bound: the job waited for data {of_job}, and spent most of it between passes."
    return f"{'Input bound' if job.input_bound else 'Not input bound'}: the {who} waited for data {waited}."


def wall_parts(job: Job) -> dict[str, float]:
    """Where the wall time of a mean rank went."""
    startup, waiting, stepping, paused, between = job.parts
    return {"start-up": startup, "waiting": waiting, "in steps": stepping, "other": paused + between}


def wall_time(job: Job) -> str:
    parts = " + ".join(f"{duration(seconds)} {name}" for name, seconds in wall_parts(job).items() if seconds)
    whole = f"Wall time{' per rank' * (job.ranks > 1)}: {duration(sum(job.parts))}"
    return f"{whole} = {parts}." if parts else f"{whole}."


def qualifications(job: Job) -> Iterator[str]:
    """What the headline's figure does not say."""
    parts = job.parts
    if job.input_bound and parts.active < _MOSTLY * parts.after_startup:
        yield (
            f"That leaves out the other time, such as between passes. With it, the waiting is "
            f"{parts.waiting / parts.after_startup:.0%} of the job after start-up."
        )
    if (recent := job.recent) and (job.parts.is_input_bound or not job.is_bound_lately):
        window = "minute" if recent.seconds == RECENT_SECONDS else duration(recent.seconds)
        yield (
            f"In the last {window} it waited {recent.waiting_share:.0%} of the time, "
            f"against {recent.earlier_share:.0%} before."
        )
    if job.input_bound and parts.waiting_share > _MOSTLY and job.lead and job.lead.total.background:
        yield "The loop is not on the main thread. If it only passes batches on, that is an upper bound."
    if job.enough_data and any(verdict.is_upper_bound for verdict in job.verdicts):
        yield (
            "That is an upper bound: a device is in use, and may have been busy meanwhile. For the true "
            "figure, pass each step's result to track() on the iterator or the watched loader, or wait for "
            "the device after each step."
        )


def loop_name(loop: Loop) -> str:
    names = [verdict.name or "untagged" for verdict in loop.verdicts]
    return " + ".join(names[:_MOST_NAMES]) + f" + {len(names) - _MOST_NAMES} more" * (
        len(names) > _MOST_NAMES
    )


def loop_table(job: Job) -> Table:
    """The costliest first."""
    rows = []
    for loop in job.loops:
        run, parts = loop.verdicts[0].total, loop.parts
        ranks = len({each.rank for each in loop.runs})
        cost = parts.waiting * ranks / job.ranks / max(job.parts.active, 1e-9)
        counts = f"{run.consumer.passes // len(loop.verdicts[0].runs):,}", f"{run.consumer.delivered:,}"
        times = duration(parts.active), duration(parts.waiting), f"{parts.waiting_share:.0%}", f"{cost:.0%}"
        rows.append([loop_name(loop), "".join(run.site[:1]) or "-", *counts, *times])
    words = {unit(loop.verdicts[0].total) for loop in job.loops}
    delivered = "Batches" if words == {"batch"} else "Elements"
    return Table(
        ["Loop", "Built at", "Passes", delivered, "Time", "Waiting", "Of the loop", "Of the job"], rows
    )


def step_seconds(loop: Loop) -> float:
    verdict = loop.verdicts[0]
    return loop.parts.stepping * len(verdict.runs) / timed_elements(verdict.total)


def own_time(loop: Loop) -> list[str]:
    """The top lines of the loop's steps."""
    if not (lines := hotspot_lines(loop.step_hotspots)) or loop.parts.waiting_share > 0.95:
        return []
    lead = loop.verdicts[0]
    each = one(unit(lead.total)) + f" of {lead.name or 'untagged'}" * (len(loop.verdicts) > 1)
    return [f"The loop's own time is {duration(step_seconds(loop))} {each}:", *lines]
