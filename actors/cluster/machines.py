"""The machines that a run can use, and where its actors should go."""

import socket
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raydata_stats.actors.cluster.placement_group import CallersGroup, Occupant, callers_group
from raydata_stats.actors.cluster.ray_internals import free_resources
from raydata_stats.actors.cluster.start import ray_session

# Without JAX_PLATFORMS, JAX takes a TPU, or raises because its CUDA plugin finds no device.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
# By default JAX and TensorFlow reserve most of a GPU's memory as soon as they first use it.
_NO_RESERVING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_REFRESH_SECONDS, _REFRESH_SECONDS_PER_NODE = 2.0, 0.2  # every rank asks the head for the whole list


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def machine_name() -> str:
    node = f" ({node_id()[:8]})" if ray_session() else ""
    return socket.gethostname() + node


class ResourceSpec(NamedTuple):
    """What an actor is created with. Any idle actor of the same spec will do."""

    resources: tuple[tuple[str, float], ...] = ()
    node: str = ""
    """The node that is preferred for an actor that asks for no resources."""
    group: CallersGroup | None = None
    """The placement group that is preferred for an actor that asks for resources."""
    hide_gpus: bool = False

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that keep the actor off the trainer's GPU memory."""
        return _NO_RESERVING | (_NO_GPUS if self.hide_gpus else {})

    def grants_the_same(self, other: "ResourceSpec") -> bool:
        """Whether a function has the same resources and GPUs under both specs, on whatever node."""
        return (self.resources, self.hide_gpus) == (other.resources, other.hide_gpus)

    def ray_options(self, actor: Occupant) -> dict[str, Any]:
        """The options to create `actor` with. An actor that is put in the group counts against the group."""
        resources = dict(self.resources)
        options: dict[str, Any] = {}
        if self.group and self.group.admits(actor, dict(resources)):
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
                self.group.group, placement_group_capture_child_tasks=True
            )
        else:
            strategy = NodeAffinitySchedulingStrategy(self.node, soft=True) if self.node else "SPREAD"
            # Ray puts an actor that asks for nothing on a random node, whatever its affinity.
            options |= {"scheduling_strategy": strategy, "memory": 1}
        cpus, gpus = resources.pop("CPU", 0), resources.pop("GPU", 0)
        return options | {"num_cpus": cpus, "num_gpus": gpus, "resources": resources}

    def __str__(self) -> str:
        return ", ".join(f"{amount:g} {name}" for name, amount in self.resources)


class Cluster:
    """The cluster's nodes as they were at the last `refresh`."""

    def __init__(self, hide_gpus: bool = False) -> None:
        self._here = node_id()
        self._hide_gpus = hide_gpus
        self._group = callers_group()  # Ray tells only the thread that runs the caller's task
        self.refresh()

    def refresh(self) -> None:
        self._nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self.cores = float(sum(resources.get("CPU", 0) for resources in self._nodes.values()))
        self._free: list[dict[str, float]] | None = None
        self._stale_at = time.monotonic() + max(
            _REFRESH_SECONDS, _REFRESH_SECONDS_PER_NODE * len(self._nodes)
        )

    @property
    def is_stale(self) -> bool:
        return time.monotonic() > self._stale_at

    def room_for(self, resources: Mapping[str, float]) -> int:
        """How many actors with these resources would fit if nothing else ran."""
        return sum(_room(has, resources) for has in self._nodes.values())

    def has_free(self, resources: Mapping[str, float]) -> bool:
        """Whether one more actor with these resources would fit beside those that run."""
        free = self._free = free_resources() if self._free is None else self._free
        return any(_room(has, resources) for has in free)

    def memory_for(self, asked: list[Mapping[str, float]], available_here: float) -> float:
        """The bytes on the nodes that can take a worker with any of these resources."""
        if not self.cores and not all(asked):
            return available_here
        return sum(
            available_here if node == self._here else has.get("memory", 0)
            for node, has in self._nodes.items()
            if any(_room(has, resources or {"CPU": 1}) for resources in asked)
        )

    def near(self, resources: Mapping[str, float]) -> ResourceSpec:
        """The spec for a stage, which stays beside its neighbours and the consumer."""
        hide_gpus = self._hide_gpus and not resources.get("GPU")
        if not resources:
            return ResourceSpec(node=self._here, hide_gpus=hide_gpus)
        return ResourceSpec(tuple(sorted(resources.items())), group=self._group, hide_gpus=hide_gpus)

    def spread(self, resources: Mapping[str, float], workers: Counter[str]) -> ResourceSpec:
        """The spec for one more worker, given how many `workers` each node has.

        Workers go round the nodes that have cores, from the consumer's node on, until each core has a worker.
        A node that has just joined is thus filled first.
        """
        cores = {node: int(has["CPU"]) for node, has in self._nodes.items() if has.get("CPU", 0) >= 1}
        if resources or not cores:
            return self.near(resources)
        node = min(cores, key=lambda node: (divmod(workers[node], cores[node]), node < self._here, node))
        return self.near({})._replace(node=node)


def _room(has: Mapping[str, float], resources: Mapping[str, float]) -> int:
    return int(min(has.get(name, 0) / need for name, need in resources.items()) + 1e-6)


def shortage(spec: ResourceSpec) -> str:
    """Why an actor with this spec has not started."""
    if not spec.resources:
        return "its actor is still starting"
    total, free = ray.cluster_resources(), ray.available_resources()
    there = ", ".join(
        f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name, _ in spec.resources
    )
    reason = f"each of its actors needs {spec} on one node, and the cluster has {there}"
    if spec.group:
        spare = ", ".join(f"{spec.group.beside_caller(name):g} {name}" for name, _ in spec.resources)
        return f"{reason}. The caller's placement group has {spare} beside the caller's own"
    return reason
