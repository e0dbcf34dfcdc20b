"""TensorFlow's recorded behaviour, apart from the differences that docs/statistics.md lists."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import items, placed, stats_options, summary

import raydata_stats as rs

REFERENCE = Path(__file__).parent.parent / "reference"
SEMANTICS = json.loads((REFERENCE / "semantics.json").read_text())
SUMMARIES = [c for c in json.loads((REFERENCE / "summaries.json").read_text()) if c["tf_version"] == "1.13.1"]
PUBLIC = {name: getattr(rs, name) for name in rs.__all__}
CARDINALITIES = {"unknown": rs.UNKNOWN_CARDINALITY, "infinite": rs.INFINITE_CARDINALITY}
KEPT_DESPITE_AN_ERROR = {  # TensorFlow loses other elements of the error's batch
    "ignore_errors_after_batch": [[0, 1], [3, 4], [5, 6]],
    "ignore_errors_mid_batch": [[1, 3, 4], [5, 6, 7]],
    "continue_after_error_mid_batch": [{"error": "InvalidArgumentError"}, [1, 3, 4], [5, 6, 7]],
}


def fail_if(condition, value):
    if condition:
        raise rs.errors.InvalidArgumentError("failed")
    return value


def evaluated(case, **names):
    return eval(case["pipeline"], {**PUBLIC, "np": np, "fail_if": fail_if, **names})


@pytest.mark.parametrize("case", SEMANTICS, ids=lambda case: case["name"])
def test_semantics(case, placement):
    if case["name"] == "flat_map_not_a_dataset":  # no function runs at construction
        case = case | {"error": "TypeError", "error_at": "iteration", "elements_before_error": []}
    if case["name"] == "map_returned_list_becomes_tuple":  # a list is one value
        case = case | {"error": "TypeError", "error_at": "iteration", "elements_before_error": []}
    if case["name"] == "unbatch_after_batch":  # TensorFlow forgets the length
        case = case | {"cardinality": len(case["expected"])}
    if batches := KEPT_DESPITE_AN_ERROR.get(case["name"]):
        case = case | {"expected": batches, "expected_with_default_optimizations": batches}
    if case.get("error_at") == "construction":
        with pytest.raises(getattr(rs.errors, case["error"], None) or eval(case["error"])):
            evaluated(case)
        return
    dataset = placed(evaluated(case), placement)
    if "cardinality" in case:
        assert dataset.cardinality() == CARDINALITIES.get(case["cardinality"], case["cardinality"])
    if "error" in case:
        expected = [*case["elements_before_error"], {"error": case["error"]}]
        assert items(iter(dataset), len(expected)) == expected
    else:
        assert items(iter(dataset)) == case["expected"]
    if "expected_with_default_optimizations" in case:
        fused = dataset.apply(rs.optimize(["map_and_batch_fusion"]))
        assert items(iter(fused)) == case["expected_with_default_optimizations"]


def histogram(*values):
    return {"histogram": {"num": len(values), "sum": sum(values), "min": min(values), "max": max(values)}}


def counted(count):
    return {"histogram": {"num": count}}


EDGES = {
    f"record_latency_{name}": counted(1)
    for name in ("TensorDataset/_1", "MapDataset/_4", "PrefetchDataset/_6")
}
DIFFERENT = {
    "seed_latency_all_edges_options": EDGES,
    "seed_latency_all_edges_set_aggregator": EDGES,
    "latency_all_edges_longer": {
        "p_record_latency_RangeDataset/_1": counted(10),
        "p_record_latency_FilterDataset/_3": counted(4),
        "p_record_latency_BatchDataset/_6": counted(2),
    },
    "bytes_python_scalars": {"int": histogram(8), "float": histogram(8)},
    "bytes_strings": {
        "empty": histogram(0),
        "bytes_3": histogram(3),
        "bytes_100": histogram(100),
        "str_3": histogram(3),
        "str_2_chars_5_utf8_bytes": histogram(5),
        "vector_lengths_1_2_0": histogram(3),
    },
    "bytes_tuple": {"bytes": histogram(21, 23)},
    "bytes_sparse": {"single": histogram(8, 24, 56), "batched": histogram(112)},
    "two_filters": {
        "Filter::filtered_elements": {"scalar": 10},
        "Filter_2::filtered_elements": {"scalar": 4},
        "Filter_2::dropped_elements": {"scalar": 6},
    },
    "two_prefetches": {
        "Prefetch::buffer_utilization": counted(5),
        "Prefetch_2::buffer_utilization": counted(5),
        "Prefetch_2::buffer_size": {"scalar": None},
        "Prefetch_2::buffer_capacity": {"scalar": 3},
    },
    "seed_parallel_map_autotune": {"ParallelMap::num_parallel_calls": {"scalar": None}},
}
DIFFERENT_COUNTERS = {
    "two_filters": {
        ("/tensorflow/Filter", "filtered_elements"): 10,
        ("/tensorflow/Filter", "dropped_elements"): 10,
        ("/tensorflow/Filter_2", "filtered_elements"): 4,
        ("/tensorflow/Filter_2", "dropped_elements"): 6,
    }
}
PREFIXES = {
    "seed_features_stats": "record_stats_",
    "filter_prefix_and_counter_prefix": "p_",
    "latency_all_edges_longer": "p_",
}


def features():
    spec = json.loads((REFERENCE / "tfrecord/expected.json").read_text())["feature_specs"]["features"]
    return {name: feature(**fields) for name, fields in spec.items()}


def feature(kind, dtype, shape=None, default=None):
    dtype = bytes if dtype == "string" else dtype
    return rs.VarLenFeature(dtype) if kind == "VarLenFeature" else rs.FixedLenFeature(shape, dtype, default)


TF = SimpleNamespace(
    tile=np.tile,
    equal=np.equal,
    reshape=lambda values, shape: np.reshape(values, (len(values), 1)),
    range=np.arange,
    SparseTensor=rs.SparseTensor,
    check_numerics=lambda x, _: fail_if(np.isnan(x), x),
    parse_example=lambda records, spec: [rs.parse_single_example(record, spec) for record in records],
)


def assert_matches(found, recorded, changes=None):
    expected = {
        re.sub(r"::\w*<lambda>_\d+::", "::<lambda>::", name): value for name, value in recorded.items()
    }
    if changes:
        expected = {name: value for name, value in expected.items() if "Dataset/_" not in name} | changes
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        for field, number in value.get("histogram", {}).items():
            assert getattr(found[name], field) == number, (name, field)
        assert value.get("scalar") in (None, found[name]), name


@pytest.mark.parametrize("case", SUMMARIES, ids=lambda case: case["name"])
def test_summaries(case, stats, other_stats, monkeypatch):
    monkeypatch.chdir(REFERENCE)
    names = {"tf": TF, "agg": stats, "agg2": other_stats, "SPEC": features(), "stats_options": stats_options}
    names["parallel_interleave"] = lambda *given, **named: lambda dataset: dataset.interleave(*given, **named)
    made = evaluated(case, **names)
    iterators = [each.make_initializable_iterator() for each in (made if isinstance(made, list) else [made])]
    early, elements = list(case.get("summary_after_first_elements", [])), []
    for _ in range(case.get("initialisations", 1)):
        for iterator in iterators:
            iterator.initialize()
        while step := [item for iterator in iterators for item in items(iterator, 1)]:
            elements.append(step if isinstance(made, list) else step[0])
            if early:
                assert_matches(summary(stats), early.pop(0))
    assert (
        len(elements) == len(case["elements"])
        if "elements" in case
        else case["element_count"] == len(elements)
    )
    assert elements == case.get("elements", elements)
    assert_matches(summary(stats), case["summary"], DIFFERENT.get(case["name"]))
    assert_matches(summary(other_stats), case.get("summary_agg2", {}))
    prefix = PREFIXES.get(case["name"], "")
    recorded = {
        (f"/{prefix}".join(c["name"].rsplit("/", 1)), c["label"]): c["value"]
        for c in case.get("counters", [])
    }
    counters = stats.snapshot().counters
    for (name, label), value in DIFFERENT_COUNTERS.get(case["name"], recorded).items():
        assert counters[name][label] == value
