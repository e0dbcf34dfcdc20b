"""A user's function, as an operator describes it to the engine, and its results."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydata_stats.engine.data.blocks import Block, RecordBatches
from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.engine.data.failure import Failure
from raydata_stats.stats.ledger import Scope


def unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def function_name(function: Any) -> str:
    function = unwrapped(function)
    return str(getattr(function, "__name__", type(function).__name__))


def is_built(function: Any) -> bool:
    """Whether `function` is a class whose instances are to be called. `int` and `np.float32` are not."""
    kind = unwrapped(function)
    return inspect.isclass(kind) and any("__call__" in vars(base) for base in kind.__mro__)


def is_async(function: Any) -> bool:
    """Whether calling `function`, or an instance if it is a class to build, gives a coroutine."""
    function = unwrapped(function)
    kind = function if inspect.isclass(function) else type(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(kind.__call__)


@dataclass(frozen=True)
class CallSpec:
    """A function, and what its errors and entries are filed under."""

    function: Callable[..., Any]
    label: str
    scope: Scope | None
    storage: DatasetStorage | None = None
    """Where idle instances wait, if `function` is a class to build."""
    reads_records: bool = False
    """Whether `function` takes a batch of records as the `Records` block that holds them."""
    users_code: bool = True
    """False for a function of this package, which keeps no result and needs no seeding and few samples."""
    spreads: bool = True
    """Whether a tuple's parts are separate arguments."""
    in_bulk: bool = False
    """Whether `function.many(elements)` gives a block of the results of many calls, or None if it cannot."""
    for_thread: Callable[[Any], Callable[..., Any]] | None = None
    """Makes a worker thread's own copy of `function`, if threads cannot share one."""
    after_call: Callable[[list[Any]], bool] | None = None
    """Is given the results after each call, may replace the last, and returns whether to go on. Not timed."""

    def arguments(self, block: Block) -> list[Any]:
        return block.unopened() if self.reads_records and isinstance(block, RecordBatches) else block.rows()


class Mapped(NamedTuple):
    """Consecutive elements and a result for each, or a failure in the place of one item."""

    given: Block
    made: Block | Failure
