"""`unbatch`."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block, Objects, borrowed, zipped
from raydata_stats.engine.data.values import flatten, is_tensor, map_leaves, own_rows
from raydata_stats.engine.node import Node
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.bucket import BucketBySequenceLength
from raydata_stats.operators.map_and_batch import MapAndBatch
from raydata_stats.stats.traits import Trait
from raydata_stats.tensors import SparseTensor, TensorSpec


def slices(batch: Any, opens_lists: bool = False) -> Block:
    """The slices of every value in `batch` along its first dimension."""
    leaves, structure = flatten(batch)
    parts = [
        _list_slices(leaf) if opens_lists and isinstance(leaf, list) else _leaf_slices(leaf)
        for leaf in leaves
    ]
    if len(set(map(len, parts))) != 1:
        raise InvalidArgumentError(
            f"values must agree in their first dimension, but have {list(map(len, parts))}"
        )
    return zipped(structure, parts)


def _list_slices(batches: list[Any]) -> Block:
    """Undoes what `batch` makes of lists of tensors."""
    return Objects(list(map(list, slices(tuple(batches), opens_lists=True).rows())))


def gives_lists_of_batches(node: Node) -> bool:
    """Whether any list in its elements was made by batching, and so holds a batch for each place."""
    if isinstance(node, Batch | MapAndBatch | BucketBySequenceLength):
        return getattr(node, "collate_fn", None) is None
    keeps_elements = not node.calls_function or Trait.FILTERS in node.traits
    return keeps_elements and bool(node.inputs) and all(map(gives_lists_of_batches, node.inputs))


def _leaf_slices(leaf: Any) -> Block:
    if isinstance(leaf, SparseTensor) and len(leaf.dense_shape):
        order = leaf.indices[:, 0].argsort(kind="stable")
        bounds = leaf.indices[order, 0].searchsorted(np.arange(leaf.dense_shape[0] + 1))
        picks = (order[start:stop] for start, stop in pairwise(bounds.tolist()))
        shape = leaf.dense_shape[1:]
        return Objects([SparseTensor(leaf.indices[pick, 1:], leaf.values[pick], shape) for pick in picks])
    if isinstance(leaf, list):
        return Objects(leaf.copy())
    if (isinstance(leaf, np.ndarray) or is_tensor(leaf)) and leaf.ndim:
        return borrowed(leaf) or Objects(own_rows(leaf))
    raise InvalidArgumentError(f"a single {type(leaf).__name__} has no first dimension to slice along")


def row_spec(leaf: TensorSpec) -> TensorSpec:
    if leaf.shape == ():
        raise InvalidArgumentError("a scalar has no first dimension to slice along")
    return type(leaf)(leaf.shape and leaf.shape[1:], leaf.dtype)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Unbatch(Operator):
    checks_replay = True

    opens_lists: bool = False

    @property
    def identity(self) -> str:
        return "Unbatch()"

    def cardinality(self) -> int:
        return self.inputs[0].unbatched_cardinality()

    def spec(self) -> Any:
        spec = self.inputs[0].spec()
        return None if spec is None else map_leaves(row_spec, spec)

    def run(self, context: Context, saved: Any) -> StageLoop:
        """A batch's rows go out together, so the input's position is all there is to save."""
        source = context.open(saved)
        context.saves(source.position)
        for block in context.blocks(source, lambda: 1):
            for batch in block.rows():
                try:
                    context.replaced(source, 1, slices(batch, self.opens_lists))
                except InvalidArgumentError as error:
                    context.one_each(source, context.failure(error))
            yield
