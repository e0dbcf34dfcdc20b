"""The seed that a run's actors get from the global generators of the user's script.

A DataLoader draws its seed, which shifts every number that the script draws later. Here the generators' state
is only read, and hashed. The epochs of one `Dataset` differ by their numbers. But a script that builds its
pipeline anew for each epoch begins epoch 0 every time, perhaps without a draw in between, so such runs are
counted. Setting the seed again starts the count again. The state cannot show that the same seed was set
again, so that is told from what else each library's seeding changes.
"""

import hashlib
import random
from contextlib import suppress
from typing import Any

import numpy as np

from raydata_stats.actors.shipping.rebuilds import Rebuilds
from raydata_stats.engine.global_rng import global_generators, imported_torch
from raydata_stats.engine.node import Node

_LARGEST_USUAL_SEED = 2**40  # unseeded, PyTorch takes 64 random bits
_SEEN = np.random.SeedSequence(0)

_rebuilds: dict[tuple[bytes, tuple[Any, ...]], Rebuilds] = {}
"""The counts of runs. The only key is the last run's generator state and PyTorch's notes of seeding."""


def next_script_seed(dataset: Node, epoch: int) -> int:
    """Runs are counted by their shards and their sources' lines, so that validation shifts no other seed."""
    global _rebuilds
    torch, state, notes = imported_torch(), b"", tuple[Any, ...]()
    if torch and _is_seeded(torch):
        state, notes = torch.get_rng_state().numpy().tobytes(), _seeding_notes(torch)
    numpy_state, seeded_again = _numpy_state()
    if not (state := state + numpy_state):
        state, seeded_again = _random_state()
    rebuilds = (not seeded_again and _rebuilds.get((state, notes))) or Rebuilds()
    _rebuilds = {(state, notes): rebuilds}
    sources = tuple(node.location for node in dataset.walk() if not node.inputs)
    shards = tuple(node.shard for node in dataset.walk() if node.shard[0] > 1)
    count = rebuilds.count((sources, shards, epoch), dataset)
    return int.from_bytes(hashlib.sha256(state).digest()[:8]) + count


def seeded_libraries() -> set[str]:
    """Of NumPy and PyTorch, those whose global generator the script has seeded."""
    torch, bits = imported_torch(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    found = {"torch": torch and _is_seeded(torch), "numpy": _is_numpy_seeded(bits)}
    return {name for name, is_seeded in found.items() if is_seeded}


def _is_numpy_seeded(bits: Any) -> bool:
    return type(bits) is np.random.MT19937 and bits.seed_seq in (None, _SEEN)


def _numpy_state() -> tuple[bytes, bool]:
    """NumPy's state, empty if unseeded, and whether the script has seeded NumPy since the last call.

    `np.random.seed` drops the seed sequence, which no number depends on, and this function puts a sequence
    back.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if not _is_numpy_seeded(bits):
        return b"", False
    with bits.lock:  # every draw holds this lock
        state, seeded_again = bits.state, bits.seed_seq is None
        if seeded_again:
            bits.__setstate__((state, _SEEN))  # type: ignore[attr-defined]
    return state["state"]["key"].tobytes() + b"%d" % state["state"]["pos"], seeded_again


def _random_state() -> tuple[bytes, bool]:
    """The state of `random`, and whether the script has seeded it since the last call.

    `random.seed` sets the generator's `gauss_next` to None, and this function moves that None to the class.
    """
    attributes = vars(global_generators()["random"])
    if seeded_again := attributes.get("gauss_next", 0) is None:
        random.Random.gauss_next = None  # type: ignore[attr-defined]
        attributes.pop("gauss_next", None)
    return repr(random.getstate()).encode(), seeded_again


def _seeding_notes(torch: Any, devices: tuple[str, ...] = ("cuda", "xpu")) -> tuple[Any, ...]:
    """Each `torch.manual_seed` makes a new function for each kind of device that is not yet in use."""
    notes = []
    for device in devices:
        with suppress(AttributeError):
            notes += [call[0] for call in getattr(torch, device)._lazy_seed_tracker.get_calls() if call]
    return tuple(notes)


def _is_seeded(torch: Any) -> bool:
    """`torch.manual_seed` also seeds CUDA, or notes that it will. So a large seed differs from no seed."""
    seed = torch.initial_seed()
    if min(seed, 2**64 - seed) <= _LARGEST_USUAL_SEED:
        return True
    if torch.cuda.is_initialized():
        return bool(torch.cuda.default_generators[0].initial_seed() == seed)
    return bool(_seeding_notes(torch, ("cuda",)))
