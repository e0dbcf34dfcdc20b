"""A job that records under a name, so that others can read its statistics after it has exited.

python examples/cluster_job.py
ray job submit --working-dir examples -- python cluster_job.py --workers 16
"""

import argparse
import socket
import time
from collections import Counter

import raydata_stats as rs


def download(index: int) -> tuple[int, str]:
    time.sleep(0.02)  # stands for a request to an object store
    return index, socket.gethostname()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1, help="each asks for one CPU")
    workers = parser.parse_args().workers

    options = rs.Options()
    options.startup_timeout = 600  # time for the autoscaler to add nodes
    dataset = (
        rs.Dataset.range(200 * workers)
        .map(download, num_parallel_calls=workers, num_cpus=1)
        .batch(10)
        .prefetch(2)
        .apply(rs.latency_stats("wait"))
        .with_options(options)
    )

    stats = rs.StatsAggregator("downloads")
    iterator = iter(dataset)
    stats.subscribe(iterator)
    downloads = Counter(host for _, hosts in iterator for host in hosts)

    print(stats.diagnose())
    for host, count in sorted(downloads.items()):
        print(f"{count} downloads on {host}")


if __name__ == "__main__":
    main()
