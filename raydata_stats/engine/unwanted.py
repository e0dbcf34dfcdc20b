"""The items of a stream that will be dropped unseen, by a replay or a `skip`.

Each stage tells its inputs which of their items go only into unwanted items. A map then gives None for them
without a call, and all else happens as ever: positions, failures and origins are those of the unbroken run.
"""

from typing import NamedTuple

import numpy as np

NO_NUMBERS = np.zeros(0, np.int64)


class Unwanted(NamedTuple):
    """All items with a number below `until`, but for those in `wanted`."""

    until: int
    wanted: np.ndarray = NO_NUMBERS
    """The numbers of the exceptions, sorted."""
    by_skip: bool = False
    """Whether some unwanted items have never been made, so that no history tells of their failures."""
    may_guess: bool = True
    """Whether a stage that has guessed wrong about its input can read the input again."""

    def are_wanted(self, start: int, stop: int) -> np.ndarray:
        mask = np.arange(start, stop) >= self.until
        low, high = self.wanted.searchsorted([start, stop])
        mask[self.wanted[low:high] - start] = True
        return mask

    def is_wanted(self, number: int) -> bool:
        at = self.wanted.searchsorted(number)
        return number >= self.until or bool(at < len(self.wanted) and self.wanted[at] == number)

    def between(self, start: int, stop: int) -> "Unwanted | None":
        """A copy for the items from `start` up to `stop`, or None if all of those are wanted."""
        if start >= self.until:
            return None
        low, high = self.wanted.searchsorted([start, stop])
        return (
            self._replace(wanted=self.wanted[low:high])
            if high - low < min(stop, self.until) - start
            else None
        )

    def moved(self, old: int, new: int) -> "Unwanted":
        """A copy for the items from `old` on, in which that item gets the number `new`."""
        wanted = self.wanted[self.wanted.searchsorted(old) :] + (new - old)
        return self._replace(until=max(self.until - old, 0) + new, wanted=wanted)

    def without(self, numbers: np.ndarray) -> "Unwanted":
        """A copy as numbered once the items with these sorted numbers are taken out."""
        wanted = self.wanted[~np.isin(self.wanted, numbers)] if len(numbers) else self.wanted
        until = self.until - int(numbers.searchsorted(self.until))
        return self._replace(until=until, wanted=wanted - numbers.searchsorted(wanted))

    def with_wanted(self, numbers: np.ndarray) -> "Unwanted":
        """The reverse of `without`. The items that are put in are wanted."""
        if not len(numbers):
            return self
        before = numbers - np.arange(len(numbers))
        count = int(before.searchsorted(self.until))
        wanted = np.union1d(self.wanted + before.searchsorted(self.wanted, "right"), numbers[:count])
        return self._replace(until=self.until + count, wanted=wanted)

    def in_groups(self, size: int) -> "Unwanted":
        """The input's unwanted items, if each output is made of `size` input items."""
        wanted = (
            (self.wanted[:, np.newaxis] * size + np.arange(size)).ravel() if len(self.wanted) else NO_NUMBERS
        )
        return self._replace(until=self.until * size, wanted=wanted)


ALL = Unwanted(1 << 60)
