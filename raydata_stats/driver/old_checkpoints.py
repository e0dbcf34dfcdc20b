"""Upgrading checkpoints of formats 1 and 2. No other module knows what those formats looked like.

Format 1 has only the keys "pipeline", "seed", "epoch", "facts" and "position", and does not say which calls
failed. Neither format has today's checksums of files, arrays and generators, so those go unchecked.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from raydata_stats.engine.epoch import (
    ERRORS_LOSE_BATCH,
    HELD_GENERATORS_REPEAT,
    SEEDS_IGNORE_INNER_SHARDS,
    SEEDS_IGNORE_SHARDS,
)
from raydata_stats.operators.scan import PICKLE

_CACHE_FACT = re.compile(r"\[\d+, \[\d+(, \d+)*\][,\]]")


def upgraded(state: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The state in the present format."""
    quirks = _quirks(version == 1 or state["legacy_random"])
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


def _quirks(began_in_format_1: bool) -> list[str]:
    quirks = [ERRORS_LOSE_BATCH, HELD_GENERATORS_REPEAT, SEEDS_IGNORE_INNER_SHARDS]
    return [*quirks, *[SEEDS_IGNORE_SHARDS] * began_in_format_1]


def _upgraded_part(part: Any, quirks: list[str]) -> Any:
    if isinstance(part, list | tuple):
        part = [_upgraded_part(each, quirks) for each in part]
    match part:
        case str() if _CACHE_FACT.match(part):
            seed, path, *history = json.loads(part)
            failures, marks, legacy = history or (None, {}, SEEDS_IGNORE_SHARDS in quirks)
            return json.dumps([seed, path, failures, _upgraded_part(marks, quirks), _quirks(legacy)])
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
    return state
