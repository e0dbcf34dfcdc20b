"""Random numbers that can be read from any position, and that no NumPy release will change."""

import numpy as np


class Draws:
    def __init__(self, entropy: tuple[int, ...]) -> None:
        self._bits = np.random.PCG64(list(entropy))
        self._position = 0

    def raw(self, start: int, count: int) -> np.ndarray:
        """The 64-bit numbers from position `start` on."""
        self._bits.advance((start - self._position) % 2**128)
        self._position = start + count
        return np.asarray(self._bits.random_raw(count))

    def below(self, bound: int, start: int, count: int) -> list[int]:
        return (self.raw(start, count) % np.uint64(bound)).tolist()

    def fractions(self, start: int, count: int) -> np.ndarray:
        return (self.raw(start, count) >> np.uint64(11)) / 2.0**53

    def permutation(self, start: int, count: int) -> np.ndarray:
        return self.raw(start, count).argsort(kind="stable")
