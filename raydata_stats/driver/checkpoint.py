"""The format of `Iterator.state_dict()`: plain data, with a version."""

import copy
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raydata_stats.driver.carry_over import carried_over
from raydata_stats.driver.other_ranks import is_regular, on_this_rank
from raydata_stats.driver.run import Run
from raydata_stats.driver.safe_pickles import vetted
from raydata_stats.driver.saved_state import Checkpoint, Layout, SavedState
from raydata_stats.driver.undelivered import Undelivered
from raydata_stats.engine.checksums.pipelines import Checksums, data_checksums, differing, stages_differ
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.history import BY_RANK, History
from raydata_stats.engine.node import PlannedOp, Shard
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.old_checkpoints import upgraded
from raydata_stats.plan.ops import Plan, compile_plan
from raydata_stats.plan.shards import ranks_of, shards_of, with_shards
from raydata_stats.plan.sources import CannotCarryError

VERSION = 3
_MARK = "raydata_stats_checkpoint"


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
        return _data_of(self.plan.op)

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self.plan.op)

    def state(self, unused: int = 0) -> dict[str, Any]:
        """With `unused` 1, gives the state from before the last element was taken."""
        now = Checkpoint(*self.run.saved(unused))
        return saved(self.plan, now._replace(errors=self.start.errors + now.errors), self._data, self._layout)


def beginning(plan: Plan, epoch: int) -> Checkpoint:
    return Checkpoint(EpochContext(secrets.randbits(63), (epoch,), plan.op.facts()), START)


def as_text(state: Mapping[str, Any] | list[Any]) -> dict[str, str]:
    """`torch.distributed.checkpoint` stores each key apart, and loads only keys that a fresh state has."""
    return {_MARK: json.dumps(state, default=lambda numpy_scalar: numpy_scalar.item())}


def _identities(op: PlannedOp) -> list[str]:
    return [each.node.identity for each in op.walk()]


def _data_of(op: PlannedOp) -> list[Checksums]:
    return [data_checksums(each.node) for each in op.walk()]


def _plain(value: Any) -> Any:
    """A copy in which named tuples are plain tuples, so that a stored state names no class."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def saved(
    plan: Plan, checkpoint: Checkpoint, data: list[Checksums] | None = None, layout: Layout | None = None
) -> dict[str, Any]:
    epoch_context = checkpoint.epoch_context
    return {
        _MARK: VERSION,
        "pipeline": _identities(plan.op),
        "data": _plain(data or _data_of(plan.op)),
        "seed": epoch_context.seed,
        "epoch": epoch_context.path[0],
        "facts": dict(epoch_context.facts),
        "position": _plain(checkpoint.position),
        "failures": _plain(epoch_context.history.listed()),
        "quirks": list(epoch_context.quirks),
        "errors": checkpoint.errors,
        "shards": shards_of(plan.node),
        "rank": plan.op.rank,
        "layout": _plain(layout or Layout.of(plan.op)),
        "undelivered": checkpoint.undelivered and checkpoint.undelivered.to_plain(),
    }


def loaded(plan: Plan, state: Any, trusted: bool = False, allow_changes: bool = False) -> Checkpoint:
    """Loads any one rank's state, or a list of all ranks' states. Unless `trusted`, no code runs."""
    states = parsed(state)
    own, rank = shards_of(plan.node), plan.op.rank or (1, 0)
    same_shards = [each for each in states if each.shards == own]
    if len(states) > 1 and (ranks_of(plan.node) == 1 or any(map(_shards_inside, states))):
        same_shards = [each for each in same_shards if each.rank == rank and (rank[0] > 1 or not each.shards)]
    if not same_shards and not any(count > 1 for each in states for count, _ in [*each.shards, *own]):
        states = states[:1]  # no rank had a share of the data, as far as the plan shows
    chosen = same_shards[0] if same_shards else states[0]
    as_saved, ours = plan, _identities(plan.op)
    if len(chosen.shards) == len(own) and chosen.shards != own:
        as_saved = compile_plan(with_shards(plan.node, chosen.shards))
        ours = _identities(as_saved.op)
    lines = stages_differ(chosen.pipeline, ours)
    if not lines and (same_shards or len(states) == 1 or _are_aligned(states, plan.op)):
        try:
            return _resumed(plan, as_saved, chosen, trusted)
        except InvalidArgumentError:
            ranks = ranks_of(as_saved.node), ranks_of(plan.node)
            is_all_ranks = len(states) >= ranks[0]
            if not is_all_ranks or (ranks[0] == ranks[1] and not allow_changes):
                raise
    if lines and max((count for count, _ in chosen.shards), default=1) != ranks_of(plan.node):
        theirs, here = _but_for_ranks(chosen.pipeline, chosen.layout), Layout.of(plan.op)
        lines = "" if theirs == _but_for_ranks(ours, here) else lines
    if lines and not allow_changes:
        raise InvalidArgumentError(
            f"this state is from a different pipeline (- saved, + here):\n{lines}\nTo let each source go on "
            "from where it was all the same, pass allow_changes=True"
        )
    return _carried_over(plan, states, not lines, allow_changes)


def _but_for_ranks(identities: list[str], layout: Layout) -> list[str]:
    """Without what may follow the number of ranks: each `shard`, and the `take` that ends an epoch."""
    take = layout.take and layout.take.op
    return [each for op, each in enumerate(identities) if op != take and not each.startswith("Shard(")]


def parsed(state: Any) -> list[SavedState]:
    return [_parsed(each) for each in _listed(state)]


def _listed(state: Any) -> list[Any]:
    """A loader's state is text, which may hold a list."""
    if isinstance(state, Mapping) and isinstance(state.get(_MARK), str):
        try:
            state = json.loads(state[_MARK])
        except ValueError as error:
            raise InvalidArgumentError(f"this state is damaged: {error!r}") from None
    if isinstance(state, list | tuple) and state:
        return [each for part in state for each in _listed(part)]
    return [state]


def _parsed(state: Any) -> SavedState:
    if not isinstance(state, Mapping) or _MARK not in state:
        raise InvalidArgumentError("this is not a state that Iterator.state_dict() returned")
    if state[_MARK] not in range(1, VERSION + 1):
        raise InvalidArgumentError(
            f"this state has format version {state[_MARK]!r}, and this release of raydata_stats reads up to "
            f"{VERSION}; upgrade it"
        )
    try:
        state = state if state[_MARK] == VERSION else upgraded(state, state[_MARK])
        used, savepoint, skip, ended, marks = Position(*copy.deepcopy(state["position"]))
        position = Position(int(used), savepoint, int(skip), bool(ended), dict(marks))
        history = History.of(state["failures"], position.marks)
        quirks = tuple(state["quirks"])
        epoch_context = EpochContext(
            int(state["seed"]), (int(state["epoch"]),), dict(state["facts"]), history, quirks=quirks
        )
        undelivered = Undelivered.from_plain(plain) if (plain := state.get("undelivered")) else None
        return SavedState(
            list(map(str, state["pipeline"])),
            list(map(dict, state["data"])),
            list(map(_shard, state["shards"])),
            _shard(state["rank"] or (1, 0)),
            Layout.from_plain(state.get("layout")),
            Checkpoint(epoch_context, position, int(state["errors"]), undelivered),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InvalidArgumentError(f"this state is damaged: {error!r}") from None


def _shards_inside(state: SavedState) -> bool:
    return any(name.endswith(BY_RANK) for name in state.checkpoint.position.marks)


def _are_aligned(states: list[SavedState], op: PlannedOp) -> bool:
    """Whether any one of the states says where all ranks are."""
    places = {
        (each.epoch, each.position.used, each.errors) for each in (state.checkpoint for state in states)
    }
    return (
        len(places) == 1
        and len(states) == max(count for count, _ in [*states[0].shards, (1, 0)])
        and is_regular(op)
    )


def _resumed(plan: Plan, as_saved: Plan, state: SavedState, trusted: bool) -> Checkpoint:
    """Resumes from one state of the same pipeline. `as_saved` is the plan with that state's shards."""
    own, own_rank, rank = shards_of(plan.node), plan.op.rank or (1, 0), state.rank
    shards, start = state.shards if len(state.shards) == len(own) else own, state.checkpoint
    # Where ranks have the same pipeline, the script may have given each its own data.
    if shards != own or rank == own_rank or rank[0] != own_rank[0]:
        _check_data(state.data, as_saved.op)
    if not trusted and not plan.options.trust_checkpoints:
        start = start._replace(position=start.position._replace(savepoint=vetted(start.position.savepoint)))
    plan.op.facts()  # raises if another pipeline has written a cache's file
    ranks = ranks_of(as_saved.node), ranks_of(plan.node)
    if _shards_inside(state):
        shards, own = [*shards, rank], [*own, own_rank]
        ranks = max(ranks[0], rank[0]), max(ranks[1], own_rank[0])
    return start if shards == own else on_this_rank(plan.op, start, ranks)


def _carried_over(plan: Plan, states: list[SavedState], is_same: bool, allow_changes: bool) -> Checkpoint:
    starts = [state.checkpoint for state in states]
    epoch_context = starts[0].epoch_context._replace(facts=plan.op.facts(), history=History(), quirks=())
    if len(epochs := {each.epoch for each in starts}) == 1:
        if all(each.is_beginning for each in starts):
            return Checkpoint(epoch_context, START)
        if all(each.position.ended for each in starts):
            return Checkpoint(epoch_context, starts[0].position._replace(marks={}))
    elif all(each.position.ended if each.epoch < max(epochs) else each.is_beginning for each in starts):
        return Checkpoint(epoch_context._replace(path=(max(epochs),)), START)
    try:
        if len(epochs) > 1:
            raise CannotCarryError("some ranks had gone on to the next epoch, and others had not")
        return carried_over(plan.op, states, is_same, allow_changes)
    except CannotCarryError as error:
        then = max((source.shard[0] for source in states[0].layout.sources), default=len(states))
        raise InvalidArgumentError(
            f"this state was saved on {then} rank{'s' * (then > 1)}, and cannot be carried over to "
            f"{ranks_of(plan.node)}{'' if is_same else ' with another pipeline'}: {error}"
        ) from None


def _check_data(theirs: list[Checksums], op: PlannedOp) -> None:
    for checksums, each in zip(theirs, op.walk(), strict=False):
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
