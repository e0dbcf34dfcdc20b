"""Holds a Ray cluster until its input ends. It prints the address, and obeys "add NODE" or "remove NODE"."""

import sys

from ray.cluster_utils import Cluster

QUICK_TO_NOTICE = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}  # that a node has gone

cluster = Cluster()
try:
    cluster.add_node(
        num_cpus=0, resources={"head": 10}, include_dashboard=False, _system_config=QUICK_TO_NOTICE
    )
    nodes = {name: cluster.add_node(wait=False, num_cpus=2, resources={name: 10}) for name in ("a", "b")}
    cluster.wait_for_nodes(120)
    print(cluster.address, flush=True)
    for line in sys.stdin:
        action, name = line.split()
        if action == "add":
            nodes[name] = cluster.add_node(num_cpus=0, resources={name: 10, "fixed": 2, "tuned": 2})
        else:
            cluster.remove_node(nodes[name], allow_graceful=False)
        print("done", flush=True)
finally:
    cluster.shutdown()
