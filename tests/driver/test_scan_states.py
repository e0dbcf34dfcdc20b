"""Loading a checkpoint runs no code from it, unless the caller trusts it."""

import base64
import json
import pickle
import random
from argparse import Namespace
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import items, placed

import raydata_stats as rs


def scanned(state, inner=False, **options):
    def scan(dataset):
        return dataset.scan(state, lambda state, x: (state, (x, repr(state))))

    numbers = rs.Dataset.range(6)
    return placed(
        rs.Dataset.range(1).flat_map(lambda _: scan(numbers)) if inner else scan(numbers), chunk=1, **options
    )


def saved(dataset):
    with iter(dataset) as iterator:
        items(iterator, 2)
        return json.dumps(iterator.state_dict())


def resumed(dataset, text, **arguments):
    iterator = dataset.make_initializable_iterator()
    iterator.load_state_dict(json.loads(text), **arguments)
    return iterator


@pytest.mark.parametrize(
    "state",
    [
        {"n": 1, "seen": {2.5}, "rest": (b"a", [None, 1j])},
        [Counter("aab"), deque([1], 3), defaultdict(list, a=[1])],
        [
            np.float32(2),
            np.eye(2)[:, :1],
            np.asfortranarray(np.eye(2, 3)),
            np.array(["é"]),
            np.array([[1], "a"], object),
        ],
        [torch.arange(6.0)[2:], torch.ones(2, dtype=torch.bfloat16)],
    ],
)
def test_plain_states_need_no_trust(state):
    iterator = resumed(scanned(state), saved(scanned(state)))
    assert list(resumed(scanned(state), json.dumps(iterator.state_dict()))) == list(scanned(state))[2:]


def test_a_generator_of_random_needs_none():
    dataset = placed(rs.Dataset.range(6).scan(random.Random(1), lambda rng, _: (rng, rng.random())), chunk=1)
    assert list(resumed(dataset, saved(dataset))) == list(dataset)[2:]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("inner", [False, True])
def test_a_state_that_would_run_code_is_refused(tmp_path, inner, version):
    text = saved(scanned(0, inner))
    own = text[text.index('{"pickle"') : text.index("}", text.index('{"pickle"')) + 1]
    payload = base64.b64encode(pickle.dumps(Touches(tmp_path / "ran"))).decode()
    state = json.loads(text.replace(own, json.dumps(payload if version == 2 else {"pickle": payload})))
    text = json.dumps(state | {"raydata_stats_checkpoint": version, "legacy_random": False})
    with pytest.raises(rs.errors.InvalidArgumentError, match="trusted=True"):
        resumed(scanned(0, inner), text)
    with pytest.raises(rs.errors.InvalidArgumentError, match="trusted=True"):
        scanned(0, inner).to_torch().load_state_dict(json.loads(text))
    assert not (tmp_path / "ran").exists()


def test_any_state_loads_if_it_is_trusted():
    state = Namespace(total=1)
    text, rest = saved(scanned(state)), list(scanned(state))[2:]
    with pytest.raises(rs.errors.InvalidArgumentError, match="Namespace"):
        resumed(scanned(state), text)
    assert list(resumed(scanned(state), text, trusted=True)) == rest
    assert list(resumed(scanned(state, trust_checkpoints=True), text)) == rest
    (loader := scanned(state).to_torch()).load_state_dict(json.loads(text), trusted=True)
    assert len(list(loader)) == 4
