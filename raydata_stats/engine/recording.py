"""Statistics recorded from inside a user's function. A statistic counts when its element does."""

import warnings
from collections.abc import Callable, Sized
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike

from raydata_stats.limits import checked_name
from raydata_stats.stats.ledger import COUNTER, HISTOGRAM, SCALAR, Key, Ledger, Scope, Series
from raydata_stats.stats.run_length import Numbers, concatenated, constant

_WORTH_COMPARING = 256  # so many equal values travel as two numbers

Sink = Callable[[str, str, str, np.ndarray], bool]
"""Takes an entry's kind, name, label and values. Returns whether the entry's call is still going on."""

current_sink: ContextVar[Sink | None] = ContextVar("raydata_stats.sink", default=None)
"""Where the entries of this thread or coroutine go. The asyncio tasks that a call starts inherit it."""


class Recorder:
    """While entered, takes this thread's entries. An entry belongs to the next of `results`."""

    def __init__(self, results: Sized) -> None:
        self._results = results
        self._entries: dict[tuple[str, str, str], list[tuple[int, Numbers]]] = {}

    def __enter__(self) -> "Recorder":
        self._outer = current_sink.get()
        current_sink.set(self._record)
        return self

    def __exit__(self, *_: object) -> None:
        current_sink.set(self._outer)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def _record(self, kind: str, name: str, label: str, values: np.ndarray) -> bool:
        self.record_for(len(self._results), kind, name, label, values)
        return True

    def record_for(self, call: int, kind: str, name: str, label: str, values: np.ndarray) -> None:
        """The calls must come in order."""
        alike = len(values) >= _WORTH_COMPARING and not (values != values[0]).any()
        kept = constant(values.item(0), len(values)) if alike else values
        self._entries.setdefault((kind, name, label), []).append((call, kept))

    def write(self, ledger: Ledger, scope: Scope | None) -> None:
        """Entries of a call that gave no result, such as a generator's last call, go with the last item."""
        for key, entries in self._entries.items():
            calls, values = zip(*entries, strict=True)
            counts = np.bincount(np.minimum(calls, len(ledger) - 1), list(map(len, values)), len(ledger))
            ledger.add(Key(*key, scope), Series.counted(concatenated(values), counts.astype(np.int64)))


def _record(kind: str, name: str, label: str, values: ArrayLike) -> None:
    checked_name("a statistic's name", name)
    sink = current_sink.get()
    if sink is None or not sink(kind, name, label, np.array(values, np.float64).ravel()):
        advice = "Outside a pipeline's function, use the StatsAggregator's method of the same name"
        warnings.warn(f"{name!r} was not recorded. {advice}.", stacklevel=3)


def is_in_call() -> bool:
    """Whether a stage is calling a function on this thread."""
    return current_sink.get() is not None


def add_to_histogram(name: str, values: ArrayLike) -> None:
    """Inside a pipeline's function, adds a number or an array of numbers to a histogram."""
    _record(HISTOGRAM, name, "", values)


def add_scalar(name: str, value: float) -> None:
    """Inside a pipeline's function, sets a scalar."""
    _record(SCALAR, name, "", float(value))


def increment_counter(name: str, label: str, value: float = 1) -> None:
    """Inside a pipeline's function, increments a counter."""
    _record(COUNTER, name, checked_name("a counter's label", label), float(value))
