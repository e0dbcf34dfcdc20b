"""How many parallel calls and how large a buffer are worth having. Advice and AUTOTUNE share this."""

import math

from raydata_stats.diagnosis.model import Load, Model, observed_period
from raydata_stats.limits import ACTOR_BYTES, MAX_ASYNC_CALLS, MAX_PARALLEL_CALLS
from raydata_stats.stats.telemetry import RunStats

_MEMORY_SHARE = 0.25
_ASSUMED_MEMORY = 4e9
NEAR_ENOUGH = 1.04


def memory_budget(run: RunStats) -> float:
    """The bytes that buffers and workers may take on one machine."""
    return _MEMORY_SHARE * (run.memory or _ASSUMED_MEMORY)


def most_actors(run: RunStats) -> int:
    """How many worker actors fit in the budget, taking a cluster's machines to be like the consumer's."""
    return int(memory_budget(run) * max(run.cores / run.machine_cores, 1) / ACTOR_BYTES)


def fewest_calls(model: Model, ceilings: dict[str, int], headroom: float = 1.0) -> dict[str, int]:
    """For some parallel stages, the fewest calls that are nearly as fast as their ceilings would be."""
    for name, ceiling in ceilings.items():
        load = model.loads[name]
        own = load.cpu + (load.own - load.cpu) * headroom  # only waiting gains from spare workers
        most = MAX_ASYNC_CALLS if load.workers == "coroutines" else MAX_PARALLEL_CALLS
        model = model.changed(name, parallelism=min(ceiling, most), own=own)
    target = model.period * NEAR_ENOUGH
    for name in ceilings:
        low, high = 1, model.loads[name].parallelism
        while low < high:
            middle = (low + high) // 2
            if model.changed(name, parallelism=middle).period <= target:
                high = middle
            else:
                low = middle + 1
        model = model.changed(name, parallelism=high)
    return {name: model.loads[name].parallelism for name in ceilings}


def burst_source(run: RunStats, model: Model) -> Load | None:
    """The stage whose occasional slow elements hold the loop up, although it could keep pace on average."""
    if model.period > 0.87 * observed_period(run) or model.step < 0.25 * model.period:
        return None
    stalls = [
        load
        for load in model.loads.values()
        if not load.stage.prefetches
        and load.stage.own_time.max > max(2 * model.period, 2 * load.stage.own_time.mean)
        and not _bridges_itself(model, load)
    ]
    return max(stalls, key=lambda load: load.stage.own_time.sum_squares, default=None)


def _bridges_itself(model: Model, load: Load) -> bool:
    """Whether other workers go on during the stage's slow calls, so that a second buffer would add little."""
    parallel = load if load.workers else model.loads.get(load.stage.parent, load)
    return parallel.stage.reorder_elements > reordered_elements(model, parallel) / 2


def reordered_elements(model: Model, load: Load) -> float:
    """How many results a parallel stage makes during its slowest call, at the model's pace."""
    stages = [
        load.stage,
        *(each.stage for each in model.loads.values() if each.stage.parent == load.stage.name),
    ]
    return max(0.0, *(stage.own_time.max for stage in stages)) / model.period * load.outputs


def bridging_buffer(run: RunStats, model: Model, load: Load) -> int:
    """How many of a stage's elements the loop gets through during its longest wait."""
    return math.ceil(1.25 * max(run.consumer.waits.max, 0.0) / model.period * load.outputs)


def affordable_buffer(load: Load, budget: float) -> int:
    return int(budget / (load.element_bytes + 100))  # a Python object's own size, roughly
