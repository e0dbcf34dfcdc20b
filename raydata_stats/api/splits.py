"""Noticing a dataset that is split with `take` and `skip`, although its order changes with each epoch."""

import warnings
import weakref
from typing import Any

from raydata_stats.engine.node import Node
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.take import Skip, Take
from raydata_stats.operators.watchers import Watcher
from raydata_stats.stats.traits import Trait

_cut: "weakref.WeakValueDictionary[Any, Node]" = weakref.WeakValueDictionary()
"""The nodes that `take` or `skip` has cut, by the kind of cut and the node's description."""
_warned: "weakref.WeakSet[Node]" = weakref.WeakSet()


def note_cut(cut: Node) -> None:
    """Warns when a `take` and a `skip` have cut the same reshuffled data. Either alone is no split."""
    assert isinstance(cut, Take | Skip)
    if cut.count <= 0 or not (shuffles := _reshuffles(cut)):
        return
    node = cut.inputs[0]
    while len(node.inputs) == 1 and not (node.reshuffles or isinstance(node, Take | Skip)):
        node = node.inputs[0]
    # Not by the node itself, since a function may build the same pipeline once for each side.
    description = tuple(
        (each.identity, each.location) for each in node.walk() if not isinstance(each, Watcher)
    )
    _cut[type(cut), description] = node
    if (Skip if isinstance(cut, Take) else Take, description) in _cut and shuffles[0] not in _warned:
        _warned.add(shuffles[0])
        warnings.warn(
            f"take and skip split the data that is shuffled at {shuffles[0].location}, but its order changes "
            "with each epoch, so the same elements will turn up on both sides. Split before shuffling, or "
            "after a shuffle(..., seed=..., reshuffle_each_iteration=False).",
            stacklevel=4,
        )


def _reshuffles(node: Node) -> list[Node]:
    """Those that reach `node`. A cache fixes the order, and after a `repeat` a cut only counts steps."""
    if node.reshuffles:
        return [node]
    if Trait.CACHES in node.traits or isinstance(node, Repeat):
        return []
    return [found for source in node.inputs for found in _reshuffles(source)]
