"""The machines that a run can use, and where its actors should go."""

import functools
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

import ray
from ray._private.utils import get_num_cpus

from raydata_stats.actors.start import ray_session


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def machine_name() -> str:
    node = f" ({node_id()[:8]})" if ray_session() else ""
    return socket.gethostname() + node


@functools.cache
def machine_cores() -> float:
    """Those that this process may use: a container's limit counts."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return float(min(allowed or 1, max(get_num_cpus(override_docker_cpu_warning=True), 1)))


class ResourceSpec(NamedTuple):
    """What an actor is created with. Any idle actor of the same spec will do."""

    resources: tuple[tuple[str, float], ...] = ()
    node: str = ""
    """Preferred, if there are no resources to decide it."""

    def __str__(self) -> str:
        return ", ".join(f"{amount:g} {name}" for name, amount in self.resources)


class Cluster:
    """The nodes as they were at one moment."""

    def __init__(self) -> None:
        self._here = node_id()
        self._nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self.cores = float(sum(resources.get("CPU", 0) for resources in self._nodes.values()))

    def room_for(self, resources: Mapping[str, float]) -> int:
        """How many actors with these resources would fit if nothing else ran."""
        fits = (
            min(has.get(name, 0) / need for name, need in resources.items()) for has in self._nodes.values()
        )
        return sum(int(count + 1e-6) for count in fits)

    def near(self, resources: Mapping[str, float]) -> ResourceSpec:
        """For a stage, which stays beside its neighbours and the consumer."""
        return ResourceSpec(tuple(sorted(resources.items())), "" if resources else self._here)

    def spread(self, resources: Mapping[str, float], number: int) -> ResourceSpec:
        """For a worker. They go round the nodes that have cores, from the consumer's on."""
        if resources or not self.cores:
            return self.near(resources)
        order = sorted(self._nodes, key=lambda node: (node < self._here, node))
        cores = [(core, node) for node in order for core in range(int(self._nodes[node].get("CPU", 0)))]
        cores.sort(key=lambda pair: pair[0])
        return ResourceSpec(node=cores[number % len(cores)][1] if cores else self._here)


def shortage(spec: ResourceSpec) -> str:
    """Why an actor with this spec has not started."""
    if not spec.resources:
        return "its actor is still starting"
    total, free = ray.cluster_resources(), ray.available_resources()
    there = ", ".join(
        f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name, _ in spec.resources
    )
    return f"each of its actors needs {spec} on one node, and the cluster has {there}"
