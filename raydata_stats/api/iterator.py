"""Iterating over a dataset."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, Self

from raydata_stats.api.epochs import Epochs, Pass
from raydata_stats.api.unseeded_draws import check_draws
from raydata_stats.driver import checkpoint
from raydata_stats.driver.checkpoint import Bookmark
from raydata_stats.driver.loop import timeline
from raydata_stats.driver.run import Run
from raydata_stats.driver.saved_state import Checkpoint
from raydata_stats.driver.script_seed import next_script_seed
from raydata_stats.dynamo import never_compiled
from raydata_stats.engine.node import Node, Shard
from raydata_stats.errors import FailedPreconditionError, OutOfRangeError, whole_number
from raydata_stats.plan.ops import Plan, compile_plan
from raydata_stats.plan.shards import for_rank
from raydata_stats.ranks import default_rank, own_shard
from raydata_stats.stats.ledger import Scope
from raydata_stats.watching import pipelines


class _Dataset(Protocol):
    """What an iterator needs of its dataset."""

    _node: Node
    _tuned: dict[str, int]
    _warned: set[str]
    _epochs: Epochs


class Iterator:
    """Gives a dataset's elements. Get one from `iter(dataset)`.

    It owns actors until it ends, is closed, leaves a `with` block or is garbage collected. Threads may share
    it, and each element goes to one of them. After an element's error, iteration can go on.
    """

    def __init__(self, dataset: _Dataset, convert: Callable[[Any], Any] | None = None) -> None:
        self._dataset = dataset
        self._plan = compile_plan(dataset._node)
        self._bookmark: Bookmark | None = None
        self._pass: Pass | None = None
        self._convert = convert
        self._run: Run | None = None
        self._forget: Callable[[], Any] = lambda: None
        self._aggregator: Any = self._plan.options.experimental_stats.aggregator
        self._attachment: tuple[Scope, int | None] | None = None
        if self._aggregator is not None:
            self._attach(self._aggregator, self._plan.options.experimental_stats.prefix, default_rank())

    def initialize(self, epoch: int | None = None) -> None:
        """Starts, or starts again: at the dataset's next epoch, or at `epoch`."""
        epoch, plan = None if epoch is None else whole_number("epoch", epoch, 0), self._for_this_rank()
        self._start(plan, checkpoint.beginning(plan, self._dataset._epochs.next if epoch is None else epoch))

    def _rank(self) -> Shard | None:
        return own_shard()

    def _for_this_rank(self) -> Plan:
        if (rank := self._rank()) == self._plan.op.rank and not self._dataset._node.shards_itself:
            return self._plan
        return compile_plan(for_rank(self._dataset._node, rank), rank)

    def _start(self, plan: Plan, start: Checkpoint) -> None:
        self.close()
        check_draws(plan.node, plan.options.placement != "local")
        self._plan, (epoch_context, position, _, undelivered) = plan, start
        if self._plan.options.placement != "local":
            epoch_context = epoch_context._replace(
                script_seed=next_script_seed(self._dataset._node, start.epoch)
            )
        self._run = run = Run(
            self._plan,
            epoch_context,
            position,
            self._dataset._tuned,
            self._dataset._warned,
            self._convert,
            undelivered,
        )
        self._bookmark, self._pass = Bookmark(plan, run, start), Pass(run, plan.op)
        self._dataset._epochs.begin(self._dataset._node, start.epoch, None if position.used else self._pass)
        self._forget()
        closer = weakref.finalize(self, _close, (weakref.ref(run), self._pass))
        closer.atexit, self._forget = False, closer.detach
        if self._attachment is not None:
            run.attach(*self._attachment)
        pipelines.report(self._dataset, plan, run.collector, to_script=True)
        run.start()

    def __iter__(self) -> Self:
        return self

    @never_compiled
    def __next__(self) -> Any:
        return (self._run or self._started()).take()

    @never_compiled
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

    @never_compiled
    def close(self) -> None:
        """Gives back the actors and sends the last statistics. `state_dict()` still works."""
        if self._run is not None and self._pass is not None:
            self._run.close()
            self._pass.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def paused(self) -> AbstractContextManager[None]:
        """Leaves the time inside a `with` block, such as validation, out of the loop's timings."""
        return nullcontext() if self._run is None else timeline.paused(self._run.collector.marks.loader)

    def track(self, result: Any) -> Any:
        """Notes when a step's result, a JAX array or a future, is ready. Returns it at once."""
        return result if self._run is None else self._run.collector.marks.loader.track(result)

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which any iterator of the same pipeline gives the elements not yet taken here."""
        self._started()
        assert self._bookmark is not None
        return self._bookmark.state()

    def load_state_dict(
        self,
        state: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        trusted: bool = False,
        allow_changes: bool = False,
    ) -> None:
        """Goes on from a `state_dict()`. The dataset's next epoch is then the one after the state's.

        A list of all ranks' states loads on any number of ranks. With `allow_changes` the pipeline may differ
        too, and each source goes on from where it was.
        Only if it is `trusted` may the state of a `scan` be more than plain data, which can run code.
        """
        self._start(plan := self._for_this_rank(), checkpoint.loaded(plan, state, trusted, allow_changes))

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
            self._run.attach(scope, rank)
            pipelines.report(self._dataset, self._plan, self._run.collector, to_script=False)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an Iterator cannot be pickled; pickle its dataset, or its state_dict()")


class LoaderIterator(Iterator):
    """The iterator of `to_torch()`, which keeps its loader informed."""

    def __init__(
        self,
        dataset: _Dataset,
        convert: Callable[[Any], Any],
        rank: Shard | None,
        on_start: Callable[[Bookmark | None], None],
        on_element: Callable[[bool], None] | None,
    ) -> None:
        """`on_element` is called after each `next()`, with whether that gave an element."""
        super().__init__(dataset, convert)
        self._own_rank, self._on_start, self._on_element = rank, on_start, on_element

    def _rank(self) -> Shard | None:
        return self._own_rank

    def _start(self, plan: Plan, start: Checkpoint) -> None:
        super()._start(plan, start)
        self._on_start(self._bookmark)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Spawning a worker may pickle Lightning's trainer, which leaves out only iterators of this class."""
        return sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter

    @never_compiled
    def __next__(self) -> Any:
        if self._on_element is None:
            return self._started().take()
        try:
            element = self._started().take()
        except StopIteration:
            self._on_element(False)
            raise
        self._on_element(True)
        return element


@never_compiled
def _close(abandoned: "tuple[weakref.ref[Run], Pass]") -> None:
    """A run's own thread keeps it alive until it has ended."""
    reference, started = abandoned
    if (run := reference()) is not None:
        run.close()
        started.end()
