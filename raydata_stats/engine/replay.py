"""Checking that a replay did what the run did before."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_stats.engine.chunk import Chunk
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.history import CHECKSUM, CONTENT, PASS, PastFailure, failures_in, mark_key
from raydata_stats.engine.node import Step
from raydata_stats.engine.stream import StreamAborted
from raydata_stats.errors import StageDiedError
from raydata_stats.stats.ledger import MARK, Ledger, Series
from raydata_stats.stats.run_length import constant

_MASK = (1 << 48) - 1  # a checksum stays exact as a float, and so in JSON
_FAILURE_WEIGHT = 1_000_003
_REMEDY = (
    "A function that decides which elements exist, such as a filter's, must decide the same when run again: "
    "draw its random numbers in a random_map before it. Files and sources must not have changed"
)


class GeneratorChangedError(StageDiedError):
    """Run again, a generator gave other elements."""

    @classmethod
    def of(cls, label: str) -> "GeneratorChangedError":
        return cls(f"{label} cannot be replayed: run again, the generator did not give the same elements")


class Checksum:
    """Of how a stage's outputs line up with its input: how many items went into each, and which failed."""

    def __init__(self, step: Step, saved: Any) -> None:
        self._key = mark_key(step, CHECKSUM)
        self._outputs, self._value, self._held = saved

    def saved(self) -> tuple[int, int, int]:
        return self._outputs, self._value, self._held

    def record(self, chunk: Chunk, used: np.ndarray | None, held: int) -> None:
        """Output i took `used[i]` new items, or else one. `held` more wait for the next output."""
        count = len(chunk)
        failed = [isinstance(part, Failure) for part in chunk.parts]
        if count and (used is not None or self._held or any(failed)):
            weights = np.zeros(count, np.int64) if used is None else used - 1
            weights[0] += self._held
            if any(failed):
                weights += _FAILURE_WEIGHT * np.repeat(failed, list(map(len, chunk.parts)))
            weights *= np.arange(self._outputs + 1, self._outputs + count + 1)
            weights[0] += self._value
            values = np.bitwise_and(weights.cumsum(out=weights), _MASK, out=weights)
            chunk.ledger.add(self._key, Series(values))
            self._value = int(values[-1])
        else:
            chunk.ledger.add(self._key, Series(constant(self._value, count)))
        self._outputs, self._held = self._outputs + count, held + (0 if count else self._held)


class Replay:
    """Follows the items that a stage makes or reads again, and drops."""

    def __init__(self, step: Step, unknown_failures: list[PastFailure], strict: bool) -> None:
        """`unknown_failures` gets those that the history lacks, as after a checkpoint of format 1."""
        self._strict = strict
        self._step = step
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
        """Raises unless every stage has got to where it was. The earliest that chose otherwise is named."""
        changed = [
            name
            for name, value in self._marks.items()
            if name in expected
            and value != (tuple(expected[name]) if name.endswith(PASS) else expected[name])
        ]
        if changed and self._strict:
            for label in (self._labels[name] for name in changed if name.endswith(CONTENT)):
                raise StreamAborted(failure=Failure(GeneratorChangedError.of(label), label))
            first = min(changed, key=lambda name: (not name.endswith(CHECKSUM), _upstream_first(name)))
            raise self._error(self._labels[first], "gave other elements than before")

    def ended_early(self, expected: Mapping[str, Any]) -> StreamAborted:
        self.check(expected)
        return self._error(self._step.label, "got fewer elements than before")

    def _error(self, label: str, what: str) -> StreamAborted:
        reason = f"{label} {what} when the run was replayed, so some would be lost or repeated. {_REMEDY}"
        return StreamAborted(failure=Failure(StageDiedError(reason), label))


def _upstream_first(name: str) -> list[float]:
    """Steps are numbered after their inputs, and an inner dataset's steps come before their parent."""
    return [*map(float, name.split()[0].split("/")), np.inf]
