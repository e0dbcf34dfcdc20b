"""Resuming from a state that another rank saved, given that all ranks had taken as many elements."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raydata_stats.engine.data.chunk import START, Position
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.history import UNSEEDED, UNSEEDED_VALUES, History
from raydata_stats.engine.node import Node, Step
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.cache import Cache, without_history
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.plan.randomness import draws_without_seed
from raydata_stats.plan.steps import Plan
from raydata_stats.sources.indexed import Indices

_OWN_STATE = "Or save and load a state for each rank"


def on_this_rank(
    step: Step, epoch_context: EpochContext, position: Position, errors: int, ranks: tuple[int, int]
) -> tuple[EpochContext, Position]:
    """`errors` is how many errors the saving loop got. `ranks` is the number of ranks then, and now."""
    caches = {each.id for each in step.walk() if isinstance(each.node, Cache)}
    facts = {
        key: without_history(fact) if key in caches else fact for key, fact in epoch_context.facts.items()
    }
    epoch_context = epoch_context._replace(history=History(), facts=facts)
    if position.ended or not position.used:
        return epoch_context, position._replace(marks={}) if position.ended else START
    if errors:
        raise InvalidArgumentError(
            "this state is from another rank, whose loop had got errors in place of elements, so it does not "
            f"say where this rank was. Use ignore_errors(). {_OWN_STATE}"
        )
    *regular, rest = _regular_stages(step)
    if not isinstance(rest.node, Indices):
        _check_repeatable(rest, position, ranks)
        return epoch_context, Position(position.used, None, position.used, False)
    if ranks[0] == ranks[1]:
        return epoch_context, _after(position.used, regular)
    taken = position.used
    for each in regular:
        taken *= each.node.items_per_output
    first = int(epoch_context.facts.get(rest.id, 0)) + taken * ranks[0]
    return epoch_context._replace(facts={**epoch_context.facts, rest.id: str(first)}), START


def rest_of_epoch(plan: Plan, epoch_context: EpochContext) -> int | None:
    """The remaining length of an epoch that began on another number of ranks. None for any other epoch."""
    *_, source = _regular_stages(plan.step)
    if not isinstance(source.node, Indices) or source.id not in epoch_context.facts:
        return None

    def shortened(node: Node) -> Node:
        if isinstance(node, Indices):
            return replace(node, length=max(node.length - int(epoch_context.facts[source.id]), 0))
        return replace(node, inputs=tuple(map(shortened, node.inputs)))

    return shortened(plan.node).cardinality()


def unseeded_step(step: Step) -> Step | None:
    """A step that keeps another rank from resuming inside an epoch, as far as the plan shows."""
    *_, rest = _regular_stages(step)
    return None if isinstance(rest.node, Indices) else next(filter(_is_unseeded, rest.walk()), None)


def _is_unseeded(step: Step) -> bool:
    return draws_without_seed(step.node)


def _regular_stages(step: Any) -> Iterator[Step]:
    """From the last step back: the steps with a fixed number of items per output, then one more step."""
    while step.node.items_per_output:
        yield step
        (step,) = step.inputs
    yield step


def _after(outputs: int, regular: list[Step]) -> Position:
    """The position after so many outputs of the first of these stages, which lead back to `Indices`."""
    state = _after(outputs * regular[0].node.items_per_output, regular[1:]) if regular else outputs
    return Position(outputs, (state, {}), 0, False)


def _check_repeatable(step: Step, position: Position, ranks: tuple[int, int]) -> None:
    """This rank will run its epoch again from the start, and must get what it got before."""
    if ranks[0] != ranks[1]:
        raise InvalidArgumentError(
            f"this state was saved on {ranks[0]} ranks, and now there are {ranks[1]}. Inside an epoch, only "
            f"from_source followed by maps and a batch can be dealt out anew, and here is a {step.label}. "
            "Resume on as many ranks as before, or from the end of an epoch"
        )
    for each in step.walk():
        has_inner = any(
            re.fullmatch(rf"{each.id}(/.*)? ({UNSEEDED}|{UNSEEDED_VALUES})", name) for name in position.marks
        )
        if _is_unseeded(each) or has_inner:
            raise InvalidArgumentError(
                f"this state is from another rank, and {each.label} at {each.node.location} draws without a "
                f"seed, so what this rank had taken is not known. Give it a seed. {_OWN_STATE}"
            )
    if any(isinstance(each.node, IgnoreErrors) for each in step.walk()):
        warnings.warn(
            "This state is from another rank, and does not say which errors this rank had ignored. For each "
            "that does not come again, an element is repeated. To rule that out, save a state for each rank.",
            stacklevel=5,
        )
