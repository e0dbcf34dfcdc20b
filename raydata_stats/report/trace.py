"""The kept waits, steps and tasks as rows on one clock, and those in Chrome's trace format, for Perfetto."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from raydata_stats.diagnosis.job import Job, Loop
from raydata_stats.diagnosis.runs import label
from raydata_stats.report.overview import loop_name
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.spans import NO_WORKER, Spans, Task
from raydata_stats.stats.telemetry import RunStats, StageStats

WAIT, STEP, WORK, MARK = "wait", "step", "work", "mark"
_WAITS = {"batch": "wait", "iter": "iter()", "end": "end of pass", "error": "wait, then an error"}
_MOST_WORKERS = 64  # rows of one stage
_MARKED = 3  # tasks of a stage that cannot name its slowest samples


class Slice(NamedTuple):
    start: float
    stop: float
    kind: str
    name: str


class Row(NamedTuple):
    name: str
    slices: list[Slice]
    """In order. None overlaps another, and a mark has no length."""
    is_worker: bool = False


def rows(loop: Loop, rank: int | None) -> list[Row]:
    """The loop's own row first, then each stage's and its workers'."""
    runs = [run for run in loop.runs if run.rank == rank]
    spans = [Spans.from_text(run.spans) for run in runs]
    known = {run.run for run in runs}
    outermost = [(run, each) for run, each in zip(runs, spans, strict=True) if run.inside not in known]
    found = [Row(f"Loop {loop_name(loop)}".removesuffix(" untagged"), list(_of_loop(outermost)))]
    for run, each in zip(runs, spans, strict=True):
        for stage in (stage for stage in run.stages if stage.name in each.tasks):
            found += _of_stage(
                stage, each.tasks[stage.name], f"{run.tag}: " * (len(runs) > 1 and bool(run.tag))
            )
    return found


def _of_loop(loaders: list[tuple[RunStats, Spans]]) -> Iterator[Slice]:
    waits = sorted(
        (wait.start, wait.stop, wait.what, place, wait.number)
        for place, (_, spans) in enumerate(loaders)
        for wait in spans.waits
    )
    kept, reached = {(place, number) for *_, place, number in waits}, 0.0
    for (start, stop, what, place, number), following in zip(waits, [*waits[1:], None], strict=True):
        run, spans = loaders[place]
        name = ("stall" if number in spans.stalls and what == "batch" else _WAITS[what]) + f" {run.tag}" * (
            len(loaders) > 1
        )
        yield Slice(max(start, reached), reached := max(stop, reached), WAIT, name)
        if what == "batch" and following and (place, number + 1) in kept and following[0] > reached:
            yield Slice(reached, reached := following[0], STEP, "passing on" if run.fed else "step")


def _of_stage(stage: StageStats, tasks: list[Task], prefix: str) -> list[Row]:
    name = label(stage)
    marks = [Slice(call.began, call.began, MARK, f"slow: {call.what}") for call in stage.slowest] or [
        Slice(start, start, MARK, "slowest task")
        for start, _, _ in sorted(tasks, key=lambda task: -task[1])[:_MARKED]
    ]
    busy: list[Slice] = []
    for start, seconds, _ in tasks:
        if stage.workers and busy and start <= busy[-1].stop:
            busy[-1] = busy[-1]._replace(stop=max(busy[-1].stop, start + seconds))
        elif not busy or start + seconds > busy[-1].stop:
            busy.append(Slice(max(start, busy[-1].stop if busy else start), start + seconds, WORK, name))
    workers = _by_worker(tasks, name, min(stage.parallelism, _MOST_WORKERS)) if stage.workers else []
    of_workers = [Row(f"{prefix}{name} worker {number}", own, True) for number, own in enumerate(workers)]
    return [Row(prefix + name, sorted(busy + marks)), *of_workers]


def _by_worker(tasks: list[Task], name: str, count: int) -> list[list[Slice]]:
    """Each epoch may have new workers, which take the rows that have been free longest."""
    found: list[list[Slice]] = []
    row_of: dict[int, list[Slice]] = {}
    for start, seconds, worker in (task for task in tasks if task[2] != NO_WORKER):
        if worker not in row_of and len(found) < count:
            found.append(row_of.setdefault(worker, []))
        row = row_of.setdefault(worker, min(found, key=lambda row: row[-1].stop if row else 0))
        if start + seconds > (free := row[-1].stop if row else start):
            row.append(Slice(max(start, free), start + seconds, WORK, name))
    return found


def chrome_trace(snapshot: Snapshot) -> str:
    """Each rank is a process, and each row a thread. Times are microseconds from the job's first span."""
    job, events = Job(snapshot), list[dict[str, Any]]()
    ranks = sorted({run.rank for run in snapshot.runs}, key=lambda rank: -1 if rank is None else rank)
    by_rank = [[row for loop in job.loops for row in rows(loop, rank) if row.slices] for rank in ranks]
    zero = min((row.slices[0].start for own in by_rank for row in own), default=0.0)
    threads = len(ranks)
    for pid, (rank, own) in enumerate(zip(ranks, by_rank, strict=True), 1):
        events.append(_metadata("process_name", pid, 0, name="Job" if rank is None else f"Rank {rank}"))
        for row in own:
            threads += 1
            events.append(_metadata("thread_name", pid, threads, name=row.name))
            events.append(_metadata("thread_sort_index", pid, threads, sort_index=threads))
            for each in row.slices:
                start, stop = (round((time - zero) * 1e6) for time in each[:2])
                shape = {"ph": "i", "s": "t"} if each.kind == MARK else {"ph": "X", "dur": stop - start}
                events.append(
                    {"name": each.name, "cat": each.kind, "pid": pid, "tid": threads, "ts": start} | shape
                )
    return json.dumps(
        {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"zero_since_1970": zero}}
    )


def _metadata(kind: str, pid: int, tid: int, **arguments: object) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": arguments}
