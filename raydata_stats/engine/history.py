"""What a run has done so far, so that a replay does the same.

Stages that call a function or read a file record two things in the ledger: how far they have got, as
*marks*, and where they failed. Both reach the loop with the items, and go back upstream as a `History`
when a stream is opened to resume or to recover.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.data.failure import FAILED_BEFORE, Failure
from raydata_stats.engine.node import PlannedOp, Shard
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.errors import StageDiedError
from raydata_stats.stats.ledger import FAILED, MARK, Key, Ledger, Series
from raydata_stats.stats.run_length import Numbers, counting

PASS, POSITION, CHECKSUM, CONTENT = "pass", "position", "checksum", "content"
"""The kinds of mark. `CONTENT` is a checksum of a generator's elements, or of an op's inner datasets."""
BY_RANK, UNSEEDED, UNSEEDED_VALUES, RESHUFFLED = "by rank", "unseeded", "unseeded values", "reshuffled"
"""Marks that an op has opened an inner dataset: with `shard="auto"`, whose order has no seed, that draws
anything without a seed, or whose order changes with each epoch."""
INNER_SHARD = "inner shard"
"""A mark whose value is the shard that an op's latest inner dataset takes, from `shard_as_mark`."""
NEXT = "next"
"""A mark for going on with other ranks: the part and record after a source's latest."""
DAMAGED, OVERTAKEN, DRAWS = "damaged", "overtaken", "draws"
"""Marks of what may prevent going on with other ranks: a file's read failed, an error went out ahead of a
batch that is begun, or an inner dataset draws random numbers."""
RAN_OUT = "ran out"
"""The mark of a mixture whose input has ended. The mark's name begins with the input's index."""
PASSING_ERROR = "passing error"
"""A mark for each of an op's failures that other ranks may not meet."""
LASTING, DIED, PASSING = range(3)
"""The kinds of failure. `ignore_errors` lets a death through, and a shard gives a passing error a turn."""
_MOST_SHARDS = 1 << 24
_RETRY_SECONDS = (0.0, 0.25, 1.0)
_QUICK_RETRIES = (0.0, 0.0)

Path = tuple[int, ...]


class PastFailure(NamedTuple):
    op: str
    path: Path
    position: int
    kind: int
    """`LASTING`, `DIED` or `PASSING`."""


class ReplayPlan(NamedTuple):
    """What one pass of one op is to do again."""

    failures: Mapping[int, int] = {}
    """The positions that failed, with the kind of each failure."""
    until: float = 0
    """Every position below `until` that is not in `failures` worked."""
    delays: tuple[float, ...] = ()
    """Seconds before each further try, if a position that worked before fails now."""
    unwanted: Unwanted | None = None
    """The positions that get None without a call, unless they failed."""

    def spares(self, position: int) -> bool:
        return self.unwanted is not None and not self.unwanted.is_wanted(position)

    def between(self, start: int, stop: int) -> "ReplayPlan | None":
        unwanted = self.unwanted and self.unwanted.between(start, stop)
        if start >= self.until and not self.failures and not unwanted:
            return None
        failures = {at: self.failures[at] for at in range(start, stop) if at in self.failures}
        is_replay = failures or unwanted or start < self.until
        return self._replace(failures=failures, unwanted=unwanted) if is_replay else None

    def error(self, position: int) -> Exception:
        """The loop has had the real error, so this stand-in is dropped with the rest of the replay."""
        return (RuntimeError, StageDiedError, ConnectionError)[self.failures[position]](FAILED_BEFORE)


class History(NamedTuple):
    failures: Mapping[tuple[str, Path], Mapping[int, int]] = {}
    """`ReplayPlan.failures`, by op id and by the pass's path."""
    marks: Mapping[str, Any] = {}
    """The last value of each mark that the loop has seen."""
    seen_before: bool = False
    """For an inner dataset, whose ops do not mark their position: whether it was opened before."""

    @classmethod
    def of(cls, failures: list[PastFailure], marks: Mapping[str, Any]) -> "History":
        by_pass: dict[tuple[str, Path], dict[int, int]] = {}
        for op, path, position, kind in failures:
            by_pass.setdefault((op, tuple(path)), {})[position] = kind
        return cls(by_pass, marks)

    def listed(self) -> list[PastFailure]:
        return [
            PastFailure(*key, *failure)
            for key, failures in self.failures.items()
            for failure in failures.items()
        ]

    def replay_plan(self, op: PlannedOp, path: Path) -> ReplayPlan:
        failures = self.failures.get((op.id, path), {})
        if op.parent:  # an inner dataset may run past where it had got, so real errors must not cost a wait
            return ReplayPlan(failures, np.inf if self.seen_before else 0, _QUICK_RETRIES)
        last = tuple(self.marks.get(mark_name(op, PASS), ()))
        until = self.marks.get(mark_name(op, POSITION), 0) if path == last else np.inf if path < last else 0
        return ReplayPlan(failures, until, _RETRY_SECONDS)

    def inside(self, op: PlannedOp, path: Path, number: int) -> "History":
        """The history for the dataset that `op` makes from its input item `number`."""
        if not self.marks:
            return self
        return self._replace(seen_before=number < self.replay_plan(op, path).until)


def mark_name(op: PlannedOp, kind: str) -> str:
    return f"{op.id} {kind}"


def mark_key(op: PlannedOp, kind: str) -> Key:
    return Key(MARK, mark_name(op, kind), op.label)


def shard_as_mark(shards: Iterable[Shard]) -> int:
    """One number for the shard that results from taking `shards` one after another."""
    count, index = 1, 0
    for parts, part in shards:
        count, index = count * parts, index + count * part
    return count * _MOST_SHARDS + index


def shard_in_mark(value: float) -> Shard:
    return divmod(int(value), _MOST_SHARDS)


class Progress:
    """Records how far one pass of an op has got, and where it failed."""

    def __init__(self, op: PlannedOp, path: Path, history: History) -> None:
        self.replay_plan = history.replay_plan(op, path)
        self._op = op
        self._path = path
        self._begun = False

    def record(self, ledger: Ledger, first: int, failures: Mapping[int, Failure]) -> None:
        """The items of `ledger` are at the positions from `first` on. `failures` are by position too."""
        self.mark(ledger, POSITION, counting(first + 1, len(ledger)))
        if passing := [at - first for at, failure in failures.items() if failure.may_pass]:
            counts = np.bincount(passing, minlength=len(ledger))
            ledger.add(mark_key(self._op, PASSING_ERROR), Series.counted(np.ones(len(passing), int), counts))
        if new := [at for at in failures if at not in self.replay_plan.failures]:
            entries = (self._entry(at, failures[at]) for at in new)
            counts = np.bincount(np.subtract(new, first), minlength=len(ledger))
            ledger.add(Key(FAILED, ""), Series.counted(np.fromiter(entries, object, len(new)), counts))

    def mark(self, ledger: Ledger, kind: str, values: Numbers) -> None:
        """Gives each item a mark of how far this pass has got."""
        if not self._op.parent:
            if not self._begun:
                ledger.add(mark_key(self._op, PASS), Series(np.fromiter([self._path], object, 1)))
            self._begun = True
            ledger.add(mark_key(self._op, kind), Series(values))

    def _entry(self, position: int, failure: Failure) -> tuple[PastFailure, Failure | None]:
        """Includes the failure itself if this call may have worked before, for the replay to raise."""
        kind = DIED if isinstance(failure.error, StageDiedError) else PASSING if failure.may_pass else LASTING
        past = PastFailure(self._op.id, self._path, position, kind)
        return past, failure if position < self.replay_plan.until else None


def failures_in(ledger: Ledger) -> list[tuple[PastFailure, Failure | None]]:
    series = ledger.series.get(Key(FAILED, ""))
    return [] if series is None else list(series.values)  # type: ignore[arg-type]


class GeneratorChangedError(StageDiedError):
    """Run again, a generator gave other elements, or a function made other inner datasets."""

    @classmethod
    def of(cls, label: str) -> "GeneratorChangedError":
        return cls(
            f"{label} cannot be replayed: run again, it gave other elements than before, so some would be "
            "lost or repeated. Seed what it draws, or draw the numbers in a random_map before it. Its files "
            "must not have changed"
        )


def passing_errors(ledger: Ledger) -> Iterator[tuple[str, str, np.ndarray]]:
    """The id and label of each op that met errors which may pass, with how many are on each item."""
    for key, series in ledger.series.items():
        is_wanted = key.kind == MARK and key.name.endswith(PASSING_ERROR)
        if is_wanted and (counts := np.diff(series.bounds(ledger.items))).any():
            yield key.name.split()[0], key.label, counts
