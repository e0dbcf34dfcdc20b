"""A dataset's length, for a user who asks. Running a plan never needs it, and so never reads for it."""

from dataclasses import replace

from raydata_stats.engine.node import Node
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from raydata_stats.sources.memory import Range

_VAST = 1 << 60  # more rows than any files hold


def cardinality(node: Node) -> int:
    """Counts files only while they could change the answer: `list(dataset.take(5))` asks for it too."""
    lengths = [each.lazy_length for each in node.walk() if each.lazy_length]
    if not lengths:
        return node.cardinality()
    while (least := _assuming(node, 0).cardinality()) != _assuming(node, _VAST).cardinality():
        try:
            for length in lengths:
                length.count_next()
        except OSError:  # iterating gives this error in its place
            return UNKNOWN_CARDINALITY
    return least


def length(node: Node) -> int:
    if (count := cardinality(node)) < 0:
        raise TypeError(
            f"the dataset's length is {'infinite' if count == INFINITE_CARDINALITY else 'unknown'}"
        )
    return count


def _assuming(node: Node, rest: int) -> Node:
    if node.lazy_length:
        return Range(numbers=range(node.lazy_length.assuming(rest)))
    return replace(node, inputs=tuple(_assuming(each, rest) for each in node.inputs))
