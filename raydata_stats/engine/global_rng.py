"""Seeding the global generators of `random`, NumPy and PyTorch in actors, never in the loop's process.

A module that seeds them on import would otherwise make all actors draw the same numbers. A `key` here is any
plain value, and keys that differ give unrelated numbers.
"""

import hashlib
import random
import struct
import sys
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np

_TRIAL_CALLS = 256
_WATCHED_RUNS = 8


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]
    """Changes whenever a number is drawn."""


def imported_torch() -> Any:
    """PyTorch, or None unless something else has imported it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "manual_seed") else None


def _numpy_state() -> bytes:
    state: Any = np.random.get_state(legacy=False)["state"]
    return b"".join([np.asarray(part).tobytes() for part in state.values()])


def _generators() -> list[_Generator]:
    found = [_Generator(random.seed, random.getstate), _Generator(np.random.seed, _numpy_state)]
    if torch := imported_torch():
        cpu = torch.default_generator
        found.append(_Generator(cpu.manual_seed, lambda: cpu.get_state().numpy().tobytes()))
    return found


def _words(key: Any) -> tuple[int, ...]:
    """Eight numbers of 32 bits, which is all that NumPy and PyTorch use of a seed."""
    return struct.unpack("<8I", hashlib.sha256(repr(key).encode()).digest())


def seed_process(key: Any) -> None:
    words = _words(key)
    random.seed(words[0])
    np.random.seed(words[1])
    if torch := imported_torch():
        torch.manual_seed(words[2])  # also those of its GPUs


class DrawWatch:
    """Notices whether calls use a global generator. It looks at the first few runs, and then seldom."""

    def __init__(self) -> None:
        self.seen = False
        self._runs = 0

    def before(self) -> list[Any] | None:
        self._runs += 1
        if self.seen or (self._runs > _WATCHED_RUNS and self._runs % _WATCHED_RUNS**2):
            return None
        return [generator.state() for generator in _generators()]

    def after(self, before: list[Any] | None) -> None:
        if before is not None:
            self.seen |= any(
                each.state() != state for each, state in zip(_generators(), before, strict=False)
            )


class CallSeeder:
    """Seeds a worker actor's generators by the position of each element.

    Timing decides which worker gets an element, so a seed for each worker would not make a script repeat.
    Seeding takes microseconds, so after a trial only the generators that the function has been seen to use
    are seeded for each call, and the others once for each task.
    """

    def __init__(self) -> None:
        self._key: Any = None
        self._words: tuple[int, ...] = ()
        self._generators: list[_Generator] = []
        self._trial = _TRIAL_CALLS
        self._used: set[int] = set()  # indices into `_generators`
        self._states: dict[int, Any] = {}  # of the others, just after seeding

    def begin(self, key: Any, first: int) -> None:
        """Before a task whose first element is at position `first`, and before a class is built for it."""
        self._note_use()
        if key != self._key:
            self._key, self._words = key, _words(key)
            seed_process((key, first))

    def seeded(self, function: Callable[..., Any], first: int) -> Callable[..., Any]:
        """`function`, for calls on the elements from position `first` on."""
        if self._trial <= 0 and not self._used:
            self.seed_all(first)
            return function
        positions = count(first)

        def call(*parts: Any) -> Any:
            if (position := next(positions)) == first or self._trial > 0:
                self._trial -= 1
                self.seed_all(position)
            else:
                for index in self._used:
                    self._seed(index, position)
            return function(*parts)

        return call

    @property
    def has_begun(self) -> bool:
        return self._key is not None

    @property
    def has_drawn(self) -> bool:
        """Like `drew`, but without looking at the latest calls."""
        return bool(self._used)

    def drew(self) -> bool:
        """Whether the function has been seen to use any of the generators."""
        self._note_use()
        return bool(self._used)

    def _seed(self, index: int, position: int) -> None:
        """An odd stride gives each of 2**32 positions its own seed."""
        start, stride = self._words[2 * index], self._words[2 * index + 1] | 1
        self._generators[index].seed((start + stride * position) % 2**32)

    def seed_all(self, position: int) -> None:
        self._note_use()
        self._generators = _generators()  # a call may have imported PyTorch
        for index, generator in enumerate(self._generators):
            self._seed(index, position)
            if index not in self._used:
                self._states[index] = generator.state()

    def _note_use(self) -> None:
        self._used.update(i for i, state in self._states.items() if self._generators[i].state() != state)
        self._states.clear()
