"""The AUTOTUNE policy: the diagnosis's model, applied to the time since the last change."""

from raydata_stats.diagnosis import sizing
from raydata_stats.diagnosis.model import Load, Model, measured
from raydata_stats.diagnosis.runs import active, since, waiting_share, within_passes
from raydata_stats.stats.telemetry import RunStats

_SHORTEST_WINDOW = 0.4
_FEWEST_ELEMENTS = 3
_NOTICEABLE_WAIT = 0.02
_GROWTH = 4  # times, in one change
_HEADROOM = 1.15  # ordered calls never keep every worker busy
_ACTORS_PER_CORE = 8
_THREADS_PER_CORE = 32
_MOST_COROUTINES = 512  # each may hold a socket, and a process is often allowed 1,024
_RESULTS_PER_CALL = 2  # a map holds so many, however small its reorder buffer


def tune(before: RunStats, now: RunStats) -> dict[str, int]:
    """New parallel calls or buffer sizes for the autotuned stages that need them, by stage name."""
    window = within_passes(since(before, now))
    if active(window) < _SHORTEST_WINDOW or window.consumer.delivered < _FEWEST_ELEMENTS:
        return {}
    model = measured(window)
    tuned = [load for load in model.loads.values() if load.stage.autotuned]
    pools = [load for load in tuned if load.workers]
    if waiting_share(window) < _NOTICEABLE_WAIT:
        return _fewer_actors(model, pools)
    buffers = [load for load in tuned if load.stage.prefetches]
    changes = _more_calls(window, model, pools) | _larger_buffers(window, model, buffers)
    return changes if changes or sizing.burst_source(window, model) else _fewer_actors(model, pools)


def _more_calls(window: RunStats, model: Model, pools: list[Load]) -> dict[str, int]:
    actors = sum(load.parallelism for load in model.loads.values() if load.workers == "actors")
    spare = (sizing.most_actors(window) - actors) // max(sum(load.workers == "actors" for load in pools), 1)
    ceilings = {}
    for load in pools:
        if load.workers == "actors":
            most = min(_ACTORS_PER_CORE * window.cores, load.parallelism + spare)
            most = min(most, load.stage.most_workers or most)
        else:
            is_async = load.workers == "coroutines"
            most = _MOST_COROUTINES if is_async else _THREADS_PER_CORE * window.machine_cores
            results = sizing.affordable_buffer(load, sizing.memory_budget(window) / len(pools))
            most = min(most, results // _RESULTS_PER_CALL)
        ceilings[load.stage.name] = max(min(int(most), _GROWTH * load.parallelism), load.parallelism)
    needed = sizing.fewest_calls(model, ceilings, _HEADROOM)
    return {name: calls for name, calls in needed.items() if calls > model.loads[name].parallelism}


def _larger_buffers(window: RunStats, model: Model, buffers: list[Load]) -> dict[str, int]:
    if not buffers or not sizing.burst_source(window, model):
        return {}
    budget = sizing.memory_budget(window) / len(buffers)
    changes = {}
    for load in buffers:
        wanted = min(2 * sizing.bridging_buffer(window, model, load), sizing.affordable_buffer(load, budget))
        if wanted > load.stage.capacity:
            changes[load.stage.name] = min(wanted, _GROWTH * max(load.stage.capacity, 1))
    return changes


def _fewer_actors(model: Model, pools: list[Load]) -> dict[str, int]:
    """Gives back worker actors, keeping twice the need, once three in four of them are idle."""
    actors = {load.stage.name: load.parallelism for load in pools if load.workers == "actors"}
    needed = sizing.fewest_calls(model, actors, _HEADROOM)
    return {name: 2 * calls for name, calls in needed.items() if 4 * calls <= actors[name]}
