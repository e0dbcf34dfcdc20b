"""Resuming from a state that another rank saved, given that all ranks had taken as many elements."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from raydata_stats.driver.carry_over import LENGTH
from raydata_stats.driver.saved_state import TAKEN_BEFORE, Checkpoint
from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.epoch import CARRIED, EpochContext
from raydata_stats.engine.history import NEXT, PASS, UNSEEDED, UNSEEDED_VALUES, History, mark_name
from raydata_stats.engine.node import Node, PlannedOp
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.cache import Cache, without_history
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.plan.ops import Plan
from raydata_stats.plan.randomness import draws_without_seed
from raydata_stats.sources.indexed import Indices

_OWN_STATE = "Or load a list of the states of all ranks"


def on_this_rank(op: PlannedOp, start: Checkpoint, ranks: tuple[int, int]) -> Checkpoint:
    """`ranks` is the number of ranks then, and now."""
    epoch_context, position, errors, _ = start
    if CARRIED in epoch_context.facts and not position.ended:
        raise InvalidArgumentError(
            "this state is from another rank, which had its own share of what earlier ranks had left. "
            + _OWN_STATE
        )
    caches = {each.id for each in op.walk() if isinstance(each.node, Cache)}
    facts = {
        key: without_history(fact) if key in caches else fact for key, fact in epoch_context.facts.items()
    }
    epoch_context = epoch_context._replace(history=History(), facts=facts)
    if position.ended or not position.used:
        return Checkpoint(epoch_context, position._replace(marks={}) if position.ended else START)
    if errors:
        raise InvalidArgumentError(
            "this state is from another rank, whose loop had got errors in place of elements, so it does not "
            f"say where this rank was. Use ignore_errors(). {_OWN_STATE}"
        )
    *regular, rest = _regular_stages(op)
    if not isinstance(rest.node, Indices):
        _check_repeatable(rest, position, ranks)
        return Checkpoint(epoch_context, Position(position.used, None, position.used, False), 0, None)
    taken = position.used * prod(each.node.items_per_output for each in regular)
    first = int(facts.get(rest.id, 0))
    if ranks[0] == ranks[1]:
        following = rest.node.places(first)[:taken][-1:]
        marks = {mark_name(rest, PASS): epoch_context.path, mark_name(rest, NEXT): sum(following) + 1}
        return Checkpoint(epoch_context, _after(position.used, regular)._replace(marks=marks))
    facts |= {rest.id: str(first + taken * ranks[0]), TAKEN_BEFORE: ""}
    return Checkpoint(epoch_context, START)


def is_regular(op: PlannedOp) -> bool:
    """Whether the plan is `from_source`, maps and a batch, so that one rank's count places all ranks."""
    *_, rest = _regular_stages(op)
    return isinstance(rest.node, Indices)


def rest_of_epoch(plan: Plan, epoch_context: EpochContext) -> int | None:
    """The remaining length of an epoch that began on another number of ranks. None for any other epoch."""
    if LENGTH in epoch_context.facts:
        return int(epoch_context.facts[LENGTH])
    *_, source = _regular_stages(plan.op)
    if not isinstance(source.node, Indices) or source.id not in epoch_context.facts:
        return None

    def shortened(node: Node) -> Node:
        if isinstance(node, Indices):
            return replace(node, length=max(node.length - int(epoch_context.facts[source.id]), 0))
        return replace(node, inputs=tuple(map(shortened, node.inputs)))

    return shortened(plan.node).cardinality()


def _is_unseeded(op: PlannedOp) -> bool:
    return draws_without_seed(op.node)


def _regular_stages(op: Any) -> Iterator[PlannedOp]:
    """From the last op back: the ops with a fixed number of items per output, then one more op."""
    while op.node.items_per_output:
        yield op
        (op,) = op.inputs
    yield op


def _after(outputs: int, regular: list[PlannedOp]) -> Position:
    """The position after so many outputs of the first of these stages, which lead back to `Indices`."""
    state = _after(outputs * regular[0].node.items_per_output, regular[1:]) if regular else outputs
    return Position(outputs, (state, {}), 0, False)


def _check_repeatable(op: PlannedOp, position: Position, ranks: tuple[int, int]) -> None:
    """This rank will run its epoch again from the start, and must get what it got before."""
    if ranks[0] != ranks[1]:
        raise InvalidArgumentError(
            f"this state was saved on {ranks[0]} ranks, and now there are {ranks[1]}. Inside an epoch, one "
            "rank's state is enough only for from_source with maps and a batch, and here is a "
            f"{op.label}. Load a list of the states of all ranks"
        )
    for each in op.walk():
        has_inner = any(
            re.fullmatch(rf"{each.id}(/.*)? ({UNSEEDED}|{UNSEEDED_VALUES})", name) for name in position.marks
        )
        if _is_unseeded(each) or has_inner:
            raise InvalidArgumentError(
                f"this state is from another rank, and {each.label} at {each.node.location} draws without a "
                f"seed, so what this rank had taken is not known. Give it a seed. {_OWN_STATE}"
            )
    if any(isinstance(each.node, IgnoreErrors) for each in op.walk()):
        warnings.warn(
            "This state is from another rank, and does not say which errors this rank had ignored. For each "
            "that does not come again, an element is repeated. To rule that out, save a state for each rank.",
            stacklevel=5,
        )
