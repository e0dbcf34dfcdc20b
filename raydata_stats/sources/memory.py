"""Sources of values that are already in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from raydata_stats.engine.checksums.files import FileList
from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block, Objects, borrowed, integers, zipped
from raydata_stats.engine.data.ownership import detached
from raydata_stats.engine.data.values import flatten, is_tensor, map_leaves
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.recording import is_in_call
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.paths import checksum_of_names
from raydata_stats.operators.stacking import element_array, objects
from raydata_stats.operators.unbatch import row_spec, slices
from raydata_stats.sources.backlog import backlog_of, read_backlog
from raydata_stats.stats.run_length import counting
from raydata_stats.tensors import SparseSpec, SparseTensor, TensorSpec


def _leaf_spec(leaf: Any) -> TensorSpec:
    if isinstance(leaf, SparseTensor):
        return SparseSpec(leaf.dense_shape.tolist(), _leaf_spec(leaf.values).dtype)
    if is_tensor(leaf):
        return TensorSpec(
            leaf.shape, np.dtype(np.sctypeDict.get(str(leaf.dtype).removeprefix("torch."), object))
        )
    array = element_array(leaf)
    first = array.flat[0] if array.size else None
    return TensorSpec(
        array.shape, bytes if isinstance(first, bytes) else str if isinstance(first, str) else array.dtype
    )


def as_given(tensors: Any) -> Any:
    """What a source keeps. It borrows the script's arrays, but not those that a pipeline's function gives it.

    That function may fill them again for its next dataset, while this dataset's rows are still on their way.
    """

    def kept(leaf: Any) -> Any:
        return leaf if isinstance(leaf, np.memmap) and not leaf.flags.writeable else detached(leaf)

    return map_leaves(kept, tensors) if is_in_call() else tensors


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Range(Operator):
    numbers: range

    @property
    def identity(self) -> str:
        return f"Range({self.numbers.start}, {self.numbers.stop}, {self.numbers.step})"

    def cardinality(self) -> int:
        return max(0, -((self.numbers.start - self.numbers.stop) // self.numbers.step))

    def spec(self) -> Any:
        return TensorSpec((), np.int64)

    def run(self, context: Context, saved: Any) -> StageLoop:
        if (parts := backlog_of(context, saved)) is not None:
            yield from read_backlog(context, parts, saved, self._rows, "element")
            return
        done, progress = saved or 0, context.progress()
        context.saves(lambda: done)
        while numbers := self.numbers[done : done + context.room]:
            entries = context.emit(integers(numbers), context.numbered(counting(done, len(numbers))))
            entries.read_up_to(progress, counting(done + 1, len(numbers)))
            done += len(numbers)
            if self.numbers[done:]:
                yield

    def _rows(self, indices: np.ndarray) -> Block:
        return Objects(list(map(self.numbers.__getitem__, indices.tolist())))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FromTensors(Operator):
    element: Any

    @property
    def kind(self) -> str:
        return "Tensor"

    @property
    def identity(self) -> str:
        return "Tensor()"

    @property
    def data(self) -> Mapping[str, Any]:
        return {"the element": self.element}

    def cardinality(self) -> int:
        return 1

    def spec(self) -> Any:
        return map_leaves(_leaf_spec, self.element)

    def run(self, context: Context, saved: Any) -> StageLoop:
        context.emit(Objects([detached(self.element)]), context.numbered(counting(0, 1)))
        yield from ()


def sliceable(tensors: Any) -> Any:
    """`tensors` with each value as something that has rows, all the same number of them."""

    def with_rows(leaf: Any) -> Any:
        if isinstance(leaf, SparseTensor):
            return objects(slices(leaf).rows())
        if not is_tensor(leaf) and not isinstance(leaf, np.ma.MaskedArray):
            leaf = element_array(
                list(leaf)
                if isinstance(leaf, range)
                else np.asarray(leaf)
                if hasattr(leaf, "__array__")
                else leaf
            )
        if not leaf.ndim:
            raise InvalidArgumentError("from_tensor_slices needs values with a first dimension, not scalars")
        return leaf

    tensors = map_leaves(with_rows, as_given(tensors))
    lengths = [len(leaf) for leaf in flatten(tensors)[0]]
    if len(set(lengths)) != 1:
        raise InvalidArgumentError(f"values must agree in their first dimension, but have {lengths}")
    return tensors


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TensorSlice(Operator):
    tensors: Any
    length: int

    @property
    def has_names(self) -> bool:
        """Whether the rows are text, as from `list_files`."""
        rows = self.tensors
        is_list = isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim == 1
        return is_list and set(map(type, rows)) == {str}

    @property
    def identity(self) -> str:
        if self.has_names:
            return f"TensorSlice({self.length} rows, checksum {checksum_of_names(self.tensors)})"
        return f"TensorSlice({self.length} rows)"

    @property
    def data(self) -> Mapping[str, Any]:
        leaves = [self.tensors] if type(self.tensors) is np.ndarray else flatten(self.tensors)[0]
        return {f"array {number}": leaf for number, leaf in enumerate(leaves, 1)} | {
            "the number of arrays": len(leaves)
        }

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"the structure": map_leaves(lambda _: None, self.tensors)}

    def cardinality(self) -> int:
        return self.length

    def spec(self) -> Any:
        leaves = flatten(self.tensors)[0]
        if any(leaf.dtype == object and _leaf_spec(leaf).dtype == np.dtype(object) for leaf in leaves):
            return None  # the rows may have any structure
        return map_leaves(lambda leaf: row_spec(_leaf_spec(leaf)), self.tensors)

    def run(self, context: Context, saved: Any) -> StageLoop:
        leaves, structure = flatten(self.tensors)

        def rows(indices: Any) -> Block:
            parts = [leaf[indices] for leaf in leaves]
            return zipped(structure, [borrowed(part) or slices(detached(part)) for part in parts])

        if (backlog := backlog_of(context, saved)) is not None:
            yield from read_backlog(context, backlog, saved, rows, "row")
            return
        done, progress = saved or 0, context.progress()
        context.saves(lambda: done)
        while done < self.length:
            stop = min(done + context.room, self.length)
            entries = context.emit(
                rows(slice(done, stop)), context.numbered(counting(done, stop - done), "row")
            )
            entries.read_up_to(progress, counting(done + 1, stop - done))
            done = stop
            if done < self.length:
                yield


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FileNames(TensorSlice):
    """Rows that are known to be the paths or URLs of files."""

    storage_options: Mapping[str, Any] | None

    @classmethod
    def of(cls, paths: Sequence[str], storage_options: Mapping[str, Any] | None, **fields: Any) -> Self:
        return cls(tensors=objects(list(paths)), length=len(paths), storage_options=storage_options, **fields)

    @property
    def kind(self) -> str:
        return "TensorSlice"

    @property
    def data(self) -> Mapping[str, Any]:
        return {"the list of files": FileList(self.tensors.tolist(), self.storage_options)}
