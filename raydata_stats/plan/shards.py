"""Making a plan for one rank."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from raydata_stats.engine.node import Node, Shard
from raydata_stats.errors import FailedPreconditionError, InvalidArgumentError
from raydata_stats.operators.map import RandomMap
from raydata_stats.operators.shard import UNSEEDED_SHARD
from raydata_stats.plan.randomness import unseeded_order


def check_shardable(node: Node, shards: int) -> None:
    if shards > 1 and (random := unseeded_order(node)):
        kind = "random_map" if isinstance(random, RandomMap) else "shuffle"
        raise InvalidArgumentError(f"the {kind} at {random.location} {UNSEEDED_SHARD}")


def check_sharded_once(counts: Sequence[int], rank: Shard, node: Node) -> None:
    """`node` has `shard="auto"`, and `counts` are those of the shards that its input comes from."""
    if rank[0] > 1 and rank[0] in counts:
        raise FailedPreconditionError(
            f'shard="auto" at {node.location} would shard data that is already dealt out to {rank[0]} ranks, '
            "and most of it would reach no rank. Shard it once"
        )


def shards_of(node: Node) -> list[Shard]:
    """The shard of each node that takes one."""
    return [each.sharding.shard for each in node.walk() if each.sharding]


def ranks_of(node: Node) -> int:
    """How many ranks share the data. Shards in a row multiply, and those of a mixture's inputs do not."""
    return (node.sharding.shard[0] if node.sharding else 1) * max(map(ranks_of, node.inputs), default=1)


def with_shards(node: Node, shards: Sequence[Shard]) -> Node:
    """The plan whose `shards_of` are these."""
    remaining = iter(shards)
    return _resharded(node, lambda _: next(remaining))


def for_rank(node: Node, rank: Shard | None) -> Node:
    """The node with `shard="auto"` filled in. `rank` is the number of ranks and our index, if known."""

    def shard(each: Node) -> Shard:
        assert each.sharding is not None
        if not each.sharding.auto:
            return each.sharding.shard
        if rank is None:
            raise FailedPreconditionError(
                f'shard="auto" at {each.location} found several ranks, but not which one this process is. '
                "Start torch.distributed before iterating, or set RANK"
            )
        return rank

    return _resharded(node, shard) if node.shards_itself else node


def _resharded(node: Node, choose: Callable[[Node], Shard]) -> Node:
    inputs = tuple(_resharded(each, choose) for each in node.inputs)
    node = node if inputs == node.inputs else node.resharded(inputs)
    if (sharding := node.sharding) is None or (shard := choose(node)) == sharding.shard:
        return node
    check_shardable(node, shard[0])
    made = sharding.rebuild(shard) if sharding.rebuild else replace(node, shard=shard)
    return replace(made, sharding=sharding._replace(shard=shard))
