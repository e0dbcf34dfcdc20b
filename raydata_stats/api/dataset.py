"""`Dataset`: an immutable plan of where elements come from and what is done to them."""

import builtins
import math
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from raydata_stats.api import arguments
from raydata_stats.api.arguments import calling, common, optional_seed, signature, workers_of
from raydata_stats.api.epochs import Epochs
from raydata_stats.api.iterator import Iterator, LoaderIterator
from raydata_stats.api.splits import checked_cut
from raydata_stats.dynamo import never_compiled
from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.engine.data.ownership import Immutable
from raydata_stats.engine.data.values import flatten, is_tensor, map_leaves
from raydata_stats.engine.function import is_async
from raydata_stats.engine.node import Node
from raydata_stats.errors import InvalidArgumentError, whole_number
from raydata_stats.formats.paths import Finder
from raydata_stats.limits import MAX_DEPTH, MAX_NODES
from raydata_stats.locations import absolute
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.bucket import BucketBySequenceLength
from raydata_stats.operators.cache import Cache
from raydata_stats.operators.concatenate import Concatenate
from raydata_stats.operators.enumerate import Enumerate
from raydata_stats.operators.filter import Filter
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.interleave import FlatMap, Interleave
from raydata_stats.operators.map import Map, RandomMap
from raydata_stats.operators.pack import Pack
from raydata_stats.operators.padded_batch import PaddedBatch
from raydata_stats.operators.prefetch import Prefetch
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.sample import SampleBySize, SampleFromDatasets
from raydata_stats.operators.scan import Scan, encoded_state
from raydata_stats.operators.shard import Shard
from raydata_stats.operators.shuffle import Shuffle
from raydata_stats.operators.take import Cut, Skip, Take
from raydata_stats.operators.take_while import TakeWhile
from raydata_stats.operators.unbatch import Unbatch, gives_lists_of_batches
from raydata_stats.operators.watchers import WithOptions
from raydata_stats.operators.zip import Zip
from raydata_stats.options import AUTOTUNE, UNKNOWN_CARDINALITY, Options
from raydata_stats.plan.cardinality import cardinality, length
from raydata_stats.plan.rewrites import options_of
from raydata_stats.plan.shards import check_shardable, for_rank
from raydata_stats.ranks import own_shard
from raydata_stats.sources.async_fetch import AsyncFetch
from raydata_stats.sources.generator import FromGenerator
from raydata_stats.sources.indexed import Fetch, Indices, Lookup, fetches_many
from raydata_stats.sources.memory import FileNames, FromTensors, Range, TensorSlice, as_given, sliceable
from raydata_stats.tensors import SparseSpec, SparseTensor

Function = Callable[..., Any]
DEFAULT_CYCLE_LENGTH = 8
"""Not the number of cores, as in tf.data: the order of elements must not depend on the machine."""


class Dataset(Immutable):
    """A plan. Building one starts nothing; iterating over it does.

    Every stage takes `name=`, which replaces its kind in statistics. A function is given a tuple's parts as
    separate arguments. Order is always kept, whatever `deterministic` says.
    """

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("a Dataset starts from a source, such as Dataset.range or TFRecordDataset")
        if node.inputs and (node.depth > MAX_DEPTH or node.size > MAX_NODES):
            raise InvalidArgumentError(
                f"a pipeline has at most {MAX_DEPTH} nodes in a row and {MAX_NODES:,} in all. To join many "
                "datasets, use flat_map or interleave"
            )
        self._node = node
        self._epochs = Epochs(node)
        self._tuned: dict[str, int] = {}
        self._warned: set[str] = set()

    @property
    def _next_epoch(self) -> int:
        return self._epochs.next

    # Sources

    @staticmethod
    def range(*args: int, name: str | None = None) -> "Dataset":
        """The ints of Python's `range(*args)`."""
        if len(args) == 3 and args[2] == 0:
            raise InvalidArgumentError("a range's step must not be 0")
        return Dataset(Range(numbers=builtins.range(*args), **common(name)))

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> "Dataset":
        """One element."""
        flatten(tensors)
        return Dataset(FromTensors(element=as_given(tensors), **common(name)))

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> "Dataset":
        """The rows of an array or list, or of each one in a tuple or mapping."""
        tensors = sliceable(tensors)
        return Dataset(TensorSlice(tensors=tensors, length=len(flatten(tensors)[0][0]), **common(name)))

    @staticmethod
    def from_generator(
        generator: Function,
        output_types: Any = None,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
        output_signature: Any = None,
        name: str | None = None,
    ) -> "Dataset":
        """What `generator(*args)` yields. It is called for each pass, and again to recover or resume."""
        if not callable(generator):
            raise TypeError(
                f"from_generator takes the function, not a {type(generator).__name__}: leave out the ()"
            )
        if output_types is not None:
            output_signature = arguments.signature_of(output_types, output_shapes)
        fields = {"args": tuple(args or ()), "output_signature": signature(output_signature)}
        return Dataset(FromGenerator(generator=generator, **fields, **common(name, generator)))

    @staticmethod
    def from_source(
        source: Any,
        shuffle: bool = False,
        seed: int | None = None,
        num_parallel_calls: int | None = None,
        shard: tuple[int, int] | str | None = None,
        *,
        even: str | None = None,
        workers: str = "actors",
        name: str | None = None,
    ) -> "Dataset":
        """`source[i]` for each i below `len(source)`: in order, or in a new global order each epoch.

        `even` gives all shards one length: it is "drop" for the last few elements, or "pad" with the first.
        """
        if not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
            raise TypeError(f"a {type(source).__name__} has no __len__ and __getitem__; try from_generator")
        if even not in (None, "drop", "pad"):
            raise InvalidArgumentError(f'even is "drop", "pad" or None, not {even!r}')
        sharding = arguments.sharding(shard)
        fields = {"shard": sharding.shard, "sharding": sharding, "even": even, **common(None)}
        indices = Indices(length=len(source), shuffle=bool(shuffle), seed=optional_seed(seed), **fields)
        check_shardable(indices, sharding.shard[0])
        fetch = (AsyncFetch if is_async(source.__getitem__) else Fetch)(source)
        return Dataset(
            Lookup(
                inputs=(indices,),
                function=fetch,
                in_bulk=fetches_many(source),
                source_type=type(source).__name__,
                workers=workers_of(num_parallel_calls, workers, function=fetch),
                **common(name, source.__getitem__),
            )
        )

    @staticmethod
    def list_files(
        file_pattern: Any,
        shuffle: bool | None = None,
        seed: int | None = None,
        name: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The paths in a folder, a glob or a list of them: shuffled, or sorted with `shuffle=False`."""
        options = arguments.storage_options(storage_options)
        paths = [file.path for file in Finder(options).find(file_pattern)]
        found = Dataset(FileNames.of(paths, options, **common(name)))
        return found.shuffle(len(found), seed) if shuffle or shuffle is None else found

    @staticmethod
    def zip(*datasets: Any, name: str | None = None) -> "Dataset":
        """One element of each dataset at a time, in their tuple or mapping, until the shortest ends."""
        given = datasets[0] if len(datasets) == 1 else datasets
        leaves, structure = flatten(tuple(given) if isinstance(given, list) else given)
        structure = flatten(structure.unflatten([None] * len(leaves)))[1]  # one that holds no dataset
        return Dataset(Zip(inputs=_nodes("zip", leaves), structure=structure, **common(name)))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["Dataset"],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        name: str | None = None,
        *,
        size_func: Function | None = None,
    ) -> "Dataset":
        """Takes each element from a dataset drawn by weight.

        With `size_func`, the weights are shares of the total size, and each element comes from the dataset
        that is furthest behind its share.
        """
        if size_func is not None and not callable(size_func):
            raise TypeError(f"size_func must be a function from an element to its size, not {size_func!r}")
        kind: Any = SampleFromDatasets if size_func is None else partial(SampleBySize, function=size_func)
        nodes = _nodes("sample_from_datasets", datasets)
        shares = [1.0] * len(nodes) if weights is None else [float(weight) for weight in weights]
        if len(shares) != len(nodes) or not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise InvalidArgumentError(
                f"weights must be {len(nodes)} numbers, none negative and not all 0: {shares}"
            )
        return _checked(
            kind(
                inputs=tuple(node for node, share in builtins.zip(nodes, shares, strict=True) if share),
                weights=tuple(filter(None, shares)),
                seed=optional_seed(seed),
                stop_on_empty_dataset=bool(stop_on_empty_dataset),
                **common(name),
            )
        )

    # Transformations

    def _then(self, kind: type[Node], name: str | None, **fields: Any) -> "Dataset":
        return Dataset(kind(inputs=(self._node,), **fields, **common(name)))

    def map(
        self,
        map_func: Function,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        workers: str = "actors",
        output_signature: Any = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        resources: Mapping[str, float] | None = None,
    ) -> "Dataset":
        """Applies a function, or a class whose instances are callable, built once for each worker.

        Parallel calls run on "actors" or on "threads" of the stage's actor. `workers="consumer"` runs this
        and every later stage in the process that iterates. Resources are for each actor that makes calls.
        An `async def` function runs on an event loop in the stage's process, with so many calls in flight.
        """
        worker_pool = workers_of(num_parallel_calls, workers, num_cpus, num_gpus, resources, map_func)
        fields = calling(self._node, map_func, name, may_await=True)
        return Dataset(Map(workers=worker_pool, output_signature=signature(output_signature), **fields))

    def random_map(
        self,
        map_func: Function,
        seed: int | None = None,
        num_parallel_calls: int | None = None,
        name: str | None = None,
        *,
        workers: str = "actors",
        output_signature: Any = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        resources: Mapping[str, float] | None = None,
    ) -> "Dataset":
        """Like `map`, whose last argument is a NumPy generator fixed by seed, epoch, shard and position."""
        worker_pool = workers_of(num_parallel_calls, workers, num_cpus, num_gpus, resources, map_func)
        fields = calling(self._node, map_func, name, 1, may_await=True)
        return Dataset(
            RandomMap(
                seed=optional_seed(seed),
                workers=worker_pool,
                output_signature=signature(output_signature),
                **fields,
            )
        )

    def filter(self, predicate: Function, name: str | None = None) -> "Dataset":
        """Keeps the elements for which `predicate` is true."""
        return Dataset(Filter(**calling(self._node, predicate, name)))

    def take_while(self, predicate: Function, name: str | None = None) -> "Dataset":
        """The elements before the first for which `predicate` is false."""
        return Dataset(TakeWhile(**calling(self._node, predicate, name)))

    def scan(self, initial_state: Any, scan_func: Function, name: str | None = None) -> "Dataset":
        """A map with a state: `scan_func(state, element)` returns the next state and an output."""
        if not callable(scan_func):
            raise TypeError(f"expected a function, not {scan_func!r}")
        fields: dict[str, Any] = {"function": scan_func, "initial_state": encoded_state(initial_state)}
        return Dataset(Scan(inputs=(self._node,), **fields, **common(name, scan_func)))

    def flat_map(
        self, map_func: Function, name: str | None = None, *, output_signature: Any = None
    ) -> "Dataset":
        """The elements of each dataset that `map_func` returns, one dataset after another."""
        return Dataset(
            FlatMap(output_signature=signature(output_signature), **calling(self._node, map_func, name))
        )

    def interleave(
        self,
        map_func: Function,
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        output_signature: Any = None,
    ) -> "Dataset":
        """Takes `block_length` (1) elements in turn from `cycle_length` (8) of `map_func`'s datasets.

        With `num_parallel_calls`, that many of them are read at once, on threads.
        """
        cycle = AUTOTUNE if cycle_length is None else arguments.parallel_calls("cycle_length", cycle_length)
        return Dataset(
            Interleave(
                cycle_length=DEFAULT_CYCLE_LENGTH if cycle == AUTOTUNE else cycle,
                block_length=1 if block_length is None else whole_number("block_length", block_length, 1),
                workers=workers_of(num_parallel_calls, "threads"),
                output_signature=signature(output_signature),
                **calling(self._node, map_func, name),
            )
        )

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        collate_fn: Function | None = None,
    ) -> "Dataset":
        """Stacks elements part by part into arrays, or gives their list to `collate_fn`.

        It always runs in the stage's own thread: `num_parallel_calls` is there for code from tf.data.
        """
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function, not {collate_fn!r}")
        size = whole_number("batch_size", batch_size, 1)
        return self._then(
            Batch, name, batch_size=size, drop_remainder=bool(drop_remainder), collate_fn=collate_fn
        )

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> "Dataset":
        """Like `batch`, padding each dimension to the given size or to the batch's longest."""
        fields = {
            "batch_size": whole_number("batch_size", batch_size, 1),
            "drop_remainder": bool(drop_remainder),
        }
        padded = self._then(
            PaddedBatch, name, padded_shapes=padded_shapes, padding_values=padding_values, **fields
        )
        return _checked(padded._node)

    def bucket_by_sequence_length(
        self,
        element_length_func: Function,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> "Dataset":
        """Padded batches of elements of like length. A bucket holds the lengths below its boundary."""
        boundaries, batch_sizes = arguments.buckets(bucket_boundaries, bucket_batch_sizes)
        return _checked(
            BucketBySequenceLength(
                boundaries=boundaries,
                batch_sizes=batch_sizes,
                padded_shapes=padded_shapes,
                padding_values=padding_values,
                pad_to_boundary=bool(pad_to_bucket_boundary),
                no_padding=bool(no_padding),
                drop_remainder=bool(drop_remainder),
                input_spec=self.element_spec,
                **calling(self._node, element_length_func, name),
            )
        )

    def pack(
        self,
        length: int,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        split: bool = True,
        open_rows: int = 1,
    ) -> "Dataset":
        """Joins token sequences, or dicts of them, into rows of `length` with `segment_ids` and `positions`.

        A sequence that does not fit goes on in the next row, or without `split` begins there. With several
        `open_rows`, each sequence goes whole into the row that it fits best.
        """
        fields = {"padding_values": padding_values, "drop_remainder": bool(drop_remainder)}
        fields["open_rows"] = whole_number("open_rows", open_rows, 1)
        if split and open_rows > 1:
            raise InvalidArgumentError("open_rows needs split=False: rows of split sequences are full anyway")
        return self._then(Pack, name, length=whole_number("length", length, 1), split=bool(split), **fields)

    def unbatch(self, name: str | None = None) -> "Dataset":
        """Splits each element along its first dimension."""
        return _checked(self._then(Unbatch, name, opens_lists=gives_lists_of_batches(self._node))._node)

    def shuffle(
        self,
        buffer_size: int,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> "Dataset":
        """Draws each element from a buffer of the next `buffer_size`; of all, for `UNKNOWN_CARDINALITY`."""
        size = 2**60 if buffer_size == UNKNOWN_CARDINALITY else whole_number("buffer_size", buffer_size, 1)
        again = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        seeds = {"seed": optional_seed(seed), "drawn_seed": secrets.randbits(63)}
        return self._then(Shuffle, name, buffer_size=min(size, 2**60), reshuffle=again, **seeds)

    def repeat(self, count: int | None = None, name: str | None = None) -> "Dataset":
        """`count` passes over the input, or endless ones."""
        return self._then(Repeat, name, count=-1 if count is None else whole_number("count", count, -1))

    def take(self, count: int, name: str | None = None) -> "Dataset":
        """The first `count` elements; all for -1."""
        return self._cut(Take, count, name)

    def skip(self, count: int, name: str | None = None) -> "Dataset":
        """All but the first `count` elements; none for -1."""
        return self._cut(Skip, count, name)

    def _cut(self, kind: type[Cut], count: int, name: str | None) -> "Dataset":
        cut = kind(inputs=(self._node,), count=whole_number("count", count, -1), **common(name))
        return Dataset(checked_cut(cut))

    def shard(self, num_shards: int | str, index: int | None = None, name: str | None = None) -> "Dataset":
        """Every `num_shards`-th element, from the `index`-th; or this rank's, for "auto".

        A source's `shard=` saves reading the rest.
        """
        sharding = arguments.sharding(
            num_shards if num_shards == "auto" and index is None else (num_shards, index)
        )
        check_shardable(self._node, sharding.shard[0])
        if sharding.auto and self._node.shards_itself:
            raise InvalidArgumentError('these elements are already sharded by "auto"; twice would lose most')
        return self._then(Shard, name, shard=sharding.shard, sharding=sharding)

    def enumerate(self, start: int = 0, name: str | None = None) -> "Dataset":
        """Pairs of a number and an element."""
        return self._then(Enumerate, name, start=whole_number("start", start))

    def concatenate(self, dataset: "Dataset", name: str | None = None) -> "Dataset":
        """These elements, then those of `dataset`."""
        return _checked(Concatenate(inputs=_nodes("concatenate", [self, dataset]), **common(name)))

    def cache(self, filename: Any = "", name: str | None = None, *, verify: bool = True) -> "Dataset":
        """Keeps the first complete pass, in memory or in a file, and serves later passes from it.

        With `verify`, a file that another pipeline, function or input wrote is an error.
        """
        path = absolute(filename) if filename else ""
        return self._then(Cache, name, storage=DatasetStorage(), filename=path, verify=bool(verify))

    def prefetch(self, buffer_size: int, name: str | None = None) -> "Dataset":
        """Keeps at least `buffer_size` elements ready."""
        return self._then(Prefetch, name, capacity=whole_number("buffer_size", buffer_size, AUTOTUNE))

    def ignore_errors(
        self, log_warning: bool = False, name: str | None = None, *, raise_after: int | None = 1000
    ) -> "Dataset":
        """Drops the errors of earlier stages, and counts them by stage and type.

        The last of `raise_after` errors in a row is raised, and so is one in an epoch that gives nothing
        else. With None, all are dropped.
        """
        limit = None if raise_after is None else whole_number("raise_after", raise_after, 1)
        return self._then(IgnoreErrors, name, log_warning=bool(log_warning), raise_after=limit)

    def apply(self, transformation_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        """`transformation_func(self)`."""
        if not isinstance(dataset := transformation_func(self), Dataset):
            raise TypeError(
                f"the function given to apply must return a Dataset, not {type(dataset).__name__}"
            )
        return dataset

    def with_options(self, options: Options, name: str | None = None) -> "Dataset":
        """Sets options for the whole pipeline, as they are now. Of two that set the same, the later wins."""
        if not isinstance(options, Options):
            raise TypeError(f"with_options takes an rs.Options, not {options!r}")
        dataset = self._then(WithOptions, name, options=Options()._merged(options))
        options_of(dataset._node)  # refuses a second aggregator
        return dataset

    # Iterating

    @never_compiled
    def __iter__(self) -> Iterator:
        return self.make_one_shot_iterator()

    def make_one_shot_iterator(self, epoch: int | None = None) -> Iterator:
        """An iterator that has started, at this dataset's next epoch or at `epoch`."""
        iterator = Iterator(self)
        iterator.initialize(epoch)
        return iterator

    def make_initializable_iterator(self) -> Iterator:
        """An iterator that waits for `initialize()` or `load_state_dict()`."""
        return Iterator(self)

    def as_numpy_iterator(self) -> Iterator:
        """Like `iter()`, but any PyTorch tensors come as NumPy arrays."""
        iterator = Iterator(self, _without_tensors)
        iterator.initialize()
        return iterator

    def to_torch(self, device: Any = None, pin_memory: bool = False, *, allow_changes: bool = False) -> Any:
        """A stand-in for a PyTorch DataLoader, with `state_dict`, `load_state_dict` and `set_epoch`.

        `allow_changes` is for a trainer's calls of `load_state_dict`, to which no argument can be added.
        """
        from raydata_stats.trainers.torch_loader import TorchLoader

        return TorchLoader(self, LoaderIterator, device, pin_memory, bool(allow_changes))

    # Describing. None of these runs a user's function.

    def cardinality(self) -> int:
        """The number of elements, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        return cardinality(for_rank(self._node, own_shard()))

    def __len__(self) -> int:
        return length(for_rank(self._node, own_shard()))

    def __bool__(self) -> bool:
        return True

    @property
    def element_spec(self) -> Any:
        """A `TensorSpec` for each part of an element, or None if unknown."""
        return self._node.spec()

    def _from_spec(self, function: Function) -> Any:
        return None if (spec := self.element_spec) is None else map_leaves(function, spec)

    @property
    def output_types(self) -> Any:
        return self._from_spec(lambda spec: spec.dtype)

    @property
    def output_shapes(self) -> Any:
        return self._from_spec(lambda spec: spec.shape)

    @property
    def output_classes(self) -> Any:
        return self._from_spec(lambda spec: SparseTensor if isinstance(spec, SparseSpec) else np.ndarray)

    def __repr__(self) -> str:
        return f"<Dataset {_described(self._node)}>"


def _described(node: Node) -> str:
    own = f"{node.name or node.kind}({node.detail})" if node.detail else node.name or node.kind
    inputs = [_described(source) for source in node.inputs]
    return (
        own
        if not inputs
        else f"{inputs[0]} -> {own}"
        if len(inputs) == 1
        else f"[{', '.join(inputs)}] -> {own}"
    )


def _nodes(what: str, datasets: Sequence[Any]) -> tuple[Node, ...]:
    if isinstance(datasets, Dataset) or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise TypeError(f"{what} takes datasets, not {datasets!r}")
    if not datasets:
        raise InvalidArgumentError(f"{what} needs at least one dataset")
    return tuple(dataset._node for dataset in datasets)


def _checked(node: Node) -> Dataset:
    """Raises now whatever the specs already show to be wrong."""
    dataset = Dataset(node)
    node.spec()
    return dataset


def _without_tensors(element: Any) -> Any:
    if "torch" not in sys.modules:
        return element
    return map_leaves(lambda leaf: leaf.numpy(force=True) if is_tensor(leaf) else leaf, element)
