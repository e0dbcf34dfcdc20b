"""Type-exact descriptions of elements, and a short fingerprint of a stream of them."""

import hashlib
import json
from itertools import islice
from pathlib import Path

import numpy as np

import raydata_stats as rs

SAMPLES = Path(__file__).parent.parent / "samples" / "release_0_1"
LATER_SAMPLES = SAMPLES.with_name("release_db7d873")
_PLAIN = {type(None), bool, int, float, str, bytes}
_SHOWN, _SHOWN_CHARACTERS = 1, 60


def described(value):
    """Text that differs wherever a type, dtype, shape, value or the order of keys does."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value)
    if isinstance(value, np.generic):
        return f"np.{value.dtype.name}({value.item()!r})"
    if isinstance(value, np.ndarray):
        values = list(value.flat) if value.dtype == object else value.ravel().tolist()
        return f"{kind.__name__}({value.dtype}, {value.shape}, {described(values)})"
    if isinstance(value, dict):
        parts = [f"{key!r}: {described(part)}" for key, part in value.items()]
    elif isinstance(value, tuple | list):
        parts = map(repr, value) if _PLAIN.issuperset(map(type, value)) else map(described, value)
    elif kind is rs.SparseTensor:
        parts = map(described, (value.indices, value.values, value.dense_shape))
    elif kind.__name__ == "Tensor":
        parts = [described(value.numpy())]
    elif isinstance(value, Exception):
        parts = []
    else:
        parts = [described(vars(value))]
    return f"{kind.__name__}({', '.join(parts)})"


def items(iterator, count=None):
    """The descriptions of the next items. An error is an item too."""

    def every():
        while True:
            try:
                yield described(next(iterator))
            except StopIteration:
                return
            except (ZeroDivisionError, rs.errors.DataLossError) as error:
                yield described(error)

    return list(islice(every(), count))


def fingerprint(descriptions):
    return {
        "count": len(descriptions),
        "first": [text[:_SHOWN_CHARACTERS] for text in descriptions[:_SHOWN]],
        "sha256": hashlib.sha256("\n".join(descriptions).encode()).hexdigest()[:16],
    }


def placed(dataset, placement="local"):
    options = rs.Options()
    options.placement = placement
    return dataset.with_options(options)


def resumed(dataset, state, **trusted):
    iterator = dataset.make_initializable_iterator()
    iterator.load_state_dict(state, **trusted)
    return iterator


def sample_lines(name, folder=SAMPLES):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]
