"""`unbatch`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.engine.values import flatten, is_tensor, map_leaves, own_rows
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.tensors import SparseTensor, TensorSpec


def rows(batch: Any) -> list[Any]:
    """The slices of every value in `batch` along its first dimension."""
    leaves, structure = flatten(batch)
    parts = [_leaf_rows(leaf) for leaf in leaves]
    if len(set(map(len, parts))) != 1:
        raise InvalidArgumentError(
            f"values must agree in their first dimension, but have {list(map(len, parts))}"
        )
    return list(parts[0] if structure.is_leaf() else map(structure.unflatten, zip(*parts, strict=True)))


def _leaf_rows(leaf: Any) -> Sequence[Any]:
    if isinstance(leaf, SparseTensor) and len(leaf.dense_shape):
        row_of = leaf.indices[:, 0]
        picks = (row_of == row for row in range(leaf.dense_shape[0]))
        return [
            SparseTensor(leaf.indices[pick, 1:], leaf.values[pick], leaf.dense_shape[1:]) for pick in picks
        ]
    if isinstance(leaf, list) or ((isinstance(leaf, np.ndarray) or is_tensor(leaf)) and leaf.ndim):
        return leaf if isinstance(leaf, list) else own_rows(leaf)
    raise InvalidArgumentError(f"a single {type(leaf).__name__} has no first dimension to slice along")


def row_spec(leaf: TensorSpec) -> TensorSpec:
    if leaf.shape == ():
        raise InvalidArgumentError("a scalar has no first dimension to slice along")
    return type(leaf)(leaf.shape and leaf.shape[1:], leaf.dtype)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Unbatch(Node):
    def spec(self) -> Any:
        spec = self.inputs[0].spec()
        return None if spec is None else map_leaves(row_spec, spec)

    def run(self, context: Context, saved: Any) -> Steps:
        """A batch's rows go out together, so the input's position is all there is to save."""
        source = context.open(saved)
        context.saves(source.position)
        for batches in context.elements(source, lambda: 1):
            for batch in batches:
                source.use(1)
                try:
                    context.emit(rows(batch))
                except InvalidArgumentError as error:
                    context.emit(context.failure(error))
            yield
