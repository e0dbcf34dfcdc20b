"""How soon the first element comes when the actors are already running."""

import time
from functools import cache, partial
from statistics import median

from ray._private import state

import raydata_stats as rs
from benchmarks import ours, peers
from benchmarks.figures import spread, target
from benchmarks.isolation import Isolated
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import drain, in_turns, ratios
from benchmarks.workloads import even, triple

_INPUT = 10_000


@cache
def _five_nodes(placement: str) -> rs.Dataset:
    return ours.finished(rs.Dataset.range(_INPUT).map(triple).filter(even).batch(32), placement)


def _milliseconds_to_first(system: str) -> float:
    if system == "ray-data":
        data = peers.quiet_ray_data().range(_INPUT).map(lambda row: {"id": triple(row["id"])})
        batches = data.filter(lambda row: even(row["id"])).iter_batches(batch_size=32, prefetch_batches=2)
    else:
        batches = _five_nodes(system)
    drain(batches)
    began = time.perf_counter()
    iterator = iter(batches)
    next(iterator)
    seconds = time.perf_counter() - began
    drain(iterator)
    return 1e3 * seconds


def _actors_after_an_epoch(placement: str) -> set[str]:
    """Every actor that this Ray has had."""
    drain(_five_nodes(placement))
    return set(state.actors())


def run(settings: Settings) -> None:
    placement = settings.placement
    with Isolated() as here, Isolated() as peer:
        before, after = (here.call(_actors_after_an_epoch, placement) for _ in range(2))
        found = f"{len(after - before)} new, after {len(before)} in the first"
        target(f"{placement}, a second epoch starts no actor", found, after == before)
        systems = {placement: here, "ray-data": peer}
        turns = {name: partial(each.call, _milliseconds_to_first, name) for name, each in systems.items()}
        mine, theirs = in_turns(turns, settings.rounds).values()
    sooner = ratios(theirs, mine)
    found = f"{spread(sooner)}; {spread(mine)} ms against {spread(theirs)} ms"
    target(f"{placement}, the first element 5x sooner than from Ray Data", found, median(sooner) >= 5)
