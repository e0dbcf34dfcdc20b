"""A `Node` describes one source or transformation of a plan, and a `PlannedOp` is a node as it will run."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.engine.data.lazy_length import LazyLength
from raydata_stats.engine.data.values import flatten
from raydata_stats.options import AUTOTUNE, UNKNOWN_CARDINALITY
from raydata_stats.stats.ledger import Key, Scope
from raydata_stats.stats.run_length import Numbers
from raydata_stats.stats.traits import Trait

Shard = tuple[int, int]
"""A number of shards or ranks, and the index of one among them."""
_SETTINGS = {
    "function": "the function",
    "collate_fn": "collate_fn",
    "features": "features",
    "padded_shapes": "padded_shapes",
    "padding_values": "padding_values",
}
"""The fields that are settings in any node that has them, with what messages call them."""


class Sharding(NamedTuple):
    """What it takes to make a node, with its inputs, for another rank."""

    shard: Shard
    auto: bool = False
    """Whether the shard is to be this process's rank."""
    rebuild: "Callable[[Shard], Node] | None" = None
    """Makes the node for a shard, where that takes more than changing the node's `shard`."""
    given: bool = True
    """Whether the user passed a shard at all."""


class Contents(NamedTuple):
    """All the records of a small file."""

    block: Block
    sizes: list[int]
    """The bytes read for each record."""
    nbytes: int
    file_name: str
    names: Numbers | None
    """Each record's line number or key, if the format has them."""


@dataclass(frozen=True)
class Workers:
    """Where a node's calls run. `kind` is "actors", "threads", "coroutines", or "" for one call at a time."""

    count: int = 1
    kind: str = ""
    resources: Mapping[str, float] = field(default_factory=dict)
    in_consumer: bool = False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Node:
    traits: ClassVar[frozenset[Trait]] = frozenset()
    checks_replay: ClassVar[bool] = False
    """Whether the data decides how the node's outputs line up with its input, which a replay must check."""
    holds_elements: ClassVar[bool] = False
    """Whether the node keeps used elements to output later. It reports drops to `Emitter.dropped`."""
    passes_unwanted: ClassVar[bool] = False
    """Whether the node can do without the elements that go only into unwanted outputs: see `unwanted`."""
    one_for_one: ClassVar[bool] = False
    """Whether, beyond that, each input item gives the next output. The engine then tells the input itself."""
    measures_elements: ClassVar[bool] = False
    """Whether the elements' sizes decide the node's outputs, so that a replay needs every element."""
    internal: ClassVar[bool] = False
    """Whether this node only implements a part of the next node, and so gets no probe or number."""

    inputs: tuple["Node", ...] = ()
    name: str | None = None
    location: str = ""
    workers: Workers = Workers()
    storage: DatasetStorage | None = None
    lazy_length: LazyLength | None = None
    """The node's number of elements, where counting is too costly for `cardinality`."""
    shard: Shard = (1, 0)
    """The shard that this node yields."""
    sharding: Sharding | None = None

    @property
    def kind(self) -> str:
        """The name in statistics and in `assert_next`."""
        return type(self).__name__

    @property
    def detail(self) -> str:
        """What a label shows in brackets: the function, the files or the main argument."""
        return ""

    @property
    def identity(self) -> str:
        """Everything that a checkpoint must agree on.

        Checkpoints store the identity, so it is spelled out and never changes. A new option appears only
        when it is not at its default.
        """
        raise NotImplementedError

    @property
    def data(self) -> Mapping[str, Any]:
        """What a source reads, by its description in a message: values, or a `FileList`.

        A checkpoint or a cache file of other data is refused.
        """
        return {}

    @property
    def settings(self) -> Mapping[str, Any]:
        """What else decides the node's elements, besides its identity. Only a cache file must agree."""
        return {
            name: value
            for field, name in _SETTINGS.items()
            if (value := getattr(self, field, None)) is not None
        }

    @property
    def does_nothing(self) -> bool:
        """Whether the node's arguments make it pass every item on as it is."""
        return False

    @property
    def unseeded(self) -> bool:
        """Whether the order of the node's elements differs from one process to the next."""
        return False

    @property
    def reshuffles(self) -> bool:
        """Whether the node puts the same elements in a new order in each epoch."""
        return False

    @property
    def calls_function(self) -> bool:
        """Whether a user's function makes or chooses the node's elements."""
        return False

    @property
    def runs_users_code(self) -> bool:
        """Whether any of the node's time may go to lines that the user can change."""
        return self.calls_function

    @property
    def items_per_output(self) -> int:
        """The fixed number of items in each output, if the node saves only its input's position. Else 0."""
        return 0

    @property
    def read_ahead(self) -> int:
        """The elements that the engine is to keep ready in front of this node."""
        return 0

    @property
    def reports_parallel_calls(self) -> bool:
        """Whether the node's statistics say how many calls it may make at once, and how many it is making."""
        return False

    @property
    def autotuned(self) -> bool:
        return AUTOTUNE in (self.workers.count, self.read_ahead)

    @cached_property
    def depth(self) -> int:
        return 1 + max([node.depth for node in self.inputs], default=0)

    @cached_property
    def size(self) -> int:
        return 1 + sum(node.size for node in self.inputs)

    @property
    def shards_itself(self) -> bool:
        """Whether this node or an earlier node has `shard="auto"`."""
        return bool(self.sharding and self.sharding.auto) or any(node.shards_itself for node in self.inputs)

    def resharded(self, inputs: tuple["Node", ...]) -> Self:
        """This node over the same inputs, made for another rank."""
        return replace(self, inputs=inputs)

    def cardinality(self) -> int:
        return UNKNOWN_CARDINALITY

    def unbatched_cardinality(self) -> int:
        """The rows of all the node's elements together."""
        spec = self.spec()
        leaves = [] if spec is None else flatten(spec)[0]
        rows = next((leaf.shape[0] for leaf in leaves if leaf.shape and leaf.shape[0] is not None), None)
        if rows == 0 or (count := self.cardinality()) == 0:
            return 0
        if rows is None:
            return UNKNOWN_CARDINALITY
        return count if count < 0 else count * rows

    def spec(self) -> Any:
        """A structure of `TensorSpec`, or None if unknown."""
        return self.inputs[0].spec() if self.inputs else None

    @property
    def may_be_small(self) -> bool:
        """Whether `read_if_small` is worth a try."""
        return False

    def read_if_small(self) -> Contents | None:
        """The records. None unless the node reads one small file, with nothing to warn of or to raise."""
        raise NotImplementedError

    def initial_fact(self) -> str | None:
        """The fact about this node with which a run starts."""
        return None

    def record_fact(self, fact: str) -> None:
        """The consumer has used an item that carried `fact`."""

    def walk(self) -> Iterator["Node"]:
        """Every node, each after its inputs."""
        order, stack = [], [self]
        while stack:
            order.append(stack.pop())
            stack.extend(order[-1].inputs)
        return reversed(order)


class Probe(NamedTuple):
    """Records the "latency" or the "bytes" of an op's output."""

    measure: str
    key: Key


@dataclass(frozen=True)
class Remote:
    """Stands for an op that runs in another process."""

    name: str


@dataclass(frozen=True)
class PlannedOp:
    """A source or transformation as it will run: named, and with its watchers turned into probes."""

    node: Node
    """The operator, without its inputs."""
    inputs: tuple["PlannedOp | Remote", ...]
    id: str
    """The op's place in the plan. Watchers, names and parallelism do not change the id."""
    name: str
    """The name in statistics."""
    scope: Scope | None
    probes: tuple[Probe, ...]
    cardinality: int
    parent: str = ""
    taken_names: Collection[str] = ()
    """The names in this op's plan, which an inner dataset's ops must avoid."""
    feeds_loop: bool = False
    spares_calls: bool = False
    """Whether unwanted outputs of this op spare calls of a map: this op's, or an earlier op's."""
    replays_calls: bool = False
    """Whether this op is or follows one that `measures_elements`, and so has maps called for a replay."""
    shards: tuple[int, ...] = ()
    """The count and the index of each shard that the op's elements come from, to tell ranks apart."""
    rank: Shard | None = (1, 0)
    """The loop's rank, for `shard="auto"` in an inner dataset. None if there are ranks and it is unknown."""
    marks: tuple[str, ...] = ()
    """For the last op of an inner dataset: the kinds of mark that tell later stages of that dataset."""

    @property
    def qualified_name(self) -> str:
        """The name in telemetry."""
        return f"{self.parent}/{self.name}" if self.parent else self.name

    @property
    def tells_held(self) -> bool:
        """Whether the loop is to know which records this stage holds."""
        return self.node.holds_elements and not self.parent

    @cached_property
    def label(self) -> str:
        return f"{self.name}({self.node.detail})" if self.node.detail else self.name

    def walk(self) -> Iterator["PlannedOp"]:
        """The ops in this process, each after its inputs."""
        for op in self.inputs:
            if isinstance(op, PlannedOp):
                yield from op.walk()
        yield self

    def facts(self) -> dict[str, str]:
        return {op.id: fact for op in self.walk() if (fact := op.node.initial_fact()) is not None}

    def record_fact(self, op_id: str, fact: str) -> None:
        for op in self.walk():
            if op.id == op_id:
                op.node.record_fact(fact)


MOST_AT_ONCE = 256
