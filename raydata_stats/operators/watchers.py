"""Nodes that only watch. Planning turns them into probes, scopes and checks, so none of them runs."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.node import Node
from raydata_stats.options import Options
from raydata_stats.stats.ledger import Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Watcher(Node):
    @property
    def does_nothing(self) -> bool:
        return True

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def unbatched_cardinality(self) -> int:
        return self.inputs[0].unbatched_cardinality()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LatencyStats(Watcher):
    tag: str

    @property
    def detail(self) -> str:
        return self.tag


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BytesProducedStats(Watcher):
    tag: str

    @property
    def detail(self) -> str:
        return self.tag


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SetStatsAggregator(Watcher):
    aggregator: Any
    scope: Scope

    @property
    def detail(self) -> str:
        return self.scope.tag


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class WithOptions(Watcher):
    options: Options


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Optimize(Watcher):
    rewrites: tuple[str, ...]

    @property
    def detail(self) -> str:
        return ", ".join(self.rewrites)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class AssertNext(Watcher):
    kinds: tuple[str, ...]

    @property
    def detail(self) -> str:
        return ", ".join(self.kinds)
