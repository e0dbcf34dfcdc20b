"""Which random draws decide the order of a pipeline's elements, or which elements it has."""

from collections.abc import Iterator

from raydata_stats.engine.history import RESHUFFLED, UNSEEDED, UNSEEDED_VALUES
from raydata_stats.engine.node import Node
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.map import RandomMap
from raydata_stats.operators.map_and_batch import MapAndBatch
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.unbatch import Unbatch


def _upstream(node: Node, stop: tuple[type, ...] = (), chosen: bool = False) -> Iterator[tuple[Node, bool]]:
    """Each node, and whether a later one chooses by the values, as a filter does."""
    if not isinstance(node, stop):
        yield node, chosen
        chosen = chosen or _chooses(node)
        for source in node.inputs:
            yield from _upstream(source, stop, chosen)


def _chooses(node: Node) -> bool:
    """Whether the values of the node's input may decide which elements it has, or their order."""
    if not isinstance(node, Unbatch):
        return node.checks_replay and not isinstance(node, Batch | IgnoreErrors)
    (source,) = node.inputs
    while len(source.inputs) == 1 and not isinstance(source, Batch | MapAndBatch | RandomMap):
        (source,) = source.inputs
    return not isinstance(source, Batch | MapAndBatch)  # undoing a batch gives the same elements back


def draws_without_seed(node: Node) -> bool:
    return node.unseeded or (isinstance(node, RandomMap) and node.seed is None)


def unseeded_order(node: Node) -> Node | None:
    """A node that makes the order or the choice of elements differ from one process to the next."""
    found = (
        each for each, chosen in _upstream(node) if each.unseeded or (chosen and draws_without_seed(each))
    )
    return next(found, None)


def new_orders(node: Node) -> list[Node]:
    """The nodes that make either differ from one epoch to the next. After a `repeat` no order is left."""
    return [
        each
        for each, chosen in _upstream(node, (Repeat,))
        if each.reshuffles or (chosen and isinstance(each, RandomMap))
    ]


def without_repeats(node: Node) -> list[Node]:
    """The nodes whose elements reach `node` through no `repeat`."""
    return [each for each, _ in _upstream(node, (Repeat,))]


def inner_marks(node: Node) -> tuple[str, ...]:
    """What later stages need to know of a dataset that a function has made."""
    if not node.inputs and not node.reshuffles:
        return ()
    found = {
        UNSEEDED: unseeded_order(node),
        UNSEEDED_VALUES: any(map(draws_without_seed, node.walk())),
        RESHUFFLED: new_orders(node),
    }
    return tuple(kind for kind, holds in found.items() if holds)


def unshardable_marks(node: Node) -> tuple[str, ...]:
    """The marks of inner datasets that rule out a shard of `node`'s elements."""
    chosen = [chosen for each, chosen in _upstream(node) if isinstance(each, Interleave)]
    return (UNSEEDED, UNSEEDED_VALUES) if any(chosen) else (UNSEEDED,) if chosen else ()
