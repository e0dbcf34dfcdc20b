"""What a stage takes its input to hold, when it works out which of that input's items are unwanted.

Which items go into an output may depend on where the input fails and where it ends. The history tells both.
Where the history cannot, as on another rank, a stage that guessed wrong begins again with what it learned.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from raydata_stats.engine.data.chunk import Chunk
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.history import LASTING, History, PastFailure, Path
from raydata_stats.engine.unwanted import Unwanted
from raydata_stats.stats.ledger import FAILED, Key, Ledger, Series


class Learned(NamedTuple):
    lengths: Mapping[int, int] = {}
    """By the index of an input, the number of its end."""
    may_guess: bool = True


class WrongGuess(Exception):
    def __init__(self, learned: Learned) -> None:
        self.learned = learned


def known_failures(history: History, name: str, path: Path, first: int) -> np.ndarray:
    """The sorted positions, from `first` on, that the history has under this name."""
    return np.array(sorted(at for at in history.failures.get((name, path), ()) if at >= first), np.int64)


def add_failures(ledger: Ledger, name: str, path: Path, items: list[int], first: int) -> None:
    """Puts these items, of which item 0 is at position `first`, in the history under this name."""
    entries = np.fromiter([(PastFailure(name, path, first + item, LASTING), None) for item in items], object)
    ledger.add(Key(FAILED, ""), Series.counted(entries, np.bincount(items, minlength=len(ledger))))


class Guess:
    """Checks each chunk of one input as it arrives."""

    def __init__(self, index: int, learned: Learned) -> None:
        self.unwanted: Unwanted | None = None
        self.length = learned.lengths.get(index)
        self.end_marked_as: tuple[Key, Path] | None = None
        """If the input's length makes a difference: the mark by which a replay will know it, and the pass."""
        self.is_safe = False
        """Whether the unwanted items are dropped whatever the input holds."""
        self.failures: frozenset[int] | None = None
        """The positions of the input's failures, unless they make no difference."""
        self.failed_calls: frozenset[int] = frozenset()
        self.listed_as: tuple[str, Path] | None = None
        """Under which name and pass the history is to get the input's failures."""
        self._index, self._learned = index, learned

    def check(self, chunk: Chunk, first: int) -> None:
        failed, stop = [], first
        for part in chunk.parts:
            if isinstance(part, Failure):
                failed.append(stop)
            stop += len(part)
        if self.listed_as and (new := [at - first for at in failed if at not in (self.failures or ())]):
            add_failures(chunk.ledger, *self.listed_as, new, first)
        if chunk.ends and self.end_marked_as:
            key, path = self.end_marked_as
            only_end = np.arange(len(chunk) + 1) // len(chunk)
            chunk.ledger.add(key, Series(np.fromiter([(*path, stop - 1)], object, 1), only_end))
        if self.unwanted is None or self.is_safe or first > (until := self.unwanted.until):
            return
        if self.failures is not None:
            expected = {at for at in self.failures if first <= at < min(stop, until)}
            if expected != {at for at in failed if at < until}:
                raise self._giving_up()
        if self.end_marked_as is None:
            return
        end = stop - chunk.ends
        if self.length is not None and self.length <= until and self.length < end:
            raise self._giving_up()
        if chunk.ends and end < until and end != self.length:
            raise WrongGuess(self._learned._replace(lengths={**self._learned.lengths, self._index: end}))

    def check_failure(self, position: int) -> None:
        """For a stage that makes calls too: its result at this position of the input is a failure."""
        is_known = position in self.failed_calls or position in (self.failures or ())
        if self.unwanted is not None and position < self.unwanted.until and not is_known:
            raise self._giving_up()

    def _giving_up(self) -> WrongGuess:
        return WrongGuess(Learned(may_guess=False))
