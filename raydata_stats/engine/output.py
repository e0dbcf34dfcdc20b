"""Gathering a stage's outputs, and re-indexing its inputs' ledgers to them."""

from typing import Any

import numpy as np

from raydata_stats.engine.chunk import END, Chunk
from raydata_stats.engine.values import estimated_size
from raydata_stats.stats.ledger import Ledger, running_total

Owners = np.ndarray | int | None
"""For each used item, which of the coming outputs it went into (0 is the next). None means one each."""


class Output:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self.size = 0
        self._borrowed = False
        self._breaks: list[int] = []
        self._used: list[tuple[int, Ledger, Owners]] = []
        self._notes: list[tuple[int, Ledger]] = []

    def account(self, ledger: Ledger, owners: Owners) -> None:
        self._used.append((len(self.items), ledger, owners))

    def add(self, items: list[Any], breaks: list[int] | None = None, notes: Ledger | None = None) -> None:
        if not items:
            return
        self.size += 0 if items[0] is END else estimated_size(items, -1)
        start = len(self.items)
        if breaks:
            self._breaks += [start + index for index in breaks]
        if start and not self._borrowed:
            self.items += items
        else:  # copying a list touches every element, and most chunks are one list
            self.items, self._borrowed = self.items + items if start else items, not start
        if notes is not None:
            self.annotate(notes)

    def annotate(self, notes: Ledger) -> None:
        """Gives entries to the last outputs, which have none of their own yet."""
        self._notes.append((len(self.items) - len(notes), notes))

    @property
    def holds_entries(self) -> bool:
        """Whether entries wait for an output that is not made yet."""
        return any(ledger.series for _, ledger, _ in self._used)

    def take(self) -> Chunk:
        """The outputs so far. Entries that belong to the next one stay, folded."""
        ledger = self._inherited()
        if self._notes:
            ledger = ledger.joined(self._own())
        ends = bool(self.items) and self.items[-1] is END
        chunk = Chunk(self.items, self._breaks, Ledger(ledger.cost, dict(ledger.series)), ends=ends)
        self.items, self._breaks, self._notes, self.size = [], [], [], 0
        return chunk

    def _inherited(self) -> Ledger:
        used, self._used, outputs = self._used, [], len(self.items)
        if not used:
            return Ledger.blank(outputs)
        ledger = Ledger.concatenated([part for _, part, _ in used])
        if len(ledger) == outputs and _one_each(used):
            return ledger
        owners = np.concatenate([_owners(*entry) for entry in used])
        if len(used) > 1 and (owners[1:] < owners[:-1]).any():
            ledger = ledger.reordered(owners.argsort(kind="stable"))
        bounds = running_total(np.bincount(owners, minlength=outputs)[:outputs])
        settled = int(bounds[-1])
        if settled < len(ledger):
            self._used = [(0, ledger.slice(settled, len(ledger)).folded(), 0)]
        return ledger.slice(0, settled).regrouped(bounds)

    def _own(self) -> Ledger:
        parts, covered = [], 0
        for start, notes in [*self._notes, (len(self.items), Ledger.blank(0))]:
            parts += [Ledger.blank(start - covered), notes]
            covered = start + len(notes)
        return Ledger.concatenated([part for part in parts if len(part)])


def _one_each(used: list[tuple[int, Ledger, Owners]]) -> bool:
    expected = 0
    for start, ledger, owners in used:
        if start != expected or not (
            owners is None or (isinstance(owners, int) and len(ledger) == 1 and not owners)
        ):
            return False
        expected += len(ledger)
    return True


def _owners(start: int, ledger: Ledger, owners: Owners) -> np.ndarray:
    if owners is None:
        return np.arange(start, start + len(ledger))
    return np.full(len(ledger), start + owners) if isinstance(owners, int) else start + owners
