"""The seed that a run's actors get from the global generators of the user's script.

A DataLoader draws one, which shifts every number that the script draws later. Here a generator's state is
hashed instead. The next run must get another seed even if the script draws nothing in between, unless it
seeds again. So the hash is left in the state, in bits that no number depends on: all three generators are
Mersenne Twisters, which never again read the low 31 bits of their first word.
"""

import hashlib
import random
from typing import Any

import numpy as np

from raydata_stats.engine.global_rng import imported_torch

_UNREAD_BITS = 2**31 - 1
_LARGEST_CHOSEN_SEED = 2**40  # unseeded, PyTorch takes 64 random bits
_TORCH_STATE_BYTES, _TORCH_FIRST_WORD = 5056, 6  # after a header of 24 bytes


def next_script_seed() -> int:
    """From whichever of PyTorch and NumPy the script has seeded. Else from `random`, which does not tell."""
    torch, numpy_state = imported_torch(), _seeded_numpy_state()
    numpy_bytes = b"" if numpy_state is None else numpy_state[1].tobytes() + b"%d" % numpy_state[2]
    if torch and torch.initial_seed() <= _LARGEST_CHOSEN_SEED:
        state = torch.get_rng_state()
        if len(state) == _TORCH_STATE_BYTES:
            seed = _hashed(state.numpy().tobytes() + numpy_bytes)
            state.numpy().view(np.uint32)[_TORCH_FIRST_WORD] ^= seed & _UNREAD_BITS
            torch.set_rng_state(state)
            return seed
    if numpy_state is not None:
        seed = _hashed(numpy_bytes)
        numpy_state[1][0] ^= seed & _UNREAD_BITS
        np.random.set_state(numpy_state)
        return seed
    version, words, gaussian = random.getstate()
    seed = _hashed(repr(words).encode())
    random.setstate((version, (words[0] ^ (seed & _UNREAD_BITS), *words[1:]), gaussian))
    return seed


def _seeded_numpy_state() -> Any:
    """None unless `np.random.seed` has been called, which drops the seed sequence."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return np.random.get_state() if type(bits) is np.random.MT19937 and bits.seed_seq is None else None


def _hashed(state: bytes) -> int:
    return int.from_bytes(hashlib.sha256(state).digest()[:8])
