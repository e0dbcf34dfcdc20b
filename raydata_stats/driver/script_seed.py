"""The seed that a run's actors get from the global generators of the user's script.

A DataLoader draws its seed, which shifts every number that the script draws later. Here the generators are
only read, and their state is hashed. The epochs of one `Dataset` differ by their numbers. But a script that
builds its pipeline anew for each epoch begins epoch 0 every time, perhaps without a draw in between, so such
runs are counted.
"""

import hashlib
import random
from contextlib import suppress
from typing import Any

import numpy as np

from raydata_stats.actors.shipping.rebuilds import Rebuilds
from raydata_stats.engine.global_rng import imported_torch
from raydata_stats.engine.node import Node

_LARGEST_USUAL_SEED = 2**40  # unseeded, PyTorch takes 64 random bits

_rebuilds: dict[bytes, Rebuilds] = {}
"""The counts of runs. The only key is the state that the script's generators had at the last run."""


def next_script_seed(dataset: Node, epoch: int) -> int:
    """Runs are counted by the lines that made their sources, so that validation shifts no other seed."""
    global _rebuilds
    state, sources = _seeded_state(), tuple(node.location for node in dataset.walk() if not node.inputs)
    _rebuilds = {state: (rebuilds := _rebuilds.get(state) or Rebuilds())}
    return int.from_bytes(hashlib.sha256(state).digest()[:8]) + rebuilds.count((sources, epoch), dataset)


def _seeded_state() -> bytes:
    """The state of PyTorch and NumPy, if seeded. Else the state of `random`, whose seeding does not show."""
    state, torch = b"", imported_torch()
    if torch and _is_seeded(torch):
        state += torch.get_rng_state().numpy().tobytes()
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937 and bits.seed_seq is None:  # `np.random.seed` drops the seed sequence
        state += bits.state["state"]["key"].tobytes() + b"%d" % bits.state["state"]["pos"]
    return state or repr(random.getstate()[1]).encode()


def _is_seeded(torch: Any) -> bool:
    """`torch.manual_seed` also seeds CUDA, or notes that it will. So a large seed differs from no seed."""
    seed = torch.initial_seed()
    if min(seed, 2**64 - seed) <= _LARGEST_USUAL_SEED:
        return True
    if torch.cuda.is_initialized():
        return bool(torch.cuda.default_generators[0].initial_seed() == seed)
    with suppress(AttributeError):
        return any(torch.cuda._lazy_seed_tracker.get_calls())
    return False
