"""The entries that travel with a run of items, and are committed when those items are handed over."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.stats import run_length
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.origins import Origins, concatenated, side_by_side
from raydata_stats.stats.run_length import Numbers, as_array, constant, running_total
from raydata_stats.stats.totals import Totals, counter_name, tagged
from raydata_stats.stats.undelivered import cut_entry, furthest, held_entry, still_held

HISTOGRAM = "histogram"
BINNED = "binned"
"""Part of a histogram whose values were too many to carry: each entry is itself a `Histogram`."""
SCALAR = "scalar"
COUNTER = "counter"
TALLY = "tally"
"""A running count: its last value is the scalar `name::label`, and each entry adds to the counter."""
FACT = "fact"
"""Not a statistic: something that becomes true of the op `name` once the item is used."""
WARNING = "warning"
"""Not a statistic: `label` is a message for the loop's process to show."""
MARK = "mark"
"""Not a statistic: how far an op has got. Only the last value matters."""
FAILED = "failed"
"""Not a statistic: each value says where a call or a read failed."""
IGNORED = "ignored"
"""Not a statistic: each entry is an error that was dropped."""
IGNORED_ERROR = "ignored error"
"""Not a statistic: the value is the first failure that a pass dropped, in case the epoch gives nothing."""
HELD, CUT, OPENED, TAKEN = "held", "cut", "opened", "taken"
"""Not statistics: records that a stage takes or lets go of, which tokens of those if not all, the record that
an inner dataset is made of, and how much of that dataset is used. See `undelivered`."""

STATISTICS = (HISTOGRAM, BINNED, SCALAR, COUNTER, TALLY)

CONDENSE_ABOVE = 4096
_MOST_HELD = 16  # keys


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
    """One key's values for consecutive items. Item i has `values[offsets[i]:offsets[i + 1]]`.

    Without offsets it has `values[i]`, and any items past the last value have none. Of three items:

    Series([7, 8, 9], offsets=[0, 2, 2, 3])   the first has 7 and 8, the second nothing, the third 9
    Series([7, 8])                          the first has 7, the second 8, the third nothing
    """

    values: Numbers
    offsets: np.ndarray | None = None

    @classmethod
    def counted(cls, values: Numbers, counts: np.ndarray) -> "Series":
        """Item i has the next `counts[i]` values."""
        return cls(values, running_total(counts))

    def where(self, mask: np.ndarray) -> "Series":
        """With the values of only those items for which `mask` is true."""
        counts = np.diff(self.bounds(len(mask)))
        return Series.counted(as_array(self.values)[mask.repeat(counts)], counts * mask)

    def bounds(self, items: int) -> np.ndarray:
        return np.minimum(np.arange(items + 1), len(self.values)) if self.offsets is None else self.offsets


class Ledger:
    """For each item, its entries, its `cost` (the seconds of own time that went into it), and its `origins`.

    Moving or regrouping entries leaves the origins out, since the `Emitter` says what becomes of those.
    Many keys share one array of offsets. Each method works on that array once, and the results share again.
    """

    __slots__ = ("cost", "items", "origins", "series")

    def __init__(
        self, cost: Numbers, series: dict[Key, Series] | None = None, origins: Origins | None = None
    ) -> None:
        self.origins = origins
        self.cost = cost
        self.items = len(cost)
        self.series = series or {}

    def __len__(self) -> int:
        return self.items

    @classmethod
    def blank(cls, items: int) -> "Ledger":
        return cls(constant(0.0, items))

    def add(self, key: Key, later: Series) -> None:
        """Records a series over the same items, after what each already has."""
        if not len(later.values):
            return
        earlier = self.series.get(key)
        if earlier is not None:
            first, second = earlier.bounds(self.items), later.bounds(self.items)
            owners = [np.arange(self.items).repeat(np.diff(bounds)) for bounds in (first, second)]
            values = np.concatenate([as_array(earlier.values), as_array(later.values)])
            later = Series(values[np.concatenate(owners).argsort(kind="stable")], first + second)
        self.series[key] = later

    def add_held(self, origins: Origins | None, sign: int) -> None:
        """A stage takes (1) or lets go of (-1) each item's members."""
        if origins is not None:
            label, values, offsets = held_entry(origins, sign)
            self.add(Key(HELD, "", label), Series(values, offsets))
            if origins.spans is not None:
                self.add(Key(CUT, ""), Series(*cut_entry(origins, origins.spans[:, 0], sign)))

    def joined(self, later: "Ledger") -> "Ledger":
        """Both ledgers' entries, for the same items."""
        both = Ledger(run_length.added(self.cost, later.cost), dict(self.series))
        both.origins = side_by_side(self.origins, later.origins)
        for key, series in later.series.items():
            both.add(key, series)
        return both

    def slice(self, start: int, stop: int) -> "Ledger":
        if stop - start == self.items:
            return self
        kept, sliced = {}, {}
        for key, (values, offsets) in self.series.items():
            if offsets is None:
                if start < min(stop, len(values)):
                    kept[key] = Series(values[start:stop])
            elif (first := offsets.item(start)) < (last := offsets.item(stop)):
                if id(offsets) not in sliced:
                    own = offsets[start : stop + 1]
                    sliced[id(offsets)] = own - first if first else own
                kept[key] = Series(values[first:last], sliced[id(offsets)])
        return Ledger(self.cost[start:stop], kept, self.origins and self.origins.slice(start, stop))

    @classmethod
    def concatenated(cls, parts: Sequence["Ledger"], with_origins: bool = True) -> "Ledger":
        if len(parts) == 1:
            return parts[0]
        placed: dict[Key, list[tuple[int, Series]]] = {}
        items = 0
        for part in parts:
            for key, series in part.series.items():
                placed.setdefault(key, []).append((items, series))
            items += part.items
        whole = cls(run_length.concatenated([part.cost for part in parts]))
        joined = {}
        for key, pieces in placed.items():
            layout = tuple([(start, len(values), id(offsets)) for start, (values, offsets) in pieces])
            if layout not in joined:
                spans = [(start, len(values), offsets) for start, (values, offsets) in pieces]
                joined[layout] = run_length.joined_offsets(spans, items)
            values = run_length.concatenated([series.values for _, series in pieces])
            whole.series[key] = Series(values, joined[layout])
        if with_origins:
            whole.origins = concatenated([(part.origins, part.items) for part in parts])
        return whole

    def reordered(self, order: np.ndarray) -> "Ledger":
        """The items with these indices, which need not be all."""
        moved = Ledger(run_length.taken(self.cost, order))
        moves: dict[tuple[int, int], tuple[np.ndarray, np.ndarray | None]] = {}
        moves[self.items, id(None)] = order, None
        for key, series in self.series.items():
            if (layout := (len(series.values), id(series.offsets))) not in moves:
                moves[layout] = run_length.picked(series.bounds(self.items), order)
            picks, offsets = moves[layout]
            if len(picks):
                moved.series[key] = Series(run_length.taken(series.values, picks), offsets)
        return moved

    def regrouped(self, bounds: np.ndarray) -> "Ledger":
        """New item j takes the entries of the old items from `bounds[j]` up to `bounds[j + 1]`."""
        series, grouped = {}, {}
        for key, (values, offsets) in self.series.items():
            if offsets is not None:
                if id(offsets) not in grouped:
                    grouped[id(offsets)] = offsets.take(bounds)
                series[key] = Series(values, grouped[id(offsets)])
            else:
                full = len(values) == self.items
                series[key] = Series(values, bounds if full else np.minimum(bounds, len(values)))
        return Ledger(run_length.sums_between(self.cost, bounds), series)

    def condensed(self) -> "Ledger":
        """All entries as one item's, long series cut down to what committing them needs."""
        one = Ledger(constant(run_length.total(self.cost), 1))
        entries = {key: values for key, (values, _) in self.series.items()}
        held = [key for key in entries if key.kind == HELD]
        if (
            any(key.label[0] == "-" and len(entries[key]) > CONDENSE_ABOVE for key in held)
            or len(held) > _MOST_HELD
        ):
            entries[Key(HELD, "", "1")] = still_held([(key.label, entries.pop(key)) for key in held])
        for key, values in entries.items():
            if len(values) > CONDENSE_ABOVE:
                key, values = _condensed(key, values)
            one.add(key, Series(values, None if len(values) == 1 else np.array([0, len(values)])))
        return one

    def marks(self, items: int) -> dict[str, Any]:
        """The last value of each mark among the first `items` items."""
        found = {}
        for key, (values, bounds) in self.series.items():
            if key.kind == MARK and (
                count := min(items, len(values)) if bounds is None else int(bounds[items])
            ):
                found[key.name] = run_length.value_at(values, count - 1)
        return found

    def warnings(self) -> list[str]:
        return [key.label for key in self.series if key.kind == WARNING]

    def ignored_error(self) -> Any:
        series = self.series.get(Key(IGNORED_ERROR, ""))
        return None if series is None else as_array(series.values)[0]

    def facts(self) -> Iterator[tuple[str, str]]:
        return ((key.name, key.label) for key in self.series if key.kind == FACT)


def _condensed(key: Key, values: Numbers) -> tuple[Key, Numbers]:
    if key.kind in (FAILED, HELD, CUT, OPENED):
        return key, values
    if key.kind == TAKEN:
        return key, furthest(values)
    if key.kind in (MARK, IGNORED_ERROR):
        return key, as_array(values[-1:]).copy()
    if key.kind in (COUNTER, IGNORED):
        return key, constant(run_length.total(values), 1)
    if key.kind == TALLY:
        return key, run_length.counting(run_length.last(values) - len(values) + 1, len(values))
    if key.kind not in (HISTOGRAM, BINNED):
        return key, constant(run_length.last(values), 1)
    histogram = Histogram()
    _add_to(histogram, key.kind, [values])
    return key._replace(kind=BINNED), np.fromiter([histogram], object, 1)


def _add_to(histogram: Histogram, kind: str, parts: Sequence[Numbers]) -> None:
    if kind == HISTOGRAM:
        for values, times in run_length.weighted(parts):
            histogram.add(values, times)
    else:
        for binned in (each for part in parts for each in as_array(part)):
            histogram.merge(binned)


def commit(key: Key, parts: Sequence[Numbers], totals: Totals, scope: Scope, delimiter: str) -> None:
    """Adds the entries of one key's consecutive series to `totals`, under the names that `scope` gives."""
    name = tagged(scope.tag, key.name, delimiter)
    if key.kind in (HISTOGRAM, BINNED):
        _add_to(totals.histogram(name), key.kind, parts)
    elif key.kind == SCALAR:
        totals.scalars[name] = run_length.last(parts[-1])
    elif key.kind == COUNTER:
        amount = run_length.total(run_length.concatenated(parts))
        totals.increment(counter_name(scope.counter_prefix, name), key.label, amount)
    elif key.kind == TALLY:
        totals.scalars[f"{name}::{key.label}"] = run_length.last(parts[-1])
        totals.tallies.add(f"{name}::{key.label}")
        totals.increment(counter_name(scope.counter_prefix, name), key.label, sum(map(len, parts)))
