"""Ways to write an int as an element, so that a pipeline of ints can run on every kind of block."""

import collections
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from raydata_stats.engine.data.blocks import packed
from raydata_stats.engine.operator import Operator

Pair = collections.namedtuple("Pair", "left right")


class Form(NamedTuple):
    write: Callable
    number: Callable
    """The int in an element, or the ints in a batch of them."""
    size: Callable
    """The bytes that are counted for an int's element."""
    batches: bool = True

    def read(self, element):
        """The int, from an element that must be just as it was written."""
        x = int(self.number(element))
        assert described(element) == described(self.write(x))
        return x


def described(value):
    if isinstance(value, dict | tuple):
        return type(value), [described(part) for part in (value.items() if type(value) is dict else value)]
    if hasattr(value, "dtype"):
        writable = not isinstance(value, np.ndarray) or value.flags.writeable
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes(), writable
    return type(value), value


def _tensor(x):
    import torch

    return torch.full((2,), x)


def _mixed(x):
    return [x, float(x), str(x), np.full(x % 3 + 1, x), {"x": x}, Fraction(x)][x // 3 % 6]


def _in_mixed(value):
    return value["x"] if isinstance(value, dict) else np.ravel(value)[0]


def _ints(values):
    return np.vectorize(int, otypes=[int])(values)


FORMS = {
    "numbers": Form(int, np.asarray, lambda x: 8),
    "NumPy numbers": Form(np.int32, np.asarray, lambda x: 4),
    "rows": Form(lambda x: np.full(600, x), lambda row: row[..., 0], lambda x: 4800),
    "large rows": Form(lambda x: np.full(5000, x), lambda row: row[..., -1], lambda x: 40_000),
    "columns": Form(
        lambda x: {"x": x, "both": Pair(x / 2, np.full(2, x, np.int16)), "odd": x % 2 == 1},
        lambda row: row["x"],
        lambda x: 21,
    ),
    "bytes": Form(lambda x: b"%d" % x, _ints, lambda x: len(str(x))),
    "text": Form(lambda x: f"\N{EN SPACE}{x}", _ints, lambda x: len(str(x)) + 3),
    "sealed": Form(Fraction, _ints, lambda x: len(pickle.dumps(Fraction(x), 5))),
    "mixed": Form(
        _mixed,
        _in_mixed,
        lambda x: [8, 8, len(str(x)), 8 * (x % 3 + 1), 8, len(pickle.dumps(Fraction(x), 5))][x // 3 % 6],
        batches=False,
    ),
    "tensors": Form(_tensor, lambda row: row[..., 0].numpy(), lambda x: 16),
}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pack(Operator):
    """Turns Python objects into the blocks that they would become on their way to another process."""

    identity = "Pack()"
    does_nothing = True

    def cardinality(self):
        return self.inputs[0].cardinality()

    def run(self, context, saved):
        source = context.open(saved)
        context.saves(source.position)
        for block in context.blocks(source):
            context.one_each(source, block and packed(block))
            yield
