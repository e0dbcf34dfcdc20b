"""Telemetry written by hand. Costs are in milliseconds for each element that the stage puts out."""

import numpy as np

from raydata_stats.report.diagnosis import diagnose
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import ConsumerStats, RunStats, StageStats, TimelinePoint
from raydata_stats.stats.traits import Trait

HOSTILE = '</text></td></title><script>document.title="ran"</script><img src=x> [bold red]\x1b[2J\n"\\'
KINDS = {
    Trait.PREFETCHES: ("Prefetch",),
    Trait.RUNS_DOWNSTREAM: ("Prefetch",),
    Trait.PARALLEL_CALLS: ("Map", "ParallelMap", "MapAndBatch", "RandomMap", "Source"),
    Trait.PARALLEL_READS: ("TFRecord", "TextLine"),
    Trait.PARALLEL_DATASETS: ("Interleave", "ParallelInterleaveV2"),
    Trait.SHUFFLES: ("Shuffle",),
    Trait.BATCHES: ("Batch", "Collate"),
    Trait.FILTERS: ("Filter",),
    Trait.CACHES: ("Cache",),
    Trait.UNCACHEABLE: ("Shuffle", "RandomMap", "Repeat"),
}


def stage(name, *, out=1000, cpu=0.0, sleep=0.0, handoff=0.0, size=8, takes=None, **fields):
    """`takes` is how many items it used from the stage before it. The traits are those of its kind."""
    each = (cpu + sleep) / 1e3
    described = {
        "kind": name.split("/")[-1].split("_")[0],
        "label": name,
        "process": name,
        "passes": 1,
        "elements_in": out if takes is None else takes,
        "elements_out": out,
        "bytes_out": out * size,
        "work": out * each,
        "cpu": out * cpu / 1e3,
        "handoff": out * handoff / 1e3,
        "process_cpu": out * (cpu + handoff) / 1e3,
        "own_time": Histogram(np.full(min(out, 1000), each)),
    }
    described |= fields
    traits = sorted(trait.value for trait, kinds in KINDS.items() if described["kind"] in kinds)
    return StageStats(name, **{"traits": traits} | described)


def prefetch(capacity=2, **fields):
    return stage("Prefetch", capacity=capacity, process="consumer", **fields)


def run(*stages, wait, step=0.0, delivered=1000, placement="actors", cores=8, **fields):
    """Chains the stages in order. The loop waits `wait` and steps `step` ms for each element."""
    last = {}
    for each in stages:
        if each.parent in last and not each.inputs:
            each.inputs, each.used = [last[each.parent]], {last[each.parent]: each.elements_in} | each.used
        last[each.parent] = each.name
        if placement != "actors" and (placement == "local" or not each.prefetches):
            each.process = "consumer" if placement == "local" else "actor"
    waiting, stepping = delivered * wait / 1e3, delivered * step / 1e3
    consumer = ConsumerStats(
        startup=1,
        waiting=waiting,
        stepping=stepping,
        delivered=delivered,
        waits=Histogram(np.full(min(delivered, 1000), wait / 1e3)),
        steps=Histogram(np.full(min(delivered, 1000), step / 1e3)),
    )
    points = [
        TimelinePoint(
            1 + (waiting + stepping) * x, int(delivered * x), waiting * x, stepping * x, {"Prefetch": 0.5}
        )
        for x in (0.25, 0.5, 0.75, 1)
    ]
    described = {"placement": placement, "cores": cores, "machine_cores": cores, "memory": 16 * 10**9}
    return RunStats("id", consumer=consumer, stages=list(stages), points=points, **described | fields)


def slow_map(wait=16.0, step=4.0, **fields):
    """A map of 20 ms of CPU time, after a source of 2 ms."""
    decode = stage("Map", cpu=20, label="Map(decode)", location="train.py:41")
    return run(stage("TFRecord", sleep=2), decode, prefetch(), wait=wait, step=step, **fields)


def bursty(*after, **fields):
    """A source that takes 1 ms an element, but 300 ms for one in a hundred, before a 5 ms step."""
    source = stage("Generator", sleep=4, own_time=Histogram([0.001] * 990 + [0.301] * 10), size=1000)
    stats = run(source, *after, wait=2.8, step=5, **fields)
    stats.consumer.waits = Histogram([0.0] * 990 + [0.28] * 10)
    return stats


def hostile_snapshot():
    named = stage(HOSTILE, kind="Map", cpu=20, location=HOSTILE, node=HOSTILE, restarts=1)
    runs = [run(stage("Range", node="a"), named, wait=20, tag=HOSTILE), slow_map(wait=1, step=20)]
    runs[0].points[0].fill[HOSTILE] = 1
    recorded = {HOSTILE: Histogram([1, 2, 3])}, {HOSTILE: 1.5}, {HOSTILE: {HOSTILE: 2}}
    return Snapshot(*recorded, runs=runs, tags=[HOSTILE, ""], gaps=[HOSTILE])


def judged(*runs, **fields):
    return diagnose(Snapshot(runs=list(runs), **fields))
