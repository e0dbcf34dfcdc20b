"""`Dataset.to_torch`: a loader with epochs and a state, which trainers can use as they use a DataLoader."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raydata_stats.driver import checkpoint
from raydata_stats.driver.checkpoint import Bookmark
from raydata_stats.driver.other_ranks import rest_of_epoch
from raydata_stats.dynamo import never_compiled
from raydata_stats.engine.node import Shard
from raydata_stats.errors import FailedPreconditionError, whole_number
from raydata_stats.options import UNKNOWN_CARDINALITY
from raydata_stats.plan.cardinality import cardinality, length
from raydata_stats.plan.ops import Plan, compile_plan
from raydata_stats.plan.shards import check_shardable, for_rank, ranks_of, shards_of
from raydata_stats.ranks import own_shard
from raydata_stats.trainers import all_ranks
from raydata_stats.trainers import callers as trainers
from raydata_stats.trainers.callers import Callers
from raydata_stats.trainers.torch_tensors import Converter, torch


@dataclass
class _Pass:
    """What the loader knows of its latest iterator. It does not keep that alive, so a `break` ends it."""

    through_accelerate: bool
    trains_lightning: bool
    lightning_epoch: tuple[Any, int] | None = None
    """A weak reference to the trainer that began an epoch with this pass, and its count of epochs."""
    bookmark: Bookmark | None = None
    held: int = 0
    """Batches that the trainer has fetched ahead of its step."""
    is_over: bool = False
    """Whether the trainer has gone on to its next epoch."""


class TorchLoader(torch.utils.data.IterableDataset):
    """Numbers and numeric arrays become tensors, and arrays of other values lists, as from a DataLoader."""

    # What trainers read of a DataLoader.
    sampler = batch_size = prefetch_factor = None
    drop_last = False

    def __init__(
        self,
        dataset: Any,
        make_iterator: Callable[..., Any],
        device: Any,
        pin_memory: bool,
        allow_changes: bool,
    ) -> None:
        """`make_iterator` is the class of the dataset's iterators."""
        self.dataset = dataset
        self._allow_changes = allow_changes
        self._make_iterator = make_iterator
        self._convert = Converter(device, pin_memory)
        self._epoch: int | None = None  # from `set_epoch`, for the next iterator
        self._loaded: dict[str, Any] | None = None  # from `load_state_dict`, for the next iterator
        self._latest: _Pass | None = None
        self._ahead_of_accelerate = 0  # epochs
        self._sampled: list[Any] = []

    @never_compiled
    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise FailedPreconditionError(
                "to_torch() is running in a DataLoader's worker, where each worker would yield all the data. "
                "Iterate over it directly, as it takes the DataLoader's place, or set num_workers to 0"
            )
        if (callers := trainers.known_callers()).only_checking:
            return iter(())
        plan, latest = self._plan(callers), _Pass(callers.accelerate_wraps, callers.trains)
        self._check(plan, callers)
        if callers.trainer:
            latest.lightning_epoch = weakref.ref(callers.trainer), trainers.epochs_done(callers.trainer)
            if (overlooked := trainers.overlooked_state(callers.trainer, self)) is not None:
                self.load_state_dict(overlooked)
        # A callback's look at the data must not become the state that Lightning saves.
        is_aside = (
            callers.in_lightning and not callers.trains and self._latest and self._latest.trains_lightning
        )
        state, epoch = (None, None) if is_aside else (self._loaded, self._epoch)
        iterator = self._make_iterator(
            self.dataset,
            self._convert,
            rank=plan.op.rank,
            on_start=lambda bookmark: setattr(latest, "bookmark", bookmark),
            on_element=_following(latest, plan, callers) if callers.stops_at_length else None,
        )
        if state is None and epoch is None and latest.lightning_epoch:
            iterator.initialize(self._epoch_for_lightning(*latest.lightning_epoch))
        elif state is None:
            iterator.initialize(epoch)
        elif (start := checkpoint.loaded(plan, state, trusted=True)).position.ended and epoch is None:
            iterator.initialize(start.epoch + 1)
        else:
            iterator._start(plan, start)
            if callers.trainer and (rest := rest_of_epoch(plan, start.epoch_context)) is not None:
                self._tell_lightning(callers.trainer, cardinality(plan.node), rest, start.position.used)
        if not is_aside:
            self._latest, self._loaded, self._epoch = latest, None, None
        return iterator

    def _tell_lightning(self, trainer: Any, whole: int, rest: int, used: int) -> None:
        """Lightning ends an epoch at its `whole` length. Either length may be unknown."""
        if 0 <= whole < rest:
            raise FailedPreconditionError(
                f"{rest} batches of this epoch are left for this rank, but Lightning would end it after "
                f"{whole}. Make the shards equal, as with a reader's shuffle=True"
            )
        if whole >= 0:
            trainers.set_batches_done(trainer, used + (whole - rest if rest >= 0 else 0))

    def _epoch_for_lightning(self, trainer: Any, epochs_done: int) -> int:
        """Lightning may start iterating twice for one epoch, and its count may be ahead after a resume."""
        last = self._latest
        if last and last.bookmark and last.lightning_epoch and last.lightning_epoch[0] == trainer:
            return last.bookmark.epoch + (last.lightning_epoch[1] != epochs_done)
        return epochs_done

    def __len__(self) -> int:
        """What the caller gets by iterating: its rank's shard, or all if Accelerate deals them out."""
        return length(for_rank(self.dataset._node, _rank(trainers.known_callers())))

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """The next iterator gives this epoch: from its start, or from a state of it that was loaded."""
        epoch = whole_number("epoch", epoch, 0)
        if trainers.known_callers().accelerate_iterates:  # what the script has asked for comes first
            if (wanted := self._loaded["epoch"] if self._loaded else self._epoch) is not None:
                self._ahead_of_accelerate = wanted - epoch
                return
            epoch = max(epoch + self._ahead_of_accelerate, 0)
        self._epoch = epoch
        if self._loaded is not None and (loaded := self._loaded["epoch"]) != epoch:
            self._loaded = None
            if loaded > epoch:
                warnings.warn(
                    f"set_epoch({epoch}) drops the state of epoch {loaded} that was loaded", stacklevel=2
                )

    def state_dict(self) -> dict[str, str]:
        """Where the latest iterator is, or else where the next will begin. Its one key never changes."""
        rank = _rank(callers := trainers.known_callers())
        shards = ranks_of(for_rank(self.dataset._node, rank))
        return all_ranks.for_saving(self._own_state(callers), rank, shards)

    def _own_state(self, callers: Callers) -> dict[str, str]:
        latest = self._latest
        if self._loaded is not None:
            return checkpoint.as_text(self._loaded)
        if latest is None or latest.bookmark is None or self._epoch not in (None, latest.bookmark.epoch):
            return self._beginning(callers, self.dataset._next_epoch if self._epoch is None else self._epoch)
        if latest.is_over:
            return self._beginning(callers, latest.bookmark.epoch + 1)
        if latest.through_accelerate and not callers.accelerate_wraps:
            raise FailedPreconditionError(
                "this loader is inside a DataLoader that Accelerate has prepared, which reads ahead, so its "
                "state would lose a batch. Iterate over it directly, or resume with skip_first_batches"
            )
        return checkpoint.as_text(latest.bookmark.state(latest.held))

    def load_state_dict(
        self,
        state: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        trusted: bool = False,
        allow_changes: bool = False,
    ) -> None:
        """The next iterator goes on from there. After the end of an epoch, that is the next epoch."""
        plan = self._plan(trainers.known_callers())
        start = checkpoint.loaded(
            plan, all_ranks.for_loading(state, plan.op.rank), trusted, allow_changes or self._allow_changes
        )
        self._loaded, self._epoch = (
            checkpoint.saved(plan, start),
            self._epoch if self._epoch == start.epoch else None,
        )

    def _beginning(self, callers: Callers, epoch: int) -> dict[str, str]:
        plan = self._plan(callers)
        return checkpoint.as_text(checkpoint.saved(plan, checkpoint.beginning(plan, epoch)))

    def _plan(self, callers: Callers) -> Plan:
        return compile_plan(for_rank(self.dataset._node, rank := _rank(callers)), rank)

    def _check(self, plan: Plan, callers: Callers) -> None:
        """That the data is sharded once, and can be resumed in the way that the trainer is trying."""
        ranks = (own_shard() or (1, 0))[0]
        if ranks > 1 and callers.accelerate_shards:
            if any(count == ranks for count, _ in shards_of(plan.node)):
                raise FailedPreconditionError(
                    "this pipeline is sharded, and Accelerate would shard it again, which loses most of the "
                    'data. Use shard="auto", which leaves the sharding to Accelerate here'
                )
            check_shardable(plan.node, ranks if callers.every_rank_reads else 1)
        elif ranks > 1 and not any(node.sharding and node.sharding.given for node in plan.node.walk()):
            warnings.warn(
                f"This process is one of {ranks} ranks, but its pipeline has no shard, so all may get the "
                'same data. Give its source shard="auto". If that is meant, or if the datasets inside an '
                "interleave or flat_map are sharded, give it shard=(1, 0).",
                stacklevel=4,
            )
        if callers.skips and cardinality(plan.node) == UNKNOWN_CARDINALITY:
            warnings.warn(
                "The Trainer resumes a pipeline of unknown length by skipping batches of its first epoch. If "
                "the checkpoint is from a later one, data is repeated. End the pipeline with repeat().",
                stacklevel=4,
            )

    # To skip batches, Accelerate builds a DataLoader of the next two. The sampler gets each batch from this
    # loader, and names no index; the collate function then returns that batch.

    @property
    def batch_sampler(self) -> "_BatchSampler":
        return _BatchSampler(self)

    def collate_fn(self, _: list[Any]) -> Any:
        return self._sampled.pop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None, "_sampled": []}


class _BatchSampler:
    sampler = None

    def __init__(self, loader: TorchLoader) -> None:
        self._loader = loader
        self.set_epoch = loader.set_epoch

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self._loader:
            self._loader._sampled[:] = [batch]
            yield []

    def __len__(self) -> int:
        return len(self._loader)


def _rank(callers: Callers) -> Shard | None:
    return (1, 0) if callers.accelerate_shards else own_shard()


def _following(latest: _Pass, plan: Plan, callers: Callers) -> Callable[[bool], None]:
    """What to do each time that a trainer has asked for a batch, given whether there was one."""
    fetcher, last = callers.fetcher, cardinality(plan.node)

    def follow(given: bool) -> None:
        if fetcher is not None:
            latest.held = int(trainers.holds_a_batch(fetcher))
            latest.is_over = not given or trainers.is_fetching_its_last(fetcher)
        if given and latest.bookmark is not None:
            if latest.bookmark.run.used == last:
                latest.bookmark.run.take_end()  # or a cache would never be complete
            if latest.is_over:
                latest.bookmark.run.close()

    return follow
