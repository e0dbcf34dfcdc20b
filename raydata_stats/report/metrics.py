"""The recent figures as a flat dict, for an experiment tracker."""

from raydata_stats.diagnosis.job import Job
from raydata_stats.diagnosis.runs import (
    RECENT_SECONDS,
    active,
    batch_size,
    split,
    timed_elements,
    waiting_share,
)
from raydata_stats.stats.snapshot import Snapshot


def metrics(snapshot: Snapshot) -> dict[str, float]:
    """Shares and rates are those of the last minute. Empty until a loop has been timed."""
    job = Job(snapshot)
    if not job.parts.active:
        return {}
    found = {
        "input/waiting_share": job.last_minute.waiting_share,
        "input/input_bound": float(job.input_bound),
    }
    for verdict in job.verdicts:
        group = "/".join(filter(None, ["input", "".join(c if c.isalnum() else "_" for c in verdict.name)]))
        recent = [split(run, run.ended - run.began - RECENT_SECONDS)[1] for run in verdict.runs]
        if not (recent := [run for run in recent if active(run)]):
            continue
        rate = sum(timed_elements(run) / active(run) for run in recent)
        found[f"{group}/batches_per_second"] = rate
        if size := batch_size(verdict.total):
            found[f"{group}/samples_per_second"] = rate * size
        found.setdefault(f"{group}/waiting_share", sum(map(waiting_share, recent)) / len(recent))
        found[f"{group}/wait_seconds"] = sum(run.consumer.waiting for run in recent) / sum(
            map(timed_elements, recent)
        )
        found[f"{group}/delivered"] = float(verdict.total.consumer.delivered)
    return found
