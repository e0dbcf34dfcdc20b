"""The failures that the loop has got past, for as long as a replay could come by them again."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from raydata_stats.engine.data.chunk import Position, Savepoint
from raydata_stats.engine.history import PastFailure, Path
from raydata_stats.engine.node import PlannedOp

_FEW = 256


class FailureLog:
    def __init__(self, op: PlannedOp, failures: Iterable[PastFailure] = ()) -> None:
        self._op = op
        self._failures = set(failures)
        self._prune_at = _FEW

    def add(self, failures: Iterable[PastFailure], position: Position) -> None:
        """`position` is where the loop is, or an earlier position."""
        self._failures.update(failures)
        if len(self._failures) > self._prune_at:
            self._failures = set(self.needed_at(position))
            self._prune_at = _FEW + 2 * len(self._failures)

    def needed_at(self, position: Position) -> list[PastFailure]:
        if not self._failures:
            return []
        starts: dict[str, Path] = {}
        for op_id, start in _starts(self._op, position, ()):
            starts[op_id] = min(start, starts.get(op_id, start))
        needed = []
        for failure in self._failures:
            # An inner dataset's path is its parent's, then the position of the item that it was made from.
            first = starts.get(failure.op.partition("/")[0])
            if first is not None and (*failure.path, failure.position) >= first:
                needed.append(failure)
        return sorted(needed)


def _starts(op: PlannedOp, position: Position, path: Path) -> Iterator[tuple[str, Path]]:
    """Where ops would run again from, to get to `position`: a pass's path, then a position in the pass."""
    savepoint = position.savepoint
    if position.ended:
        return
    if not isinstance(savepoint, Savepoint):  # the start, or plain data from a checkpoint
        yield from ((each.id, path) for each in op.walk())
        return
    op = next(each for each in op.walk() if each.id == savepoint.op)
    inputs = list(_positions_in(savepoint.state))
    if len(inputs) < len(op.inputs):  # an input that is not open will be read from its start
        yield from ((each.id, savepoint.path) for each in op.walk())
    elif any(each.ended for each in inputs):  # a `repeat` may read that input again in its next pass
        yield from ((each.id, (*savepoint.path, sys.maxsize)) for each in op.walk())
    yield op.id, (*savepoint.path, min((each.used for each in inputs), default=0))
    for each in inputs:
        yield from _starts(op, each, savepoint.path)


def _positions_in(state: Any) -> Iterator[Position]:
    """The positions of a stage's own inputs. The positions of inner datasets are plain tuples."""
    if isinstance(state, Position):
        yield state
    elif isinstance(state, tuple | list) and not isinstance(state, Savepoint):
        for part in state:
            yield from _positions_in(part)
