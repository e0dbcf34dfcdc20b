"""The changes worth making to a PyTorch DataLoader, whose workers each fetch and collate whole batches."""

from collections.abc import Iterator

from raydata_stats.diagnosis.advice import WORTHWHILE, Change, NextLimit, Remedy
from raydata_stats.diagnosis.model import USABLE_CORES, Model, observed_period
from raydata_stats.diagnosis.runs import active
from raydata_stats.diagnosis.sizing import NEAR_ENOUGH
from raydata_stats.stats.telemetry import RunStats

_BATCH_SECONDS = 5e-4  # CPU time to pass a batch from a worker, on each side
_BYTES_PER_SECOND = 1.5e9  # into shared memory


def explains_the_wait(run: RunStats, model: Model) -> bool:
    """Else the time goes to the sampler, to passing batches between processes, or to pinning them."""
    busy = sum(load.stage.work / model.concurrency(name) for name, load in model.loads.items())
    return busy > 0.3 * run.consumer.waiting


def more_workers(run: RunStats, model: Model, ranks: int) -> Iterator[Change]:
    loads = list(model.loads.values())
    now = loads[0].parallelism if loads[0].workers else 0
    own, cpu = sum(load.own for load in loads), sum(load.cpu for load in loads)
    passing = (
        sum(load.overhead for load in loads) or _BATCH_SECONDS + loads[-1].element_bytes / _BYTES_PER_SECOND
    )
    receiving = 0.0 if now else _BATCH_SECONDS
    # Threads that a step leaves spinning would give way to workers.
    loop_cpu = min(model.loop_cpu, model.step * model.machine_cores + _BATCH_SECONDS * bool(now)) + receiving
    cores = max(run.machine_cores / ranks * USABLE_CORES, (cpu + loop_cpu) / observed_period(run))

    def limits(workers: int) -> dict[str, float]:
        return {
            "loop": model.step + receiving,
            "stage": (own + passing) / workers,
            "cores": (cpu + passing + loop_cpu) / cores,
        }

    def period(workers: int) -> float:
        return max(limits(workers).values())

    most = max(4 * int(run.machine_cores), 16, 2 * now)
    if most <= now:
        return
    workers = next(count for count in range(now + 1, most + 1) if period(count) <= period(most) * NEAR_ENOUGH)
    speedup = (min(period(now), observed_period(run)) if now else observed_period(run)) / period(workers)
    limit = max(limits(workers).items(), key=lambda item: item[1])[0]
    slowest = max(loads, key=lambda load: load.own).stage
    next_limit: NextLimit = "loop" if limit == "loop" else "cores" if limit == "cores" else slowest
    if speedup >= WORTHWHILE:
        remedy = Remedy.MORE_WORKERS_EACH_ITS_PART if run.iterable_dataset else Remedy.MORE_WORKERS
        yield Change(remedy, None, "num_workers", workers, speedup, next_limit)


def lasting_workers(run: RunStats, model: Model) -> Iterator[Change]:
    """Starting and ending workers is no part of the waiting share, so this may pay in any run."""
    loads, loop = list(model.loads.values()), run.consumer
    if loads[0].workers and not run.persistent_workers and loop.delivered:
        first_batches = loop.passes * sum(load.own for load in loads)
        whole = loop.startup + loop.warmup + active(run)
        if (
            run.length > 0 and loop.delivered < run.length * loop.passes
        ):  # the rest of the epoch is still to come
            whole += (run.length * loop.passes - loop.delivered) * observed_period(run)
        speedup = whole / (whole - max(loop.startup + loop.warmup - first_batches, 0.0))
        if speedup >= WORTHWHILE and (run.finished or run.length > 0):
            yield Change(Remedy.KEEP_WORKERS, None, "persistent_workers", True, speedup, "loop")
