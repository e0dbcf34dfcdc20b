"""Random numbers that can be read from any position, and that no NumPy release will change."""

import numpy as np


class SeekableRng:
    def __init__(self, entropy: tuple[int, ...]) -> None:
        self._bits = np.random.PCG64(list(entropy))
        self._position = 0

    def raw(self, start: int, count: int) -> np.ndarray:
        """The 64-bit numbers from position `start` on."""
        self._bits.advance((start - self._position) % 2**128)
        self._position = start + count
        return np.asarray(self._bits.random_raw(count))

    def below(self, bound: int, start: int, count: int) -> np.ndarray:
        return (self.raw(start, count) % np.uint64(bound)).view(np.int64)

    def fractions(self, start: int, count: int) -> np.ndarray:
        return (self.raw(start, count) >> np.uint64(11)) / 2.0**53

    def permutation(self, start: int, count: int) -> np.ndarray:
        """The order that sorts the next `count` numbers.

        Sorting is many times quicker than `argsort`, so each number's index replaces its lowest bits, and the
        few numbers that then tie are put in order afterwards.
        """
        keys, low = self.raw(start, count), np.uint64((1 << count.bit_length()) - 1)
        keys &= ~low
        keys |= (scratch := np.arange(count, dtype=np.uint64))
        keys.sort()
        (ties,) = (np.bitwise_xor(keys[1:], keys[:-1], out=scratch[1:]) <= low).nonzero()
        keys &= low
        order = keys.view(np.int64)
        if len(ties):
            tied = np.union1d(ties, ties + 1)
            numbers = np.concatenate([self.raw(start + index, 1) for index in order[tied].tolist()])
            order[tied] = order[tied][numbers.argsort(kind="stable")]
        return order
