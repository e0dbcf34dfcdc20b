"""The placement group of the task or actor that iterates, as room for actors that ask for resources."""

import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

import ray

_ROUNDING = 1e-6
_LISTING_SECONDS = 2.0


class Occupant(Protocol):
    @property
    def gone(self) -> bool: ...


class CallersGroup:
    """What a group had to spare when this process first asked, and which actors have taken that room.

    Ray's own figures lag behind actors that were just made or ended, so the figures are read once.
    """

    def __init__(self, group: Any, captures: bool) -> None:
        """`captures` says that the caller was scheduled to have its children in the group, as Tune's are."""
        self.group, self._captures = group, captures
        self._bundles = list(map(_as_ray_counts, group.bundle_specs))
        total: Counter[str] = Counter()
        for bundle in self._bundles:
            total.update(bundle)
        total.subtract(ray.get_runtime_context().get_assigned_resources())
        self._beside_caller = dict(total)
        free = self._free_once_listed()
        self._spare_by_bundle = [
            {name: free.get(self._listed_as(name, index), 0) for name in bundle}
            for index, bundle in enumerate(self._bundles)
        ]
        self._spare = {name: min(total[name], free.get(self._listed_as(name), 0)) for name in total}
        self._occupants: weakref.WeakKeyDictionary[Occupant, Mapping[str, float]]
        self._occupants = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def _listed_as(self, resource: str, bundle: int | None = None) -> str:
        """Ray's name for a resource of one bundle, or of the whole group."""
        identity = self.group.id.hex()
        return f"{resource}_group_{identity}" if bundle is None else f"{resource}_group_{bundle}_{identity}"

    def _free_once_listed(self) -> dict[str, float]:
        """Ray's free resources, once the list shows the whole group and the caller's share.

        Each node reports about ten times a second, so a caller can start before its new group is listed.
        """
        deadline = time.monotonic() + _LISTING_SECONDS
        bundles = {
            self._listed_as(name, index): amount
            for index, bundle in enumerate(self._bundles)
            for name, amount in bundle.items()
        }
        while True:
            listed = _fits(bundles, ray.cluster_resources())
            free: dict[str, float] = ray.available_resources()
            in_group = {name: free.get(self._listed_as(name), 0) for name in self._beside_caller}
            if (listed and _fits(in_group, self._beside_caller)) or time.monotonic() > deadline:
                return free
            time.sleep(0.02)

    def admits(self, actor: Occupant, resources: Mapping[str, float]) -> bool:
        """Whether a new actor should go into the group. If so, the actor is counted in."""
        resources = _as_ray_counts(resources)
        with self._lock:
            if self._has_room(resources):
                # Without capture, the room may be meant for something else, so it is the last choice.
                admitted = self._captures or not _fits(resources, ray.available_resources())
            else:
                admitted = self._captures and self._is_only_hope(resources)
            if admitted:
                self._occupants[actor] = resources
        return admitted

    def _has_room(self, resources: Mapping[str, float]) -> bool:
        """Packs the living occupants and the new actor into the bundles, each into the first with room."""
        total, bundles = Counter(self._spare), [Counter(spare) for spare in self._spare_by_bundle]
        for held in [held for occupant, held in list(self._occupants.items()) if not occupant.gone]:
            total.subtract(held)
            next((bundle for bundle in bundles if _fits(held, bundle)), Counter()).subtract(held)
        return _fits(resources, total) and any(_fits(resources, bundle) for bundle in bundles)

    def _is_only_hope(self, resources: Mapping[str, float]) -> bool:
        """Whether the actor would fit once the group's other actors have ended, and nowhere outside."""
        return (
            any(_fits(resources, bundle) for bundle in self._bundles)
            and _fits(resources, self._beside_caller)
            and not _fits(resources, _outside_groups())
        )

    def beside_caller(self, name: str) -> float:
        """How much of a resource the group has that the caller itself does not hold."""
        return max(self._beside_caller.get(name, 0), 0)


def callers_group() -> CallersGroup | None:
    group = ray.util.get_current_placement_group()
    if group is None:
        return None
    return _known_group(group, ray.get_runtime_context().should_capture_child_tasks_in_placement_group)


_known_group = functools.lru_cache(maxsize=16)(CallersGroup)


def _outside_groups() -> dict[str, float]:
    """The cluster's resources that no group has reserved. Ray lists a group's CPUs as CPU_group_<id>."""
    outside: dict[str, float] = {}
    for listed, amount in ray.cluster_resources().items():
        name, in_group, group = listed.partition("_group_")
        if "_" not in group:  # CPU_group_<bundle>_<id> repeats a part of the same
            outside[name] = outside.get(name, 0) + (-amount if in_group else amount)
    return outside


def _as_ray_counts(resources: Mapping[str, float]) -> dict[str, float]:
    """Ray cuts amounts off after four decimals, so three thirds come to 0.9999."""
    return {name: int(amount * 10_000) / 10_000 for name, amount in resources.items()}


def _fits(resources: Mapping[str, float], room: Mapping[str, float]) -> bool:
    return all(need <= room.get(name, 0) + _ROUNDING for name, need in resources.items())
