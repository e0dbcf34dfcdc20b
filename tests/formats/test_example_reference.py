"""Parsed values and statistics against those recorded from TensorFlow."""

import json
from pathlib import Path

import numpy as np
import pytest

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.example.parsing import (
    FixedLenFeature,
    VarLenFeature,
    parse_examples,
    parse_single_example,
)
from raydata_stats.tensors import SparseTensor

EXPECTED = json.loads((Path(__file__).parents[1] / "reference/tfrecord/expected.json").read_text())


def records_of(file):
    return [bytes.fromhex(record) for record in EXPECTED["files"][file]["records_hex"]]


def features_of(spec):
    features = {}
    for name, feature in EXPECTED["feature_specs"][spec].items():
        dtype = bytes if feature["dtype"] == "string" else feature["dtype"]
        fixed = feature["kind"] == "FixedLenFeature"
        features[name] = (
            FixedLenFeature(feature["shape"], dtype, feature.get("default"))
            if fixed
            else VarLenFeature(dtype)
        )
    return features


def plain(value):
    if isinstance(value, SparseTensor):
        value = vars(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.decode("latin-1") if isinstance(value, bytes) else value


def statistic(statistics, name):
    return next(value for key, value in statistics.items() if key.endswith(name))


@pytest.mark.parametrize("case", EXPECTED["parsed"], ids=lambda c: f"{c['spec']}-{c['batch_size']}")
def test_batches(case):
    records, features, size = records_of(case["file"]), features_of(case["spec"]), case["batch_size"]
    batches = [records[start : start + size] for start in range(0, len(records), size)]
    results = [parse_examples(batch, features) for batch in batches[: len(case["batches"])]]
    assert [plain(result[0]) for result in results] == case["batches"]
    if case["error"]:
        with pytest.raises(InvalidArgumentError):
            parse_examples(batches[len(results)], features)
        return
    for index, name in [(1, "features_count"), (2, "feature_values_count")]:
        counts = np.concatenate([result[index] for result in results])
        summary = {"num": len(counts), "sum": counts.sum(), "min": counts.min(), "max": counts.max()}
        assert summary == statistic(case["statistics"], name)


@pytest.mark.parametrize("copies", [1, 50])
@pytest.mark.parametrize("spec", ["v_required", "v_default", "v_varlen"])
@pytest.mark.parametrize("case", EXPECTED["edge_records"], ids=lambda case: case["content"])
def test_edge_records(case, spec, copies):
    record, features, expected = records_of(case["file"])[case["index"]], features_of(spec), case[spec]
    if "error" in expected:
        with pytest.raises(InvalidArgumentError):
            parse_examples([record] * copies, features)
        with pytest.raises(InvalidArgumentError):
            parse_single_example(record, features)
        return
    columns, present, taken = parse_examples([record] * copies, features)
    single = plain(parse_single_example(record, features)["v"])
    if spec == "v_varlen":
        assert plain(columns["v"].values) == expected["v"]["values"] * copies
        assert plain(columns["v"].dense_shape) == [copies, expected["v"]["dense_shape"][1]]
        assert single["values"] == expected["v"]["values"]
    else:
        assert plain(columns["v"]) == expected["v"] * copies
        assert [single] == expected["v"]
    assert present.tolist() == [statistic(expected["statistics"], "features_count")] * copies
    assert taken.tolist() == [statistic(expected["statistics"], "feature_values_count")] * copies
