"""The `remote` workload: tar shards, decoded to 600 kB arrays on two other Ray nodes of this machine.

What limits such a pipeline is the busiest process on the loop's node, so that process's CPU time is compared.

python -m benchmarks.remote
"""

import functools
import logging
import os
import time
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster

import raydata_stats as rs
from benchmarks import inputs, ours, peers
from benchmarks.figures import machine, spread, table, target
from benchmarks.rounds import ROUNDS, heading, in_turns, ratios
from benchmarks.workloads import Pipeline, Workload, decode

REMOTE = Workload("remote", 2048, 32)
SHARE_OF_RAY_DATA = 0.5


class Pass(NamedTuple):
    megabytes_a_second: float
    cpu: dict[str, float]
    """Seconds for each GB, by process of the loop's node."""


def to_array(sample: dict[str, Any]) -> dict[str, np.ndarray]:
    return {"image": decode(sample["jpg"]).astype(np.float32)}


def our_pipeline(shards: list[str], batch: int) -> Pipeline:
    dataset = rs.TarDataset(shards, num_cpus=0.5).map(to_array, num_parallel_calls=2, num_cpus=1)
    dataset = ours.finished(dataset.batch(batch), "actors")
    return lambda: dataset


def ray_data(shards: list[str], batch: int) -> Pipeline:
    dataset = peers.quiet_ray_data().read_webdataset(shards, decoder=None).map(to_array)
    return lambda: dataset.iter_batches(batch_size=batch)


def cpu_seconds(head: Any) -> dict[tuple[int, str], float]:
    """Of the loop's process, the head's own processes and every actor there, by id and name."""
    found = {(os.getpid(), "the loop"): sum(psutil.Process().cpu_times()[:2])}
    for name, (started, *_) in head.all_processes.items():
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(started.process.pid)
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    found[process.pid, name if process is parent else "an actor"] = sum(
                        process.cpu_times()[:2]
                    )
    return found


def one_pass(pipeline: Pipeline, head: Any) -> Pass:
    before, began = cpu_seconds(head), time.perf_counter()
    gigabytes = sum(batch["image"].nbytes for batch in pipeline()) / 1e9
    seconds, busiest = time.perf_counter() - began, dict[str, float]()
    for process, total in cpu_seconds(head).items():
        used = (total - before.get(process, 0.0)) / gigabytes
        busiest[process[1]] = max(busiest.get(process[1], 0.0), used)
        busiest["all"] = busiest.get("all", 0.0) + used
    return Pass(1000 * gigabytes / seconds, busiest)


def report(passes: dict[str, list[Pass]]) -> None:
    rows, busiest = [], {}
    for system, own in passes.items():
        each = [Counter({name: cpu for name, cpu in one.cpu.items() if name != "all"}) for one in own]
        busiest[system] = [max(cpu.values()) for cpu in each]
        figures = (
            [one.cpu.get(name, 0.0) for one in own] for name in ("the loop", "raylet", "an actor", "all")
        )
        rates = spread([one.megabytes_a_second for one in own])
        rows.append([system, rates, *map(spread, figures)])
    print(
        table(["CPU s/GB", "MB/s", "The loop", "Ray's raylet", "The busiest actor", "The whole node"], *rows)
    )
    shares = ratios(busiest["raydata_stats"], busiest["Ray Data"])
    claim = f"the busiest process takes at most {SHARE_OF_RAY_DATA} of Ray Data's CPU time"
    target(claim, spread(shares), median(shares) <= SHARE_OF_RAY_DATA)


@click.command(help=__doc__)
@click.option("--rounds", default=ROUNDS, show_default=True)
@click.option("--scale", default=1.0, show_default=True, help="Multiplies the number of images.")
def main(rounds: int, scale: float) -> None:
    print(machine(), heading(rounds), sep="\n")
    workload = REMOTE.scaled(scale)
    shards = inputs.files(workload)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    cluster = Cluster()
    try:
        head = cluster.add_node(num_cpus=0, include_dashboard=False, object_store_memory=2 * 10**9)
        for _ in range(2):
            cluster.add_node(num_cpus=2, object_store_memory=2 * 10**9)
        ray.init(cluster.address, logging_level=logging.ERROR)
        systems = {"raydata_stats": our_pipeline, "Ray Data": ray_data}
        rivals = {
            name: functools.partial(one_pass, build(shards, workload.batch), head)
            for name, build in systems.items()
        }
        in_turns(rivals, 1)  # to start processes, and to touch the object stores' memory
        report(in_turns(rivals, rounds))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
