"""How soon a new process, with no Ray running, gets its first element.

Both sides are timed from before their imports, so this module imports neither Ray nor raydata_stats.
"""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.figures import spread, target
from benchmarks.isolation import Isolated
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import in_turns, ratios

_ACTORS = 6  # as many as five nodes and an aggregator


def _first_element(placement: str) -> float:
    began = time.perf_counter()
    import raydata_stats as rs
    from benchmarks import ours

    # Lambdas, as in a script, so that the actors have no module of the benchmarks to import.
    dataset = rs.Dataset.range(10_000).map(lambda x: x * 3 + 1).filter(lambda x: x % 2 == 0).batch(32)
    with iter(ours.finished(dataset, placement)) as iterator:
        next(iterator)
        return time.perf_counter() - began


def _bare_ray() -> float:
    began = time.perf_counter()
    import ray
    from ray._private.node import Node

    class Empty:
        def ready(self) -> None:
            pass

    # Ours starts Ray without its API server, which would slow down only this side.
    Node.start_api_server = lambda *_, **__: None
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    actor_class: Any = ray.remote(num_cpus=0)(Empty)
    actors = [actor_class.remote() for _ in range(_ACTORS)]
    ray.get([actor.ready.remote() for actor in actors])
    return time.perf_counter() - began


def _in_a_new_process(function: Callable[..., float], *arguments: Any) -> float:
    with Isolated() as process:
        return process.call(function, *arguments)


def run(settings: Settings) -> None:
    turns = {
        "ours": partial(_in_a_new_process, _first_element, settings.placement),
        "bare": partial(_in_a_new_process, _bare_ray),
    }
    mine, bare = in_turns(turns, settings.rounds).values()
    claim = f"{settings.placement}, a cold first element no later than bare Ray has six empty actors"
    found = f"{spread(ratios(mine, bare))}; {spread(mine)} s against {spread(bare)} s"
    target(claim, found, median(ratios(mine, bare)) <= 1)
