"""The placement group of the task or actor that iterates, as room for actors that ask for resources."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

import ray

_ROUNDING = 1e-6


class Occupant(Protocol):
    @property
    def gone(self) -> bool: ...


class CallersGroup:
    """What a group had to spare when this process first asked, and which of its actors have taken that.

    Ray's own figures lag behind actors that were just made or ended, so they are read only once.
    """

    def __init__(self, group: Any) -> None:
        self.group = group
        self._bundles: list[dict[str, float]] = group.bundle_specs
        total: Counter[str] = Counter()
        for bundle in self._bundles:
            total.update(bundle)
        total.subtract(ray.get_runtime_context().get_assigned_resources())
        self._beside_caller = dict(total)
        free = ray.available_resources()
        self._spare = {
            name: min(amount, free.get(f"{name}_group_{group.id.hex()}", 0)) for name, amount in total.items()
        }
        self._occupants: weakref.WeakKeyDictionary[Occupant, Mapping[str, float]]
        self._occupants = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def admits(self, actor: Occupant, resources: Mapping[str, float]) -> bool:
        """Counts a new actor in if there is room, or if it can only hope for room here."""
        if not any(_fits(resources, bundle) for bundle in self._bundles):
            return False
        with self._lock:
            left = Counter(self._spare)
            for occupant, held in list(self._occupants.items()):
                if not occupant.gone:
                    left.subtract(held)
            admitted = _fits(resources, left) or (
                _fits(resources, self._beside_caller) and not _fits(resources, _outside_groups())
            )
            if admitted:
                self._occupants[actor] = resources
        return admitted

    def beside_caller(self, name: str) -> float:
        """How much of a resource the group has that the caller itself does not hold."""
        return max(self._beside_caller.get(name, 0), 0)


def callers_group() -> CallersGroup | None:
    """As in Ray, a group is shared with the caller's children only if it captures them, as Tune's do."""
    group = ray.util.get_current_placement_group()
    if group is None or not ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
        return None
    return _known_group(group)


_known_group = functools.lru_cache(maxsize=16)(CallersGroup)


def _outside_groups() -> dict[str, float]:
    """The cluster's resources that no group has reserved. Ray lists a group's CPUs as CPU_group_<id>."""
    outside: dict[str, float] = {}
    for listed, amount in ray.cluster_resources().items():
        name, in_group, group = listed.partition("_group_")
        if "_" not in group:  # CPU_group_<bundle>_<id> repeats a part of the same
            outside[name] = outside.get(name, 0) + (-amount if in_group else amount)
    return outside


def _fits(resources: Mapping[str, float], room: Mapping[str, float]) -> bool:
    return all(need <= room.get(name, 0) + _ROUNDING for name, need in resources.items())
