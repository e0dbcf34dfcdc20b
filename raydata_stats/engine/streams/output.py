"""Gathering a stage's outputs, and re-indexing the entries of what went into them."""

from collections.abc import Iterable

import numpy as np

from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.data.chunk import END, Chunk, Part, merged
from raydata_stats.engine.data.failure import Failure
from raydata_stats.stats.ledger import Ledger
from raydata_stats.stats.origins import Origins, concatenated
from raydata_stats.stats.run_length import Numbers, as_array, constant, counting

_MANY_ITEMS = 1024  # joining ledgers takes an offset for each item and key


class Output:
    def __init__(self) -> None:
        self.count = self.size = 0
        """Items and bytes so far."""
        self._parts: list[Part] = []
        self._ledgers: list[Ledger] = []
        self._together: list[int] = []  # the indices of the ledgers whose items count as one
        self._used = 0  # items in `_ledgers`
        self._ends: list[Numbers] = []  # for each output, how many items went into the outputs up to it
        self._one_each = True
        self._origins: list[tuple[Origins | None, int]] = []

    def add(
        self, parts: Iterable[Part], ledger: Ledger, origins: Origins | None, ends: np.ndarray | None = None
    ) -> None:
        """Output i was made of the items of `ledger` up to `ends[i]`, or else of item i alone.

        Items after the last of `ends` go into the next output, whenever that is made. The `origins` are
        those of the outputs.
        """
        count = self._append(parts, origins)
        self._one_each &= ends is None
        self._ends.append(counting(self._used + 1, count) if ends is None else ends + self._used)
        self._ledgers.append(ledger)
        self._used += ledger.items

    def add_together(self, parts: Iterable[Part], ledger: Ledger, origins: Origins | None = None) -> None:
        """All items of `ledger` went into the first output, which comes later if `parts` is empty."""
        count, items = self._append(parts, origins), ledger.items
        if items > _MANY_ITEMS:
            self._together.append(len(self._ledgers))
            items = 1
        self._one_each &= count == items <= 1
        self._ledgers.append(ledger)
        self._used += items
        if count:
            self._ends.append(constant(self._used, count))

    def _append(self, parts: Iterable[Part], origins: Origins | None) -> int:
        before = self.count
        for part in parts:
            if count := len(part):
                self._parts.append(part)
                self.count += count
                self.size += part.nbytes if isinstance(part, Block) else 0
        if self.count > before:
            self._origins.append((origins, self.count - before))
        return self.count - before

    @property
    def holds_entries(self) -> bool:
        """Whether entries wait for an output that is not made yet."""
        return any(ledger.series for ledger in self._ledgers)

    def take(self) -> Chunk:
        """The outputs so far. Entries that belong to the next output stay, condensed."""
        for index in self._together:  # not before, since an operator may still add entries for each item
            ledger = self._ledgers[index]
            self._ledgers[index] = ledger.regrouped(np.array([0, ledger.items]))
        whole, left = Ledger.concatenated(self._ledgers, with_origins=False), []
        if not self._one_each:
            bounds = np.concatenate([[0], *map(as_array, self._ends)], dtype=np.int64, casting="unsafe")
            if (settled := int(bounds[-1])) < whole.items:
                left = [whole.slice(settled, whole.items).condensed()]
            whole = whole.slice(0, settled).regrouped(bounds)
        parts = merged(self._parts)
        origins = concatenated(self._origins)
        ledger = Ledger(whole.cost, dict(whole.series), origins and origins.compacted())
        if origins:
            _name_failures(parts, origins)
        self._parts, self._ledgers, self._ends, self._origins, self._together = [], left, [], [], []
        self.count, self.size, self._used, self._one_each = 0, 0, len(left), not left
        return Chunk(parts, ledger, ends=bool(parts) and parts[-1] is END)


def _name_failures(parts: list[Part], origins: Origins) -> None:
    """A failure is named by the first stage that knows its origins."""
    position = 0
    for part in parts:
        if isinstance(part, Failure) and not part.sample and (own := origins.slice(position, position + 1)):
            part.sample = own.described()
        position += len(part)
