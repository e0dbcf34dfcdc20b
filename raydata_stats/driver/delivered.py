"""What the loop has got from each source, which is the true mixture."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from raydata_stats.engine.history import RAN_OUT
from raydata_stats.engine.node import PlannedOp
from raydata_stats.operators.pack import Pack
from raydata_stats.operators.sample import SampleFromDatasets
from raydata_stats.plan.sources import Source, all_sources
from raydata_stats.stats.ledger import COUNTER, MARK, SCALAR, Key, Ledger, Series
from raydata_stats.stats.origins import RECORD_BITS, SPAN_BITS, Origins
from raydata_stats.stats.run_length import as_array, constant
from raydata_stats.stats.telemetry import StageStats
from raydata_stats.stats.undelivered import repeat_in


class _Sums(NamedTuple):
    """Each counter is keyed by the source's index among the plan's sources."""

    elements: Counter[int]
    tokens: Counter[int]
    passes: Counter[int]
    ran_out: Counter[int]
    """The number of the loop's item with which a source was known to have run out, from 1."""

    def plus(self, later: "_Sums") -> "_Sums":
        added = self.elements + later.elements, self.tokens + later.tokens
        return _Sums(*added, self.passes | later.passes, Counter({**later.ran_out, **self.ran_out}))


class Deliveries:
    """Counts what each source has delivered, in pipelines that mix or pack."""

    def __init__(self, op: PlannedOp, marks: Mapping[str, Any]) -> None:
        self._sources = sources = all_sources(op)
        self._counts = any(isinstance(each.node, SampleFromDatasets | Pack) for each in op.walk())
        below = dict[str, list[int]]()
        for index, source in enumerate(sources):
            for each in source.op, *source.later:
                below.setdefault(each.id, []).append(index)
        self._source_of = {op_id: found[0] for op_id, found in below.items() if len(found) == 1}
        self._ended_by = {
            f"{each.id} {place} {RAN_OUT}": below[cast(PlannedOp, given).id]
            for each in op.walk()
            for place, given in enumerate(each.inputs)
        }
        ended = Counter({index: 1 for name in marks for index in self._ended_by.get(name, ())})
        start = _Sums(Counter(), Counter(), Counter(), ended)
        self._state = -1, start, start
        """The number of the first item that was added last, and the sums without and with those items."""

    def with_entries(self, ledger: Ledger, first: int, failures: Sequence[int]) -> Ledger:
        """Counts the items from number `first` on, in place of any given with that number before."""
        if not self._counts:
            return ledger
        sums, (number, before, latest) = self._sums(ledger, first, failures), self._state
        before = before if number == first else latest
        self._state = first, before, (total := before.plus(sums))
        ledger = Ledger(ledger.cost, dict(ledger.series))
        for index in sums.elements.keys() | sums.tokens.keys() | sums.ran_out.keys():
            op = self._sources[index].named
            for kind, name, label, value in (
                (COUNTER, op.name, "elements_delivered", sums.elements[index]),
                (COUNTER, op.name, "tokens_delivered", sums.tokens[index]),
                (SCALAR, f"{op.name}::passes", "", total.passes[index]),
                (SCALAR, f"{op.name}::ran_out", "", min(total.ran_out[index], 1)),
            ):
                if value:
                    ledger.series[Key(kind, name, label, op.scope)] = Series(constant(value, 1))
        return ledger

    def _sums(self, ledger: Ledger, first: int, failures: Sequence[int]) -> _Sums:
        sums = _Sums(Counter(), Counter(), Counter(), Counter())
        if (origins := ledger.origins) is not None:
            if failures:
                origins = origins.take(np.delete(np.arange(len(ledger)), failures))
            for index, count, tokens, passes in self._by_reading(origins):
                sums.elements[index] += count
                sums.tokens[index] += tokens
                sums.passes[index] = max(sums.passes[index], passes)
        for key, series in ledger.series.items():
            if key.kind == MARK and key.name in self._ended_by:
                item = first + int(series.bounds(len(ledger)).searchsorted(1))
                sums.ran_out.update(dict.fromkeys(self._ended_by[key.name], item))
        return sums

    def _by_reading(self, origins: Origins | None) -> Iterable[tuple[int, int, int, int]]:
        """A source, some of its elements and their tokens, and the pass that those are of, from 1."""
        if origins is None:
            return
        readings, size = as_array(origins.codes) >> RECORD_BITS, len(origins.readings)
        counts = np.bincount(readings, minlength=size)
        elements, tokens = counts, np.zeros_like(counts)
        if origins.spans is not None:  # an element that is split counts with its first token
            elements = np.bincount(readings[origins.spans[:, 0] >> SPAN_BITS == 0], minlength=size)
            tokens = np.bincount(readings, origins.spans[:, 1], size)
        for at in counts.nonzero()[0].tolist():
            reading = origins.readings[at]
            if (index := self._source_of.get(reading.source.partition("/")[0])) is not None:
                passes = 1 + (repeat_in(reading.path) if self._sources[index].repeat else 0)
                yield index, int(elements[at]), int(tokens[at]), passes

    def telling(
        self, stages: Callable[[bool], list[StageStats]], settle: Callable[[], None]
    ) -> Callable[[bool], list[StageStats]]:
        """Adds to the stages' telemetry what only the loop knows. `settle` counts all that it has taken."""

        def told(fresh: bool) -> list[StageStats]:
            settle()
            sums, changes = self._state[2], dict[str, dict[str, Any]]()
            for index, source in enumerate(self._sources):
                if self._counts:
                    values = (each[index] for each in sums)
                    names = "delivered", "tokens_delivered", "pass_delivered", "ran_out"
                    changes[source.named.name] = dict(zip(names, values, strict=True), source=_name(source))
                if _has_fixed_shard(source):
                    changes.setdefault((source.sharder or source.reader or source.op).name, {})[
                        "fixed_shard"
                    ] = True
            return [
                replace(each, **changes[each.name]) if each.name in changes else each
                for each in stages(fresh)
            ]

        return told if self._counts or any(map(_has_fixed_shard, self._sources)) else stages


def _has_fixed_shard(source: Source) -> bool:
    return source.shard[0] > 1 and source.files is not None and not source.op.node.reshuffles


def _name(source: Source) -> str:
    """The source's label, under the name that its statistics have."""
    return f"{source.named.name}({source.files.detail})" if source.files else source.named.label
