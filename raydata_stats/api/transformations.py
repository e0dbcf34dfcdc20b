"""The functions to give to `Dataset.apply`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raydata_stats.api.aggregator import StatsAggregator
from raydata_stats.api.arguments import calling, signature, workers_of
from raydata_stats.api.dataset import Dataset
from raydata_stats.errors import InvalidArgumentError, whole_number
from raydata_stats.formats.example.features import checked_features
from raydata_stats.limits import checked_name
from raydata_stats.operators import watchers
from raydata_stats.operators.map_and_batch import MapAndBatch
from raydata_stats.operators.parse_example import ParseExample, parse_batch
from raydata_stats.plan.rewrites import REWRITES
from raydata_stats.stats.ledger import Scope

Transformation = Callable[[Dataset], Dataset]


def latency_stats(tag: str) -> Transformation:
    """Records, in the histogram `tag`, the microseconds that it took to make each element."""
    checked_name("tag", tag)
    return lambda dataset: dataset._then(watchers.LatencyStats, None, tag=tag)


def bytes_produced_stats(tag: str) -> Transformation:
    """Records, in the histogram `tag`, the bytes of each element."""
    checked_name("tag", tag)
    return lambda dataset: dataset._then(watchers.BytesProducedStats, None, tag=tag)


def set_stats_aggregator(
    aggregator: StatsAggregator, tag: str = "", counter_prefix: str = ""
) -> Transformation:
    """Sends the statistics of the stages before it to `aggregator`, with `tag` before their names."""
    if not isinstance(aggregator, StatsAggregator):
        raise TypeError(f"aggregator must be a StatsAggregator, not {aggregator!r}")
    scope = Scope(
        aggregator._address, checked_name("tag", tag), checked_name("counter_prefix", counter_prefix)
    )
    return lambda dataset: dataset._then(
        watchers.SetStatsAggregator, None, aggregator=aggregator, scope=scope
    )


def optimize(names: Iterable[str]) -> Transformation:
    """Rewrites the stages before it: "latency_all_edges", "map_and_batch_fusion"."""
    rewrites = _names(names)
    if unknown := [name for name in rewrites if name not in REWRITES]:
        raise InvalidArgumentError(f"there is no rewrite {unknown[0]!r}; there are {', '.join(REWRITES)}")
    return lambda dataset: dataset._then(watchers.Optimize, None, rewrites=rewrites)


def assert_next(kinds: Iterable[str]) -> Transformation:
    """Makes iterating fail unless these kinds of node come next, after rewriting."""
    expected = _names(kinds)
    return lambda dataset: dataset._then(watchers.AssertNext, None, kinds=expected)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(checked_name("a name", name) for name in ([names] if isinstance(names, str) else names))


def map_and_batch(
    map_func: Callable[..., Any],
    batch_size: int,
    num_parallel_batches: int | None = None,
    drop_remainder: bool = False,
    num_parallel_calls: int | None = None,
    *,
    workers: str = "actors",
    output_signature: Any = None,
    name: str | None = None,
) -> Transformation:
    """`map` and `batch` as one stage.

    `num_parallel_batches` is another name for `num_parallel_calls`, as each worker has its own process.
    """
    if num_parallel_batches is not None and num_parallel_calls is not None:
        raise InvalidArgumentError("give num_parallel_batches or num_parallel_calls, not both")
    fields = {
        "workers": workers_of(
            num_parallel_batches if num_parallel_calls is None else num_parallel_calls,
            workers,
            function=map_func,
        ),
        "batch_size": whole_number("batch_size", batch_size, 1),
        "drop_remainder": bool(drop_remainder),
        "output_signature": signature(output_signature),
    }
    return lambda dataset: Dataset(
        MapAndBatch(**fields, **calling(dataset._node, map_func, name, may_await=True))
    )


def parse_example_dataset(
    features: Mapping[str, Any],
    num_parallel_calls: int | None = 1,
    deterministic: bool | None = None,
    *,
    workers: str = "actors",
    name: str | None = None,
) -> Transformation:
    """Parses each batch of serialized Examples to a dict of arrays and `SparseTensor`s."""
    checked = checked_features(features)
    fields = {
        "features": checked,
        "function": functools.partial(parse_batch, checked),
        "workers": workers_of(None if num_parallel_calls == 1 else num_parallel_calls, workers),
    }
    return lambda dataset: dataset._then(ParseExample, name, **fields)
