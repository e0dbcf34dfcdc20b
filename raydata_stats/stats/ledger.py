"""The entries that travel with a run of items, and are committed when those items are handed over."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.totals import Totals, counter_name, tagged

HISTOGRAM = "histogram"
SCALAR = "scalar"
COUNTER = "counter"
TALLY = "tally"
"""A running count: its last value is the scalar `name::label`, and each entry steps the counter."""
FACT = "fact"
"""Not a statistic: something that becomes true of the step `name` once the item is used."""

FOLD_ABOVE = 4096
_WORTH_RUNS = 2048


class Scope(NamedTuple):
    """Where a `set_stats_aggregator` sends the entries made upstream of it."""

    address: str
    tag: str
    counter_prefix: str


class Key(NamedTuple):
    kind: str
    name: str
    label: str = ""
    scope: Scope | None = None


class Series(NamedTuple):
    """`values[marks[i]:marks[i + 1]]` belong to item i, and without marks `values[i]` does.

    A folded histogram is one value, a `Histogram`.
    """

    values: np.ndarray
    marks: np.ndarray | None = None

    @classmethod
    def counted(cls, values: np.ndarray, counts: np.ndarray) -> "Series":
        """Item i has the next `counts[i]` values."""
        return cls(values, running_total(counts))

    def bounds(self) -> np.ndarray:
        return np.arange(len(self.values) + 1) if self.marks is None else self.marks

    def owners(self) -> np.ndarray:
        counts = np.diff(self.bounds())
        return np.arange(len(counts)).repeat(counts)


def running_total(counts: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """0, then the cumulative sums."""
    total: np.ndarray = np.empty(len(counts) + 1, dtype)
    total[0] = 0
    counts.cumsum(out=total[1:])
    return total


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Each run of equal values and its length, if they are few: calls timed together share their time."""
    if len(values) < _WORTH_RUNS:
        return None
    changes = values[1:] != values[:-1]
    if np.count_nonzero(changes) * 8 > len(values):
        return None
    starts = np.concatenate([[0], changes.nonzero()[0] + 1, [len(values)]])
    return values[starts[:-1]], starts[1:] - starts[:-1]


class Ledger:
    """For each item, its entries and its `cost`: the seconds of own time that went into it."""

    __slots__ = ("cost", "series")

    def __init__(self, cost: np.ndarray, series: dict[Key, Series] | None = None) -> None:
        self.cost = cost
        self.series = series or {}

    def __len__(self) -> int:
        return len(self.cost)

    @classmethod
    def blank(cls, items: int) -> "Ledger":
        return cls(np.zeros(items))

    def add(self, key: Key, later: Series) -> None:
        """Records a series over the same items, after what each already has."""
        if not len(later.values):
            return
        earlier = self.series.get(key)
        if earlier is not None:
            order = np.concatenate([earlier.owners(), later.owners()]).argsort(kind="stable")
            later = Series(
                np.concatenate([earlier.values, later.values])[order], earlier.bounds() + later.bounds()
            )
        self.series[key] = later

    def joined(self, later: "Ledger") -> "Ledger":
        """Both ledgers' entries, for the same items."""
        both = Ledger(self.cost + later.cost, dict(self.series))
        for key, series in later.series.items():
            both.add(key, series)
        return both

    def slice(self, start: int, stop: int) -> "Ledger":
        if stop - start == len(self.cost):
            return self
        kept = {}
        for key, (values, marks) in self.series.items():
            first, last = (start, stop) if marks is None else (marks[start], marks[stop])
            if last > first:
                own = None if marks is None else marks[start : stop + 1]
                kept[key] = Series(values[first:last], own - first if first and own is not None else own)
        return Ledger(self.cost[start:stop], kept)

    @classmethod
    def concatenated(cls, parts: Sequence["Ledger"]) -> "Ledger":
        if len(parts) == 1:
            return parts[0]
        placed: dict[Key, list[tuple[int, Series]]] = {}
        items = 0
        for part in parts:
            for key, series in part.series.items():
                placed.setdefault(key, []).append((items, series))
            items += len(part.cost)
        whole = cls(np.concatenate([part.cost for part in parts]) if parts else np.zeros(0))
        for key, pieces in placed.items():
            values = np.concatenate([series.values for _, series in pieces])
            one_each = len(values) == items and all(series.marks is None for _, series in pieces)
            whole.series[key] = Series(values, None if one_each else _joined_marks(pieces, items))
        return whole

    def reordered(self, order: np.ndarray) -> "Ledger":
        moved = Ledger(self.cost[order])
        for key, (values, marks) in self.series.items():
            if marks is None:
                moved.series[key] = Series(values[order])
                continue
            counts = np.diff(marks)[order]
            new = running_total(counts)
            picks = np.repeat(marks[order] - new[:-1], counts) + np.arange(new[-1])
            moved.series[key] = Series(values[picks], new)
        return moved

    def regrouped(self, bounds: np.ndarray) -> "Ledger":
        """New item j takes the entries of the old items from `bounds[j]` up to `bounds[j + 1]`."""
        spent = running_total(self.cost, np.float64).take(bounds)
        series = {
            key: Series(values, bounds if marks is None else marks.take(bounds))
            for key, (values, marks) in self.series.items()
        }
        return Ledger(spent[1:] - spent[:-1], series)

    def folded(self) -> "Ledger":
        """All entries as one item's, long series cut down to what committing them needs."""
        one = Ledger(self.cost.sum(keepdims=True))
        for key, (values, _) in self.series.items():
            if len(values) > FOLD_ABOVE:
                values = _fold(key.kind, values)
            one.series[key] = Series(values, np.array([0, len(values)]))
        return one

    def facts(self) -> Iterator[tuple[str, str]]:
        return ((key.name, key.label) for key in self.series if key.kind == FACT)


def _joined_marks(pieces: list[tuple[int, Series]], items: int) -> np.ndarray:
    """The marks over `items` items of series that each begin at a given item."""
    marks = np.empty(items + 1, np.int64)
    filled = entries = 0
    for start, series in pieces:
        own = series.bounds()
        marks[filled:start] = entries
        filled = start + len(own)
        np.add(own, entries, out=marks[start:filled])
        entries += len(series.values)
    marks[filled:] = entries
    return marks


class _Steps(NamedTuple):
    """A folded tally."""

    steps: int
    last: float


def _fold(kind: str, values: np.ndarray) -> np.ndarray:
    if kind == COUNTER:
        return values.sum(keepdims=True)
    if kind not in (HISTOGRAM, TALLY):
        return values[-1:].copy()
    folded = np.empty(1, object)
    folded[0] = _histogram(values) if kind == HISTOGRAM else _steps(values)
    return folded


def _histogram(values: np.ndarray) -> Histogram:
    if values.dtype != object:
        histogram = Histogram()
        histogram.add(*(runs(values) or (values,)))
        return histogram
    histogram = Histogram([value for value in values if not isinstance(value, Histogram)])
    for value in values:
        if isinstance(value, Histogram):
            histogram.merge(value)
    return histogram


def _steps(values: np.ndarray) -> _Steps:
    if values.dtype != object:
        return _Steps(len(values), float(values[-1]))
    steps = sum(value.steps if isinstance(value, _Steps) else 1 for value in values)
    return _Steps(steps, values[-1].last if isinstance(values[-1], _Steps) else float(values[-1]))


def commit(key: Key, values: np.ndarray, totals: Totals, scope: Scope, delimiter: str) -> None:
    """Adds one series' entries to `totals`, under the names that `scope` gives them."""
    name = tagged(scope.tag, key.name, delimiter)
    if key.kind == HISTOGRAM:
        totals.histogram(name).merge(_histogram(values))
    elif key.kind == SCALAR:
        totals.scalars[name] = float(values[-1])
    elif key.kind == COUNTER:
        totals.increment(counter_name(scope.counter_prefix, name), key.label, values.sum().item())
    elif key.kind == TALLY:
        steps, totals.scalars[f"{name}::{key.label}"] = _steps(values)
        totals.tallies.add(f"{name}::{key.label}")
        totals.increment(counter_name(scope.counter_prefix, name), key.label, steps)
