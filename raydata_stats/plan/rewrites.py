"""Rewriting a plan as its options and `optimize` ask, and checking `assert_next` against the result."""

from dataclasses import replace

from raydata_stats.engine.node import Node
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.map import Map
from raydata_stats.operators.map_and_batch import MapAndBatch
from raydata_stats.operators.watchers import AssertNext, LatencyStats, Optimize, Watcher, WithOptions
from raydata_stats.options import Options

LATENCY_ALL_EDGES = "latency_all_edges"
MAP_AND_BATCH_FUSION = "map_and_batch_fusion"
REWRITES = (LATENCY_ALL_EDGES, MAP_AND_BATCH_FUSION)


def options_of(plan: Node) -> Options:
    """All the options in a plan. Where two set the same thing, the later wins."""
    options = Options()
    for node in plan.walk():
        if isinstance(node, WithOptions):
            options = options._merged(node.options)
    return options


def rewritten(plan: Node, options: Options) -> Node:
    """The plan that runs. `with_options` and `optimize` have been applied, and are no longer in it."""
    stats = options.experimental_stats
    everywhere = options.experimental_latency_all_edges or stats.latency_all_edges
    plan = _Rewriter(stats.delimiter).finished(plan, frozenset([LATENCY_ALL_EDGES] if everywhere else []))
    _check_asserts(plan, ())
    return plan


class _Rewriter:
    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._places = 0

    def finished(self, node: Node, asked: frozenset[str]) -> Node:
        return self._probed(*self._rewrite(node, asked))

    def _probed(self, node: Node, tag: str) -> Node:
        if not tag:
            return node
        self._places += 1
        return LatencyStats(inputs=(node,), tag=tag)

    def _rewrite(self, node: Node, asked: frozenset[str]) -> tuple[Node, str]:
        """The new node, and the tag of a probe that is still owed, since probes go after `assert_next`."""
        if isinstance(node, WithOptions):
            return self._rewrite(node.inputs[0], asked)
        if isinstance(node, Optimize):
            return self._rewrite(node.inputs[0], asked.union(node.rewrites))
        if isinstance(node, AssertNext):
            source, tag = self._rewrite(node.inputs[0], asked)
            self._places += 1
            return replace(node, inputs=(source,)), tag
        if MAP_AND_BATCH_FUSION in asked:
            node = _fused(node)
        inputs = tuple(self.finished(source, asked) for source in node.inputs)
        if inputs != node.inputs:
            node = replace(node, inputs=inputs)
        if node.internal:
            return node, ""
        self._places += 1
        if LATENCY_ALL_EDGES not in asked or isinstance(node, Watcher):
            return node, ""
        return node, f"record_latency{self._delimiter}{node.kind}Dataset/_{self._places}"


def _fused(node: Node) -> Node:
    if type(node) is not Batch or node.collate_fn is not None or type(source := node.inputs[0]) is not Map:
        return node
    return MapAndBatch(
        inputs=source.inputs,
        name=source.name or node.name,
        location=source.location,
        workers=source.workers,
        storage=source.storage,
        function=source.function,
        output_signature=source.output_signature,
        batch_size=node.batch_size,
        drop_remainder=node.drop_remainder,
    )


def _check_asserts(node: Node, following: tuple[str, ...]) -> None:
    if isinstance(node, AssertNext) and following[: len(node.kinds)] != node.kinds:
        raise InvalidArgumentError(
            f"assert_next expected {list(node.kinds)}, but what came next was {list(following)}"
        )
    for source in node.inputs:
        _check_asserts(source, (node.kind, *following))
