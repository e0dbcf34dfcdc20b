"""What comes out of `deserialize` acts as what went into `serialize` did, and can be sent on."""

from collections import namedtuple

import numpy as np
import pytest
from helpers import plain

from raydata_stats.engine.data.blocks import Objects, concatenate, packed
from raydata_stats.engine.data.chunk import Chunk
from raydata_stats.engine.data.serialization import deserialize, serialize
from raydata_stats.stats.ledger import COUNTER, FAILED, HISTOGRAM, Key, Ledger, Scope, Series
from raydata_stats.stats.run_length import RunLength, as_array

Pair = namedtuple("Pair", "a b")
ROWS = {
    "numbers": lambda n: {"a": n, "text": str(n), "b": -n, "x": n / 2, "y": n / 4, "flag": n > 2},
    "arrays": lambda n: (np.full(200, n), np.float32(n), np.full(200, -n), np.float32(-n), None),
    "nested": lambda n: Pair({"p": np.full((2, 3), n, np.int8), "q": np.full((2, 3), 1, np.int8)}, [n]),
}


def sent(block):
    return deserialize(serialize(Chunk([block], Ledger.blank(len(block))), "")).parts[0]


def described(rows):
    return repr(rows), plain(rows)


@pytest.mark.parametrize("make", ROWS.values(), ids=ROWS)
def test_columns_that_travelled_stacked(make):
    rows = list(map(make, range(9)))
    block, before = sent(Objects(rows)), packed(Objects(rows))
    assert (len(block), block.nbytes, block.layout) == (9, before.nbytes, before.layout)
    assert described(block.rows()) == described(rows)
    assert described(sent(sent(block).slice(2, 7)).slice(1, 3).rows()) == described(rows[3:5])
    assert described(sent(block).take(np.array([8, 0])).rows()) == described([rows[8], rows[0]])
    assert described(concatenate([sent(block).slice(7, 9), before]).rows()) == described(rows[7:] + rows)


def test_a_ledger():
    series = {
        Key(HISTOGRAM, "h", "", Scope("a", "t", "")): Series(
            np.arange(4, dtype="f4"), np.array([0, 0, 1, 4])
        ),
        Key(HISTOGRAM, "long"): Series(np.arange(900.0)[::-1], np.array([0, 900, 900, 900])),
        Key(COUNTER, "c", "label"): Series(RunLength([5, 2**60], [1, 3], 1)),
        Key(FAILED, ""): Series(np.fromiter([("a", 1)], object)),
    }
    ledger = deserialize(serialize(Chunk([], Ledger(np.array([0.5, 1, 2]), series)), "")).ledger
    assert ledger.cost.tolist() == [0.5, 1, 2] and list(ledger.series) == list(series)
    for (values, offsets), expected in zip(ledger.series.values(), series.values(), strict=True):
        assert repr((as_array(values), offsets)) == repr((as_array(expected.values), expected.offsets))


def test_arrays_of_a_megabyte_are_sent_from_their_own_memory():
    arrays = [np.full((512, 512), n, np.float32) for n in range(2)]
    sent = serialize(Chunk([Objects(arrays)], Ledger.blank(2)), "stage")
    assert all(map(np.shares_memory, map(np.asarray, sent.buffers[1:]), arrays))
    assert np.array_equal(deserialize(sent).parts[0].rows(), arrays)
