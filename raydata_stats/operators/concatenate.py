"""`concatenate`."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.values import flatten
from raydata_stats.engine.node import Node
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from raydata_stats.tensors import TensorSpec


def common_spec(nodes: tuple[Node, ...]) -> Any:
    """A spec that fits the elements of all `nodes`. TypeError if those that are known disagree."""
    specs = [node.spec() for node in nodes]
    known = [flatten(spec) for spec in specs if spec is not None]
    for leaves, structure in known[1:]:
        if structure != known[0][1] or [leaf.dtype for leaf in leaves] != [
            leaf.dtype for leaf in known[0][0]
        ]:
            raise TypeError(f"datasets of different structures or types cannot be joined: {specs}")
    if len(known) < len(specs):
        return None
    return known[0][1].unflatten(map(_common_leaf, zip(*(leaves for leaves, _ in known), strict=True)))


def _common_leaf(leaves: tuple[TensorSpec, ...]) -> TensorSpec:
    shapes = [leaf.shape for leaf in leaves if leaf.shape is not None]
    if len(shapes) < len(leaves) or len(set(map(len, shapes))) > 1:
        return type(leaves[0])(None, leaves[0].dtype)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return type(leaves[0])(shape, leaves[0].dtype)


def total_cardinality(nodes: tuple[Node, ...]) -> int:
    return _total([node.cardinality() for node in nodes])


def _total(counts: list[int]) -> int:
    if INFINITE_CARDINALITY in counts:
        return INFINITE_CARDINALITY
    return UNKNOWN_CARDINALITY if UNKNOWN_CARDINALITY in counts else sum(counts)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Concatenate(Operator):
    one_for_one = True

    @property
    def identity(self) -> str:
        return "Concatenate()"

    def cardinality(self) -> int:
        return total_cardinality(self.inputs)

    def unbatched_cardinality(self) -> int:
        return _total([node.unbatched_cardinality() for node in self.inputs])

    def spec(self) -> Any:
        return common_spec(self.inputs)

    def run(self, context: Context, saved: Any) -> StageLoop:
        index, position = saved or (0, None)
        context.saves(lambda: (index, source.position()))
        while index < len(context.op.inputs):
            source = context.open(position, index)
            for block in context.blocks(source):
                context.one_each(source, block)
                yield
            index, position = index + 1, None
