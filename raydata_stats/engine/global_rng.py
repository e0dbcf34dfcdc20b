"""Seeding, in actors, the generators that a function draws from. The loop's own generators are never seeded.

Actors seed the global generators of `random`, NumPy and PyTorch, and the generators that a function or source
holds. Every actor gets a copy of a held generator, and a module may seed the global ones on import, so
without seeding all actors and epochs would draw the same numbers.

A `key` is a tuple of plain values, and keys that differ give unrelated numbers. Its first value is the
script's seed.
"""

import functools
import gc
import hashlib
import pickle
import random
import struct
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.data.dataset_storage import DatasetStorage

_TRIAL_CALLS = 256
_WATCHED_RUNS = 8
_MOST_SEEDED_PER_CALL = 32  # a source may hold a generator for each of its items
_MOST_OBJECTS_SEARCHED = 100_000
_GLOBAL_NAMES = ("random", "numpy", "torch")

Key = tuple[Any, ...]


class Held(NamedTuple):
    """A generator that a function or source holds."""

    generator: Any
    base: Key
    """Takes the place of the script's seed, so a script that seeds only this generator repeats too."""


class _Process:
    """The generators that this actor's job holds, and what they were last seeded with."""

    def __init__(self) -> None:
        self.held: dict[Hashable, Held] | None = None  # None outside an actor
        self.seeded: tuple[Key, int] | None = None


_process = _Process()


def imported_torch() -> Any:
    """PyTorch, or None unless something else has imported it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "manual_seed") else None


def global_generators() -> dict[str, Any]:
    functions: tuple[Any, Any] = random.random, np.random.random
    found = {"random": functions[0].__self__, "numpy": functions[1].__self__}
    return found | ({"torch": torch.default_generator} if (torch := imported_torch()) else {})


def is_generator(kind: type) -> bool:
    """NumPy's `Generator` does not count, since its state lies in its `BitGenerator`."""
    if issubclass(kind, (random.Random, np.random.RandomState, np.random.BitGenerator)):
        return not issubclass(kind, random.SystemRandom)
    return kind.__name__ == "Generator" and kind is getattr(imported_torch(), "Generator", None)


def _state(generator: Any) -> Any:
    """A value that changes whenever a number is drawn."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps((generator.state, getattr(generator.seed_seq, "n_children_spawned", 0)))
    return generator.get_state().numpy().tobytes()


def state_digest(generator: Any) -> str:
    return hashlib.sha256(pickle.dumps(_state(generator))).hexdigest()


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        type(generator).__init__(generator, seed)  # setting its state would leave `spawn` repeating
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed)
        except TypeError:  # its bits are not from a Mersenne Twister
            generator.set_state(getattr(np.random, generator.get_state(False)["bit_generator"])(seed).state)
    else:
        generator.manual_seed(seed)


def _words(key: Any) -> tuple[int, ...]:
    """Eight numbers of 32 bits, which is all that NumPy and PyTorch use of a seed."""
    return struct.unpack("<8I", hashlib.sha256(repr(key).encode()).digest())


def begin_job() -> None:
    """Makes this process an actor whose job holds no generator yet."""
    _process.held, _process.seeded = {}, None


def hold(name: Hashable, held: Held) -> Any:
    """Adds a generator to those that this actor seeds. Returns the first generator given under `name`."""
    if _process.held is None:
        return held.generator
    if _process.held.setdefault(name, held) is held:
        _seed_held(held)
    return _process.held[name].generator


def _seed_held(held: Held) -> None:
    if _process.seeded is not None:
        key, position = _process.seeded
        _seed(held.generator, _words((held.base, key[1:], position))[0])


def seed_process(key: Key, position: int, held_position: int) -> None:
    """Seeds all generators for a stream that starts at `position`, so a resumed stream draws new numbers."""
    words = _words((key, position))
    random.seed(words[0])
    np.random.seed(words[1])
    if torch := imported_torch():
        torch.manual_seed(words[2])  # also the generators of its GPUs
    _process.seeded = key, held_position
    for held in list((_process.held or {}).values()):
        _seed_held(held)


def build(kind: Callable[[], Any], storage: DatasetStorage) -> Any:
    """Builds a worker's instance of a class, whose constructor may give every instance the same seed."""
    instance, builds = kind(), storage.part("generators").contents
    builds.append(own := list[Held]())
    number = next(index for index, each in enumerate(builds) if each is own)
    for generator in _generators_in(instance):
        own.append(held := Held(generator, (state_digest(generator), number)))
        if number:  # for another thread of this process
            _seed(generator, _words(held.base)[0])
        hold(id(generator), held)
    return instance


def hold_built(storage: DatasetStorage) -> None:
    """Holds the generators of the instances that earlier jobs built."""
    for own in storage.part("generators").contents:
        for held in own:
            hold(id(held.generator), held)


def _generators_in(instance: Any) -> list[Any]:
    """The generators that only an instance's attributes lead to, the nearest first."""
    shared = [*global_generators().values(), *(held.generator for held in (_process.held or {}).values())]
    seen, queue, found = set(map(id, shared)), deque([instance]), []
    while queue and len(seen) < _MOST_OBJECTS_SEARCHED:
        if id(value := queue.popleft()) not in seen:
            seen.add(id(value))
            if is_generator(kind := type(value)):
                found.append(value)
            elif kind is types.FunctionType:
                queue += [value.__closure__, value.__defaults__]
            elif not issubclass(kind, (type, types.ModuleType, types.FrameType)):
                queue += gc.get_referents(value)[: _MOST_OBJECTS_SEARCHED // 100]
    return found


class DrawWatch:
    """Notices whether calls use a global generator. It looks at the first runs of calls, then seldom."""

    def __init__(self) -> None:
        self.seen = False
        self._runs = 0

    def before(self) -> list[Any] | None:
        self._runs += 1
        if self.seen or (self._runs > _WATCHED_RUNS and self._runs % _WATCHED_RUNS**2):
            return None
        return list(map(_state, global_generators().values()))

    def after(self, before: list[Any] | None) -> None:
        if before is not None:
            self.seen |= list(map(_state, global_generators().values()))[: len(before)] != before


class _Seeds(NamedTuple):
    """A generator, and its seed for each position. An odd stride gives 2**32 positions different seeds."""

    generator: Any
    start: int
    stride: int

    def seed(self, position: int) -> None:
        _seed(self.generator, (self.start + (self.stride | 1) * position) % 2**32)


_kept_words = functools.lru_cache(maxsize=2 * _MOST_SEEDED_PER_CALL)(_words)


def _all_seeds(key: Key) -> dict[Hashable, _Seeds]:
    found: dict[Hashable, _Seeds] = {}
    for name, generator in global_generators().items():
        index = 2 * _GLOBAL_NAMES.index(name)
        found[name] = _Seeds(generator, *_kept_words(key)[index : index + 2])
    for held_as, held in islice((_process.held or {}).items(), _MOST_SEEDED_PER_CALL):
        found[held_as] = _Seeds(held.generator, *_kept_words((held.base, key[1:]))[:2])
    return found


class CallSeeder:
    """Seeds a worker actor's generators by the position of each element.

    Timing decides which worker gets an element, so a seed for each worker would not make a script repeat.
    Seeding takes microseconds, so after a trial only the generators that the function has been seen to use
    are seeded for each call, and the others once for each task.
    """

    def __init__(self) -> None:
        self._key: Key = ()
        self._seeds: dict[Hashable, _Seeds] = {}
        self._trial = _TRIAL_CALLS
        self._used: set[Hashable] = set()
        self._states: dict[Hashable, Any] = {}  # of the unused generators, just after seeding

    def begin(self, key: Key, first: int) -> None:
        """Called before a task that begins at position `first`, and before a class is built for the task."""
        self._note_use()
        if key != self._key:
            self._key = key
            seed_process(key, first, first)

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
                for name in self._used:
                    self._seeds[name].seed(position)
            return function(*parts)

        return call

    @property
    def has_begun(self) -> bool:
        return bool(self._key)

    @property
    def has_drawn(self) -> bool:
        """Like `drew`, but without looking at the latest calls."""
        return bool(self._used)

    def drew(self) -> bool:
        """Whether the function has been seen to use any of the generators."""
        self._note_use()
        return bool(self._used)

    def seed_all(self, position: int) -> None:
        self._note_use()
        self._seeds = _all_seeds(self._key)  # a call may have imported PyTorch, or a module with a generator
        for name, seeds in self._seeds.items():
            seeds.seed(position)
            if name not in self._used:
                self._states[name] = _state(seeds.generator)

    def _note_use(self) -> None:
        states = self._states
        self._used.update(name for name in states if _state(self._seeds[name].generator) != states[name])
        states.clear()
