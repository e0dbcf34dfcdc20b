"""The changes that a verdict recommends, in words."""

from dataclasses import dataclass, field
from typing import Any

from raydata_stats.diagnosis.advice import Change, NextLimit, Remedy
from raydata_stats.diagnosis.runs import label
from raydata_stats.diagnosis.verdict import Verdict
from raydata_stats.report.formatting import counted, size, times
from raydata_stats.stats.traits import Trait


@dataclass(frozen=True)
class Advice:
    """One change, and how many times faster the job should go with it."""

    stage: str | None
    """The stage to change or to add something after. None for the whole pipeline or DataLoader."""
    setting: str
    """An argument's name, `placement`, the method to add (`prefetch`, `cache`), `iterator` or `shards`."""
    value: int | str
    predicted_speedup: float
    workers: str | None = None
    """With `num_parallel_calls`, the `workers` to pass as well, where the default would not do."""
    tags: tuple[str, ...] = ()
    """The loaders to change."""
    also: dict[str, Any] = field(default_factory=dict, hash=False)
    """Other arguments of a DataLoader that the gain depends on."""
    _text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def advice_of(verdict: Verdict, change: Change) -> Advice:
    slowest, speedup = verdict.slowest.load.stage.name if verdict.slowest else "", change.predicted_speedup
    text = f"Try {_action(change, slowest)}: about {times(speedup)} faster{_qualification(change)}."
    if change.remedy is not Remedy.KEEP_WORKERS:
        text += f" {_next_limit(change.next_limit, slowest, verdict.pacesetter.cores)}"
    stage = label(change.stage) if change.stage else None
    return Advice(
        stage, change.setting, change.value, speedup, change.workers, change.tags, change.also, text
    )


def _action(change: Change, slowest: str) -> str:
    also = "".join(f", {name}={value}" for name, value in change.also.items())
    loaders = "the DataLoader" if len(change.tags) < 2 else f"each of the {len(change.tags)} DataLoaders"
    match change.setting:
        case "num_workers" | "persistent_workers" | "prefetch_factor":
            return f"{change.setting}={change.value}{also} on {loaders}"
        case "iterator":
            return f"calling iter() on {loaders} once, before the loop{also.replace(', ', ', with ')}"
        case "reorder_buffer_bytes":
            return f"options.{change.setting} = {change.value:_}"
        case "shards":
            return f"splitting the data into {change.value} equal shards, one for each worker"
    if change.stage is None:
        with_actors = ', with workers="actors" there' if change.remedy is Remedy.AVOID_GIL else ""
        return f'options.{change.setting} = "{change.value}"{with_actors}'
    match change.setting:
        case "cache":
            return f".cache() after {label(change.stage)}"
        case "prefetch":
            return f".prefetch({change.value}) at the end"
        case "workers":
            return f'workers="{change.value}" there'
    workers = f', workers="{change.workers}"' if change.workers else ""
    place = "there" if change.stage.name == slowest else f"on {label(change.stage)}"
    return f"{change.setting}={change.value}{workers} {place}"


def _qualification(change: Change) -> str:
    """Why the change helps, or on what condition."""
    match change.remedy:
        case Remedy.MORE_CALLS:
            return "".join(f", {condition}" for condition in _conditions(change))
        case Remedy.AVOID_GIL:
            return ", as its threads take turns holding the GIL"
        case Remedy.SAVE_HANDOFFS:
            return ", as it saves the hand-offs between stages"
        case Remedy.OVERLAP_LOOP:
            return ", as the pipeline then works while the loop does"
        case Remedy.BRIDGE_BURSTS:
            return f", as {size(change.memory)} of buffer then bridges the bursts"
        case Remedy.HOLD_MORE_RESULTS:
            return f", as the workers then go on during slow calls, holding up to {size(change.memory)}"
        case Remedy.MORE_PREFETCH:
            return f", as workers can then get further ahead, for up to {size(change.memory)} of batches"
        case Remedy.MORE_WORKERS | Remedy.KEEP_ITERATOR | Remedy.MORE_SHARDS:
            return ""
        case Remedy.MORE_WORKERS_EACH_ITS_PART:
            return ", if the dataset gives each worker only its part (see get_worker_info)"
        case Remedy.KEEP_WORKERS:
            return ", as no workers are then started for each epoch"
        case Remedy.CACHE:
            return (
                f" from the second epoch on, for {size(change.memory)} of memory, "
                "if nothing before it is random"
            )


def _conditions(change: Change) -> list[str]:
    conditions, traits = [], change.stage.traits if change.stage else []
    if change.adds_threads:
        conditions.append(
            "if the function is thread-safe" + " and releases the GIL" * change.assumes_gil_released
        )
    elif change.assumes_gil_released:
        conditions.append("if the function releases the GIL")
    if change.together_with:
        conditions.append(f"together with the change to {' and '.join(map(label, change.together_with))}")
    if Trait.PARALLEL_READS in traits:
        conditions.append(f"given {change.value} files or more (their records then alternate)")
    elif Trait.PARALLEL_DATASETS in traits:
        conditions.append(f"given a cycle_length of {change.value} or more")
    return conditions


def _next_limit(limit: NextLimit, slowest: str, cores: float) -> str:
    if limit == "cores":
        return f"The next limit is then the {counted(cores, 'core')}."
    if limit == "loop":
        return "The next limit is then the loop itself."
    if limit.name == slowest:
        return "That stage is then still the limit."
    return f"The next limit is then {label(limit)}."
