"""Reading the state files of earlier releases. No other code knows of their formats."""

import json
from typing import Any

from raydata_stats.aggregation.protocol import to_text
from raydata_stats.stats.traits import Trait

# The first release saved only a stage's kind, and neither saved that a stage batches.
_KINDS = {
    Trait.PREFETCHES: ("Prefetch",),
    Trait.RUNS_DOWNSTREAM: ("Prefetch", "Indices"),
    Trait.PARALLEL_CALLS: ("Map", "ParallelMap", "MapAndBatch", "RandomMap", "ParseExample", "Source"),
    Trait.PARALLEL_READS: ("TFRecord", "TextLine", "Csv", "JsonLines", "Parquet"),
    Trait.PARALLEL_DATASETS: ("Interleave", "ParallelInterleaveV2"),
    Trait.SHUFFLES: ("Shuffle",),
    Trait.FILTERS: ("Filter",),
    Trait.CACHES: ("Cache",),
    Trait.UNCACHEABLE: ("Shuffle", "RandomMap", "Repeat"),
}
_BATCHING_KINDS = ("Batch", "PaddedBatch", "MapAndBatch", "BucketBySequenceLength", "Collate")


def upgraded(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 1 has one run for each tag and rank, where format 2 has a list of them."""
    if version == 1:
        for _, _, totals in state["shares"]:
            totals["run"] = totals["run"] and to_text([_run_of_format_1(json.loads(totals["run"]))])
    return state


def _run_of_format_1(run: dict[str, Any]) -> dict[str, Any]:
    for stage in run["stages"]:
        traits = stage.setdefault(
            "traits", [trait for trait, kinds in _KINDS.items() if stage["kind"] in kinds]
        )
        traits += [Trait.BATCHES] * (stage["kind"] in _BATCHING_KINDS)
    loop = run["consumer"]  # it counts the first element of every pass as start-up
    loop["untimed"] = min(bool(loop["warmup"]) * loop.get("passes", 1), loop["delivered"])
    run["points"] = run["series"]
    if run["placement"] == "dataloader":
        workers = [stage["parallelism"] for stage in run["stages"] if stage["workers"]]
        run["settings"] = {
            "num_workers": max(workers, default=0),
            "persistent_workers": run["persistent_workers"],
            "iterable": run["iterable_dataset"],
        }
    return run
