"""Checking what users pass to `Dataset`, and turning it into the fields of a node."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.engine.data.values import flatten
from raydata_stats.engine.function import function_name, is_async, is_built, unwrapped
from raydata_stats.engine.node import Node, Sharding, Workers
from raydata_stats.errors import InvalidArgumentError, whole_number
from raydata_stats.limits import MAX_ASYNC_CALLS, MAX_PARALLEL_CALLS, checked_name
from raydata_stats.options import AUTOTUNE
from raydata_stats.tensors import TensorSpec

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CALLS = os.path.join(_PACKAGE, "engine", "calls")


def common(name: str | None, function: Any = None) -> dict[str, Any]:
    """A node's name, and where its function is defined or else where it was added."""
    inner = unwrapped(function)
    for candidate in () if function is None else (inner, getattr(inner, "__call__", None)):  # noqa: B004
        code = getattr(inspect.unwrap(candidate), "__code__", None) if callable(candidate) else None
        if code is not None and not code.co_filename.startswith(_PACKAGE):
            file, line = code.co_filename, code.co_firstlineno
            break
    else:
        frame = sys._getframe(1)
        while (file := frame.f_code.co_filename).startswith(_PACKAGE) and frame.f_back is not None:
            if file.startswith(_CALLS):  # a stage has called a reader itself, so no line is the user's
                return {"name": name and checked_name("name", name), "location": ""}
            frame = frame.f_back
        line = frame.f_lineno
    return {"name": name and checked_name("name", name), "location": f"{file.rpartition(os.sep)[2]}:{line}"}


def calling(
    source: Node, function: Any, name: str | None, extra_arguments: int = 0, may_await: bool = False
) -> dict[str, Any]:
    """The fields of a node that calls `function` on the elements of `source`."""
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r}")
    if is_async(function) and not may_await:
        raise TypeError(
            f"{function_name(function)} is async, which only a map's function may be: await in a map first"
        )
    if inspect.isfunction(function) and (spec := source.spec()) is not None:
        count = (len(spec) if type(spec) is tuple else 1) + extra_arguments
        try:
            inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
        except TypeError as error:
            spread = " (a tuple's parts are separate arguments)" if type(spec) is tuple else ""
            raise TypeError(f"{function_name(function)} will be given {count}{spread}: {error}") from None
    storage = DatasetStorage() if is_built(function) else None
    return {"inputs": (source,), "function": function, "storage": storage, **common(name, function)}


def parallel_calls(name: str, value: Any, most: int = MAX_PARALLEL_CALLS) -> int:
    count = whole_number(name, value)
    if count != AUTOTUNE and not 1 <= count <= most:
        raise InvalidArgumentError(f"{name} must be AUTOTUNE or from 1 to {most}, not {count}")
    return count


def amounts(
    num_cpus: float | None, num_gpus: float | None, resources: Mapping[str, float] | None
) -> dict[str, float]:
    """The resources that are asked for, by Ray's names."""
    if num_cpus is num_gpus is resources is None:
        return {}
    asked = {name: amount for name, amount in (("CPU", num_cpus), ("GPU", num_gpus)) if amount is not None}
    asked = {**(resources or {}), **asked}
    for name, amount in asked.items():
        if not 0 <= amount < float("inf") or (amount > 1 and amount % 1):
            raise InvalidArgumentError(
                f"the amount of {name} must be a whole number or a fraction of 1, not {amount}"
            )
    return {name: float(amount) for name, amount in asked.items() if amount}


def workers_of(
    num_parallel_calls: int | None,
    workers: str = "actors",
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    resources: Mapping[str, float] | None = None,
    function: Any = None,
) -> Workers:
    """The calls of an async `function` are coroutines in the stage's own process."""
    if workers not in ("actors", "threads", "consumer"):
        raise InvalidArgumentError(f'workers is "actors", "threads" or "consumer", not {workers!r}')
    asked = amounts(num_cpus, num_gpus, resources)
    if asked and workers == "consumer":
        raise InvalidArgumentError('workers="consumer" runs in this process, and so cannot ask for resources')
    if num_parallel_calls is None:
        return Workers(1, "", asked, workers == "consumer")
    if is_async(function):
        count = parallel_calls("num_parallel_calls", num_parallel_calls, MAX_ASYNC_CALLS)
        return Workers(count, "coroutines", asked, workers == "consumer")
    count = parallel_calls("num_parallel_calls", num_parallel_calls)
    return Workers(count, "actors" if workers == "actors" else "threads", asked, workers == "consumer")


def signature(output_signature: Any) -> Any:
    if output_signature is not None and not all(
        isinstance(leaf, TensorSpec) for leaf in flatten(output_signature)[0]
    ):
        raise TypeError(f"output_signature must be made of rs.TensorSpec, not {output_signature!r}")
    return output_signature


def signature_of(types: Any, shapes: Any) -> Any:
    leaves, structure = flatten(types)
    sizes: list[Any] = [None] * len(leaves) if shapes is None else structure.flatten_up_to(shapes)
    return structure.unflatten(map(TensorSpec, sizes, leaves))


def buckets(boundaries: Any, batch_sizes: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    limits = tuple(whole_number("a bucket's boundary", each, 1) for each in boundaries)
    sizes = tuple(whole_number("a bucket's batch size", each, 1) for each in batch_sizes)
    if list(limits) != sorted(set(limits)):
        raise InvalidArgumentError(f"bucket_boundaries must increase, but are {list(limits)}")
    if len(sizes) != len(limits) + 1:
        raise InvalidArgumentError(
            f"{len(limits)} boundaries make {len(limits) + 1} buckets, but there are {len(sizes)} batch sizes"
        )
    return limits, sizes


def optional_seed(seed: Any) -> int | None:
    return None if seed is None else whole_number("seed", seed)


def sharding(shard: Any) -> Sharding:
    if isinstance(shard, str) and shard == "auto":
        return Sharding((1, 0), auto=True)
    if shard is None:
        return Sharding((1, 0), given=False)
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f'shard must be (count, index) or "auto", not {shard!r}')
    count, index = (
        whole_number("the number of shards", shard[0], 1),
        whole_number("a shard's index", shard[1], 0),
    )
    if index >= count:
        raise InvalidArgumentError(
            f"a shard's index must be below the number of shards, {count}, not {index}"
        )
    return Sharding((count, index))


def storage_options(options: Any) -> dict[str, Any] | None:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
    return dict(options) if options else None
