"""Checksums tell contents apart, and are the same in every process."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from raydata_stats.engine.checksums.values import Checksummer, of_element

KINDS = {
    "masked": lambda n: np.ma.masked_equal([1, 2, 3], n),
    "big-endian": lambda n: np.array([0, n], ">i4"),
    "structured": lambda n: np.array([(0, n)], np.dtype("u1,f8", align=True)),
    "dates": lambda n: np.array([n], "M8[s]"),
    "objects": lambda n: np.array([[0], n], object),
    "strided": lambda n: np.full((3, 3), n)[:, 1],
    "scalar": np.float32,
    "sparse": lambda n: torch.tensor([0.0, n]).to_sparse(),
    "float8": lambda n: torch.tensor([0.0, n]).to(torch.float8_e4m3fn),
    "complex": lambda n: torch.tensor([n * 1j], dtype=torch.complex128),
    "set": lambda n: {"a", n},
    "swapped": lambda n: {"a": n, "b": 3 - n},
    "beside a lock": lambda n: [threading.Lock(), (x for x in ()), n],
    "bytearray": lambda n: bytearray([n]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_content_decides(kind):
    assert of_element(KINDS[kind](1), 0) == of_element(KINDS[kind](1), 0) != of_element(KINDS[kind](2), 0)


def test_a_value_that_holds_itself():
    def ring(n):
        (value := [n]).append({"self": value, "again": value})
        return value

    assert of_element(ring(1), 0) == of_element(ring(1), 0) != of_element(ring(2), 0)


def test_an_array_beyond_the_budget_is_sampled_all_over():
    changed = np.zeros(10_000)
    changed[9000:] = 1
    assert Checksummer(800).of(changed) != Checksummer(800).of(np.zeros(10_000))


def test_another_process_takes_the_same_fingerprint():
    code = """
import dataclasses, enum, functools, pathlib, re, numpy as np, raydata_stats as rs
from raydata_stats.engine.checksums.pipelines import fingerprint
Color = enum.Enum("Color", "red green")
@dataclasses.dataclass
class Config:
    root: pathlib.Path
    words: frozenset
config = Config(pathlib.Path("a"), frozenset("abcdef"))
rng, pattern = np.random.default_rng(), re.compile("a+")
@functools.lru_cache
def known(word):
    return word in {"x", "y", "z"} or vars(config) or {each: 1 for each in config.words}
f = lambda x: (known(x), Color.red, rng.random(), pattern.match, Config)
print(fingerprint(rs.Dataset.range(3).map(f).scan(config, lambda s, x: (s, x))._node))
"""
    found = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(found) == 1 and b"the variable known" in found.pop()
