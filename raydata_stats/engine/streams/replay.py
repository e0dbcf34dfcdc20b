"""Checking that a replay did what the run did before."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_stats.engine.data.chunk import Chunk
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.history import (
    CHECKSUM,
    CONTENT,
    PASS,
    GeneratorChangedError,
    PastFailure,
    failures_in,
    mark_key,
)
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.streams.stream import StreamAborted
from raydata_stats.errors import StageDiedError
from raydata_stats.stats.ledger import MARK, Ledger, Series
from raydata_stats.stats.run_length import constant

_MASK = (1 << 48) - 1  # a checksum stays exact as a float, and so in JSON
_FAILURE_WEIGHT = 1_000_003
_REMEDY = (
    "A function that decides which elements exist, such as a filter's, must decide the same when run again: "
    "draw its random numbers in a random_map before it. Files and sources must not have changed"
)


class Checksum:
    """A checksum of how many input items went into each of a stage's outputs, and of which outputs failed.

    It is the sum, over the outputs, of each output's number times its weight. An element made of one item
    weighs 0, and each further item adds 1. So the sum does not depend on how the stream was cut into blocks
    and chunks.
    """

    def __init__(self, op: PlannedOp, saved: Any) -> None:
        self._key = mark_key(op, CHECKSUM)
        self._outputs, self._value, self._held = saved
        self._weights: list[tuple[int, np.ndarray]] = []

    def saved(self) -> tuple[int, int, int]:
        return self._outputs, self._value, self._held

    def add(self, first: int, ends: np.ndarray, items: int) -> None:
        """The chunk's output `first + i` used the `items` up to `ends[i]`. The rest go into later outputs."""
        weights = np.empty(len(ends) + 1, np.int64)
        weights[:-1], weights[-1] = ends, items + 1
        weights[1:] -= ends
        weights -= 1
        self._weights.append((first, weights))

    def record(self, chunk: Chunk) -> None:
        count = len(chunk)
        failed = [isinstance(part, Failure) for part in chunk.parts]
        if not (self._weights or self._held or any(failed)):
            chunk.ledger.add(self._key, Series(constant(self._value, count)))
            self._outputs += count
            return
        weights = np.zeros(count + 1, np.int64)
        weights[0] = self._held
        for first, added in self._weights:
            weights[first : first + len(added)] += added
        self._weights, self._held, weights = [], int(weights[-1]), weights[:-1]
        if count:
            if any(failed):
                weights += _FAILURE_WEIGHT * np.repeat(failed, list(map(len, chunk.parts)))
            weights *= np.arange(self._outputs + 1, self._outputs + count + 1)
            weights[0] += self._value
            values = np.bitwise_and(weights.cumsum(out=weights), _MASK, out=weights)
            chunk.ledger.add(self._key, Series(values))
            self._outputs, self._value = self._outputs + count, int(values[-1])


class Replay:
    """Follows the items that a stage makes or reads again, and drops."""

    def __init__(self, op: PlannedOp, unknown_failures: list[PastFailure], strict: bool) -> None:
        """`unknown_failures` gets failures that the history lacks, as after a checkpoint that lists none."""
        self._strict = strict
        self._op = op
        self._unknown_failures = unknown_failures
        self._marks: dict[str, Any] = {}
        self._labels: dict[str, str] = {}

    def drop(self, ledger: Ledger) -> None:
        for past, failure in failures_in(ledger):
            if failure is not None:
                failure.error.add_note("This worked before, and failed each time while the run was replayed.")
                raise StreamAborted(failure=failure)
            self._unknown_failures.append(past)
        self._marks |= ledger.marks(len(ledger))
        self._labels |= {key.name: key.label for key in ledger.series if key.kind == MARK}

    def check(self, expected: Mapping[str, Any]) -> None:
        """Raises unless every stage is back where it was. Names the earliest stage that chose otherwise."""
        changed = [
            name
            for name, value in self._marks.items()
            if name in expected
            and value != (tuple(expected[name]) if name.endswith(PASS) else expected[name])
        ]
        if changed and self._strict:
            first = min(changed, key=_most_telling_first)
            if first.endswith(CONTENT):
                label = self._labels[first]
                raise StreamAborted(failure=Failure(GeneratorChangedError.of(label), label))
            raise self._error(self._labels[first], "gave other elements than before")

    def ended_early(self, expected: Mapping[str, Any]) -> StreamAborted:
        self.check(expected)
        if self._op.parent:  # the parent's function has made another dataset than before
            return self._error(self._op.parent, "gave other elements than before")
        return self._error(self._op.label, "got fewer elements than before")

    def _error(self, label: str, what: str) -> StreamAborted:
        reason = f"{label} {what} when the run was replayed, so some would be lost or repeated. {_REMEDY}"
        return StreamAborted(failure=Failure(StageDiedError(reason), label))


def _most_telling_first(name: str) -> tuple[bool, list[float], bool]:
    """Ops are numbered after their inputs, and an inner dataset's ops come before their parent."""
    place = [*map(float, name.split()[0].split("/")), np.inf]
    return not name.endswith((CHECKSUM, CONTENT)), place, not name.endswith(CONTENT)
