"""The format of `Iterator.state_dict()`: plain data, with a version."""

import copy
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from raydata_stats.driver.old_checkpoints import upgraded
from raydata_stats.driver.other_ranks import on_this_rank
from raydata_stats.driver.run import Run
from raydata_stats.driver.safe_pickles import vetted
from raydata_stats.engine.checksums.pipelines import Checksums, data_checksums, differing, stages_differ
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.history import BY_RANK, History
from raydata_stats.engine.node import Shard, Step
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.plan.shards import ranks_of, shards_of, with_shards
from raydata_stats.plan.steps import Plan, compile_plan

VERSION = 3
_MARK = "raydata_stats_checkpoint"


class Checkpoint(NamedTuple):
    epoch_context: EpochContext
    position: Position
    errors: int = 0
    """How many errors the loop has got in this epoch."""

    @property
    def epoch(self) -> int:
        return self.epoch_context.path[0]


@dataclass
class Bookmark:
    """Gives the state of a run, also after the run has ended."""

    plan: Plan
    run: Run
    start: Checkpoint

    @property
    def epoch(self) -> int:
        return self.start.epoch

    @cached_property
    def _data(self) -> list[Checksums]:
        return _data_of(self.plan.step)

    def state(self, unused: int = 0) -> dict[str, Any]:
        """With `unused` 1, gives the state from before the last element was taken."""
        epoch_context, position, errors = self.run.checkpoint(unused)
        return saved(self.plan, Checkpoint(epoch_context, position, self.start.errors + errors), self._data)


def beginning(plan: Plan, epoch: int) -> Checkpoint:
    return Checkpoint(EpochContext(secrets.randbits(63), (epoch,), plan.step.facts()), START)


def as_text(state: Mapping[str, Any]) -> dict[str, str]:
    """`torch.distributed.checkpoint` stores each key apart, and loads only keys that a fresh state has."""
    return {_MARK: json.dumps(state, default=lambda numpy_scalar: numpy_scalar.item())}


def _identities(step: Step) -> list[str]:
    return [each.node.identity for each in step.walk()]


def _data_of(step: Step) -> list[Checksums]:
    return [data_checksums(each.node) for each in step.walk()]


def _plain(value: Any) -> Any:
    """A copy in which named tuples are plain tuples, so that a stored state names no class."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def saved(plan: Plan, checkpoint: Checkpoint, data: list[Checksums] | None = None) -> dict[str, Any]:
    epoch_context = checkpoint.epoch_context
    return {
        _MARK: VERSION,
        "pipeline": _identities(plan.step),
        "data": _plain(data or _data_of(plan.step)),
        "seed": epoch_context.seed,
        "epoch": epoch_context.path[0],
        "facts": dict(epoch_context.facts),
        "position": _plain(checkpoint.position),
        "failures": _plain(epoch_context.history.listed()),
        "quirks": list(epoch_context.quirks),
        "errors": checkpoint.errors,
        "shards": shards_of(plan.node),
        "rank": plan.step.rank,
    }


def loaded(plan: Plan, state: Any, trusted: bool = False) -> Checkpoint:
    """The state may be from another rank's shard of the same pipeline. Unless `trusted`, no code runs."""
    if isinstance(state, Mapping) and isinstance(state.get(_MARK), str):
        try:
            state = json.loads(state[_MARK])
        except ValueError as error:
            raise InvalidArgumentError(f"this state is damaged: {error!r}") from None
    if not isinstance(state, Mapping) or _MARK not in state:
        raise InvalidArgumentError("this is not a state that Iterator.state_dict() returned")
    if state[_MARK] not in range(1, VERSION + 1):
        raise InvalidArgumentError(
            f"this state has format version {state[_MARK]!r}, and this release of raydata_stats reads up to "
            f"{VERSION}; upgrade it"
        )
    try:
        state = state if state[_MARK] == VERSION else upgraded(state, state[_MARK])
        theirs = list(map(str, state["pipeline"]))
        data = list(map(dict, state["data"]))
        used, savepoint, skip, ended, marks = Position(*copy.deepcopy(state["position"]))
        position = Position(int(used), savepoint, int(skip), bool(ended), dict(marks))
        history = History.of(state["failures"], position.marks)
        quirks = tuple(state["quirks"])
        epoch_context = EpochContext(
            int(state["seed"]), (int(state["epoch"]),), dict(state["facts"]), history, quirks=quirks
        )
        errors, shards = int(state["errors"]), list(map(_shard, state["shards"]))
        rank = _shard(state["rank"] or (1, 0))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InvalidArgumentError(f"this state is damaged: {error!r}") from None
    own, as_saved = shards_of(plan.node), plan
    if len(shards) != len(own):
        shards = own
    elif shards != own:
        as_saved = compile_plan(with_shards(plan.node, shards))
    if lines := stages_differ(theirs, _identities(as_saved.step)):
        raise InvalidArgumentError(f"this state is from a different pipeline (- saved, + here):\n{lines}")
    own_rank = plan.step.rank or (1, 0)
    # Where ranks have the same pipeline, the script may have given each its own data.
    if shards != own or rank == own_rank or rank[0] != own_rank[0]:
        _check_data(data, as_saved.step)
    if not trusted and not plan.options.trust_checkpoints:
        position = position._replace(savepoint=vetted(position.savepoint))
    plan.step.facts()  # raises if another pipeline has written a cache's file
    ranks = ranks_of(as_saved.node), ranks_of(plan.node)
    if any(name.endswith(BY_RANK) for name in position.marks):
        shards, own = [*shards, rank], [*own, own_rank]
        ranks = max(ranks[0], rank[0]), max(ranks[1], own_rank[0])
    if shards == own:
        return Checkpoint(epoch_context, position, errors)
    return Checkpoint(*on_this_rank(plan.step, epoch_context, position, errors, ranks))


def _check_data(theirs: list[Checksums], step: Step) -> None:
    for checksums, each in zip(theirs, step.walk(), strict=False):
        if checksums and (what := differing(checksums, data_checksums(each.node))):
            raise InvalidArgumentError(
                f"this state was saved on other data: in {each.label}, {what} is not the same. Resume on the "
                "same data, or begin an epoch without the state"
            )


def _shard(stored: Any) -> Shard:
    count, index = map(int, stored)
    if not 0 <= index < count:
        raise ValueError(f"there is no shard {stored}")
    return count, index
