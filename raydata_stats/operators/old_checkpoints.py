"""Upgrading checkpoints of formats 1 and 2. No other module knows what those formats looked like.

Format 1 has only the keys "pipeline", "seed", "epoch", "facts" and "position", and does not say which calls
failed. Neither format has today's checksums of files, arrays and generators, so those go unchecked.

An epoch that began under an earlier release must end with that release's elements. So `upgraded` lists the
**quirks** of that release, which other modules only pass along, and `as_it_ran` gives each op its quirks.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.entropy import CallEntropy
from raydata_stats.engine.input import Input
from raydata_stats.engine.node import Node, PlannedOp
from raydata_stats.operators.batch import Batch
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.map import RandomMap
from raydata_stats.operators.map_and_batch import MapAndBatch
from raydata_stats.operators.scan import PICKLE

# Checkpoints and the facts of caches store these names.
_ERRORS_LOSE_BATCH = "errors lose their batch"
_SEEDS_IGNORE_SHARDS = "seeds ignore shards"
_SEEDS_IGNORE_INNER_SHARDS = "seeds ignore inner shards"
_HELD_GENERATORS_REPEAT = "held generators repeat"

_CACHE_FACT = re.compile(r"\[\d+, \[\d+(, \d+)*\][,\]]")


def upgraded(state: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The state in the present format."""
    quirks = quirks_of_release(version == 1 or state["legacy_random"])
    return {
        "failures": [],
        "errors": 0,
        "shards": [],
        "rank": None,
        **state,
        "data": [],
        "quirks": quirks,
        "facts": _upgraded_part(state["facts"], quirks),
        "position": _upgraded_part(state["position"], quirks),
    }


def quirks_of_release(began_in_format_1: bool) -> list[str]:
    quirks = [_ERRORS_LOSE_BATCH, _HELD_GENERATORS_REPEAT, _SEEDS_IGNORE_INNER_SHARDS]
    return [*quirks, *[_SEEDS_IGNORE_SHARDS] * began_in_format_1]


def _upgraded_part(part: Any, quirks: list[str]) -> Any:
    if isinstance(part, list | tuple):
        part = [_upgraded_part(each, quirks) for each in part]
    match part:
        case str() if _CACHE_FACT.match(part):
            seed, path, *history = json.loads(part)
            failures, marks, legacy = history or (None, {}, _SEEDS_IGNORE_SHARDS in quirks)
            return json.dumps(
                [seed, path, failures, _upgraded_part(marks, quirks), quirks_of_release(legacy)]
            )
        case {**entries}:  # facts, or marks. A generator's checksum covered only the start of each element.
            return {
                key: _upgraded_part(value, quirks)
                for key, value in entries.items()
                if not str(key).endswith(" content")
            }
        case [state, dict(), *_] if len(part) in (2, 5):
            return [_upgraded_operator_state(state), *part[1:]]
    return part


def _upgraded_operator_state(state: Any) -> Any:
    """A savepoint does not name its operator, so each is known by the shape of its state."""
    match state:
        case [int(made), int()]:  # a generator
            return [made, None]
        case [list(position), str(pickled)]:  # a scan
            return [position, {PICKLE: pickled}]
        case [list(position), list(slots), int(turn), int(taken)]:  # an interleave
            return [position, [slot and [*slot, [None, None]] for slot in slots], turn, taken, None]
        case [int(file), [place, list(names), dict(types), *found], *rest]:  # a CSV reader
            return [file, [place, names, types, *found, *[None, False, [], False][len(found) :]], *rest]
    return state


def as_it_ran(op: PlannedOp, quirks: Collection[str]) -> PlannedOp:
    """The op that gives the elements of the release with these quirks."""
    node: Node = op.node
    if isinstance(node, Batch | MapAndBatch) and _ERRORS_LOSE_BATCH in quirks:
        node = replace(node, error_costs_batch=True)
    elif isinstance(node, IgnoreErrors) and _ERRORS_LOSE_BATCH in quirks:
        node = replace(node, raise_after=None)
    elif isinstance(node, RandomMap) and _SEEDS_IGNORE_INNER_SHARDS in quirks:
        own = {field.name: getattr(node, field.name) for field in fields(node)}
        node = _OldRandomMap(**own, shards=() if _SEEDS_IGNORE_SHARDS in quirks else op.shards)
    return replace(op, node=node)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class _OldRandomMap(RandomMap):
    shards: tuple[int, ...]

    def entropy(self, context: Context, source: Input) -> CallEntropy:
        return CallEntropy((*context.entropy(self.seed), *self.shards))


def seeds_held_generators(quirks: Collection[str]) -> bool:
    """Whether actors seed the generators that functions hold."""
    return _HELD_GENERATORS_REPEAT not in quirks
