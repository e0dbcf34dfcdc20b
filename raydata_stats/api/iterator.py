"""Iterating over a dataset."""

import secrets
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, Self

from raydata_stats.actors.ranks import default_rank
from raydata_stats.driver import checkpoint
from raydata_stats.driver.run import Run
from raydata_stats.driver.script_seed import next_script_seed
from raydata_stats.engine.chunk import START, Position
from raydata_stats.engine.node import Node
from raydata_stats.engine.stream import EpochContext
from raydata_stats.errors import FailedPreconditionError, OutOfRangeError, whole_number
from raydata_stats.plan.steps import compile_plan
from raydata_stats.stats.ledger import Scope


class _Dataset(Protocol):
    """What an iterator needs of its dataset."""

    _node: Node
    _tuned: dict[str, int]
    _warned: set[str]

    def _begin_epoch(self, epoch: int | None) -> int: ...


class Iterator:
    """Gives a dataset's elements. Get one from `iter(dataset)`.

    It owns actors until it ends, is closed, leaves a `with` block or is garbage collected. Threads may share
    it, and each element goes to one of them. After an element's error, iteration can go on.
    """

    def __init__(self, dataset: _Dataset, convert: Callable[[Any], Any] | None = None) -> None:
        self._dataset = dataset
        self._plan = compile_plan(dataset._node)
        self._convert = convert
        self._run: Run | None = None
        self._forget: Callable[[], Any] = lambda: None
        self._aggregator: Any = self._plan.options.experimental_stats.aggregator
        self._attachment: tuple[Scope, int | None] | None = None
        if self._aggregator is not None:
            self._attach(self._aggregator, self._plan.options.experimental_stats.prefix, default_rank())

    def initialize(self, epoch: int | None = None) -> None:
        """Starts, or starts again: at the dataset's next epoch, or at `epoch`."""
        epoch = self._dataset._begin_epoch(None if epoch is None else whole_number("epoch", epoch, 0))
        self.close()
        self._start(EpochContext(secrets.randbits(63), (epoch,), self._plan.step.facts()), START)

    def _start(self, epoch_context: EpochContext, position: Position) -> None:
        if self._plan.options.placement != "local" and not epoch_context.legacy_random:
            epoch_context = epoch_context._replace(script_seed=next_script_seed())
        self._run = run = Run(
            self._plan, epoch_context, position, self._dataset._tuned, self._dataset._warned, self._convert
        )
        self._forget()
        closer = weakref.finalize(self, _close, weakref.ref(run))
        closer.atexit, self._forget = False, closer.detach
        if self._attachment is not None:
            run.collector.attach(*self._attachment)
        run.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return (self._run or self._started()).take()

    def get_next(self) -> Any:
        """Like `next()`, but raises `OutOfRangeError` on every call after the end."""
        try:
            return next(self)
        except StopIteration:
            raise OutOfRangeError("End of sequence") from None

    def _started(self) -> Run:
        if self._run is None:
            raise FailedPreconditionError("this iterator has not been started; call its initialize() first")
        return self._run

    def close(self) -> None:
        """Gives back the actors and sends the last statistics. `state_dict()` still works."""
        if self._run is not None:
            self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def paused(self) -> AbstractContextManager[None]:
        """Leaves the time inside a `with` block, such as validation, out of the loop's timings."""
        return nullcontext() if self._run is None else self._run.collector.clock.paused()

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which any iterator of the same pipeline gives the elements not yet taken here."""
        return checkpoint.saved(self._plan.step, *self._started().checkpoint())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`. The dataset's next epoch is then the one after the state's."""
        epoch_context, position = checkpoint.loaded(self._plan.step, state)
        self._dataset._begin_epoch(epoch_context.path[0])
        self.close()
        self._start(epoch_context, position)

    def _subscribe(self, aggregator: Any, tag: str, rank: int | None) -> None:
        if self._plan.options.experimental_stats.aggregator is not None:
            raise FailedPreconditionError(f"the dataset's options already name {self._aggregator!r}")
        if self._attachment is not None:
            raise FailedPreconditionError(f"this iterator is already subscribed to {self._aggregator!r}")
        self._attach(aggregator, tag, rank)

    def _attach(self, aggregator: Any, tag: str, rank: int | None) -> None:
        scope = Scope(aggregator._address, tag, self._plan.options.experimental_stats.counter_prefix)
        self._aggregator, self._attachment = aggregator, (scope, rank)
        if self._run is not None:
            self._run.collector.attach(scope, rank)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an Iterator cannot be pickled; pickle its dataset, or its state_dict()")


def _close(reference: "weakref.ref[Run]") -> None:
    """A run's own thread keeps it alive until it has ended."""
    if (run := reference()) is not None:
        run.close()
