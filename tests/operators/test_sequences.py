"""Bucketing, packing, `scan`, `take_while` and SequenceExamples. The property test covers their resuming."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import items, placed, plain
from sequence_cases import CASES, CONTENTS

import raydata_stats as rs

RECORDED = json.loads((Path(__file__).parent.parent / "reference" / "sequences.json").read_text())


class Ours:
    text, length = bytes, len

    def __getattr__(self, name):
        return getattr(rs, name)

    def parse_example(self, records, features):
        batches = rs.Dataset.from_tensor_slices(records).batch(len(records))
        return next(iter(placed(batches.apply(rs.parse_example_dataset(features)))))


@pytest.mark.parametrize("written_by", ["tensorflow", "us"])
@pytest.mark.parametrize("name", CASES)
def test_the_results_are_tensorflows(name, written_by):
    records = [record.encode("latin-1") for record in RECORDED["records"]]
    if written_by == "us":
        records = [rs.encode_sequence_example(*content) for content in CONTENTS]
    try:
        made = CASES[name](Ours(), records)
        made = plain(list(placed(made)) if isinstance(made, rs.Dataset) else made)
    except rs.errors.InvalidArgumentError:
        made = "error"
    assert made == RECORDED[name]


def of(*elements):
    return rs.Dataset.from_generator(lambda: elements)


def test_pack_fills_rows_and_records_its_padding(stats):
    iterator = iter(placed(of([1, 2, 3], [], [4, 5, 6, 7, 8, 9, 10], [11]).pack(4, padding_values=-1)))
    stats.subscribe(iterator)
    assert items(iterator) == [
        {"tokens": [1, 2, 3, 4], "segment_ids": [1, 1, 1, 2], "positions": [0, 1, 2, 0]},
        {"tokens": [5, 6, 7, 8], "segment_ids": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
        {"tokens": [9, 10, 11, -1], "segment_ids": [1, 1, 2, 0], "positions": [0, 1, 0, 0]},
    ]
    snapshot = stats.snapshot()
    assert snapshot.counters["/tensorflow/Pack"] == {"values": 11, "padding": 1}
    assert snapshot.histograms["Pack::padding_share"].mean == pytest.approx(1 / 12)


def test_pack_keeps_keys_and_dtypes_and_can_keep_sequences_whole():
    rows = [{"ids": np.arange(n, dtype=np.int32), "labels": [n] * n} for n in (2, 2, 5, 1)]
    iterator = iter(placed(of(*rows).pack(3, {"ids": 0, "labels": -100}, split=False)))
    first = next(iterator)
    assert first["ids"].dtype == np.int32 and first["labels"].tolist() == [2, 2, -100]
    with pytest.raises(rs.errors.DataLossError, match="5 tokens"):
        next(iterator)
    assert [row["labels"] for row in items(iterator)] == [[2, 2, 1]]


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ("text", "is a str"),
        ({"ids": [1], "label": 3}, "'label' is a int"),
        ({"ids": [1], "mask": [1, 1]}, "one length"),
        ({"positions": [1]}, "adds the key"),
        ({"other": [1]}, "different keys"),
    ],
)
def test_pack_refuses_an_element_and_loses_no_other(element, message):
    iterator = iter(placed(of([1], element, [2]).pack(2)))
    with pytest.raises(rs.errors.InvalidArgumentError, match=message):
        next(iterator)
    assert [row["tokens"] for row in items(iterator)] == [[1, 2]]


def test_without_a_spec_only_the_first_dimension_is_padded_to_the_boundary():
    (batch,) = placed(
        of(np.ones((2, 3))).bucket_by_sequence_length(len, [6], [2, 2], pad_to_bucket_boundary=True)
    )
    assert batch.shape == (1, 5, 3)


def test_a_scans_output_may_be_its_state_and_each_pass_starts_afresh():
    def remember(seen, x):
        seen.append(x)
        return seen, seen

    dataset = placed(rs.Dataset.range(3).scan([], remember))
    assert list(dataset) == list(dataset) == [[0], [0, 1], [0, 1, 2]]
    assert len(dataset) == 3
    with pytest.raises(rs.errors.InvalidArgumentError, match="state of scan cannot be pickled"):
        dataset.scan(threading.Lock(), remember)
    with pytest.raises(TypeError, match="must return a pair"):
        list(dataset.scan(0, lambda state, x: 1))


def test_take_while_ends_an_endless_input(placement):
    assert list(placed(rs.Dataset.range(9).repeat().take_while(lambda x: x < 3), placement)) == [0, 1, 2]
