"""How a map that waits scales from 1 to 16 workers, over the four worker nodes of a Ray on this machine.

python -m benchmarks.scaling
"""

import logging
import os
import time
from statistics import median
from typing import Any

import click
import ray
from ray.cluster_utils import Cluster

import raydata_stats as rs
from benchmarks.figures import machine, spread, target
from benchmarks.remote import cpu_seconds

NODES = 4
WORKERS = (1, 2, 4, 8, 16)
SHARE_OF_LINEAR = 0.85
WARMUP_SECONDS = 1.5


def measure(
    workers: int, wait: float, seconds: float, rounds: int, head: Any
) -> tuple[list[float], int, float]:
    """Elements a second in each round, the number of nodes that made them, and the stage's CPU time for each.

    A call that waits 50 ms is a task of its own, and the map's stage is the busiest actor of the head.
    """

    def download(_: int) -> str:
        time.sleep(wait)
        return ray.get_runtime_context().get_node_id()

    options = rs.Options()
    options.startup_timeout = 300
    dataset = rs.Dataset.range(10**12).map(download, num_parallel_calls=workers).with_options(options)
    stats, rates, nodes = rs.StatsAggregator(), [], set()
    with iter(dataset) as iterator:
        stats.subscribe(iterator)
        next(iterator)
        while sum(sum(stage.worker_nodes.values()) for stage in stats.snapshot().stages) < workers:
            time.sleep(0.2)
        before, total = cpu_seconds(head), 0
        for duration in (WARMUP_SECONDS, *[seconds] * rounds):
            began, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < duration:
                nodes.add(next(iterator))
                count += 1
            rates.append(count / elapsed)
            total += count
        after = cpu_seconds(head)
    cpu = max(after[process] - before.get(process, 0.0) for process in after if process[1] == "an actor")
    return rates[1:], len(nodes), cpu / total


@click.command(help=__doc__)
@click.option("--wait", default=0.05, show_default=True, help="Seconds that each call waits.")
@click.option("--seconds", default=3.0, show_default=True, help="The length of a round.")
@click.option("--rounds", default=3, show_default=True)
def main(wait: float, seconds: float, rounds: int) -> None:
    print(machine())
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    cluster = Cluster()
    try:
        head = cluster.add_node(num_cpus=0, include_dashboard=False)
        for _ in range(NODES):
            cluster.add_node(num_cpus=1)
        ray.init(cluster.address, logging_level=logging.ERROR)
        one = share = 0.0
        for workers in WORKERS:
            rates, nodes, cpu = measure(workers, wait, seconds, rounds, head)
            one = one or median(rates)
            share = median(rates) / (one * workers)
            print(
                f"{workers:2} workers on {nodes} nodes: {spread(rates)}/s, {share:.2f} of linear, "
                f"{1000 * cpu:.2f} ms of the stage's CPU time for each",
                flush=True,
            )
        claim = f"{WORKERS[-1]} workers reach {SHARE_OF_LINEAR} of linear"
        target(claim, f"{share:.2f}", share >= SHARE_OF_LINEAR)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
