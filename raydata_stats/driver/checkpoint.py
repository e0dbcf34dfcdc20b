"""The format of `Iterator.state_dict()`: plain data, with a version."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from raydata_stats.engine.chunk import Position
from raydata_stats.engine.history import History
from raydata_stats.engine.node import Step
from raydata_stats.engine.stream import EpochContext
from raydata_stats.errors import InvalidArgumentError

VERSION = 2
"""Format 1 has no failures or `legacy_random`, and its positions and savepoints lack their last fields."""
_MARK = "raydata_stats_checkpoint"


def _identities(step: Step) -> list[str]:
    return [each.node.identity for each in step.walk()]


def _plain(value: Any) -> Any:
    """A copy in which named tuples are plain ones, so that a stored state names no class."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def saved(step: Step, epoch_context: EpochContext, position: Position) -> dict[str, Any]:
    return {
        _MARK: VERSION,
        "pipeline": _identities(step),
        "seed": epoch_context.seed,
        "epoch": epoch_context.path[0],
        "facts": dict(epoch_context.facts),
        "position": _plain(position),
        "failures": _plain(epoch_context.history.listed()),
        "legacy_random": epoch_context.legacy_random,
    }


def loaded(step: Step, state: Any) -> tuple[EpochContext, Position]:
    if not isinstance(state, Mapping) or _MARK not in state:
        raise InvalidArgumentError("this is not a state that Iterator.state_dict() returned")
    if state[_MARK] not in range(1, VERSION + 1):
        raise InvalidArgumentError(
            f"this state has format version {state[_MARK]!r}, and this release of raydata_stats reads up to "
            f"{VERSION}; upgrade it"
        )
    try:
        theirs = list(map(str, state["pipeline"]))
        used, savepoint, skip, ended, marks = Position(*copy.deepcopy(state["position"]))
        position = Position(int(used), savepoint, int(skip), bool(ended), dict(marks))
        history = History.of(state.get("failures", []), position.marks)
        legacy = state[_MARK] == 1 or bool(state["legacy_random"])
        epoch_context = EpochContext(
            int(state["seed"]), (int(state["epoch"]),), dict(state["facts"]), history, legacy_random=legacy
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"this state is damaged: {error!r}") from None
    if theirs != (ours := _identities(step)):
        lines = "\n".join(line for line in difflib.ndiff(theirs, ours) if not line.startswith("?"))
        raise InvalidArgumentError(f"this state is from a different pipeline (- saved, + here):\n{lines}")
    return epoch_context, position
