"""The summary after every single element, on actors, however the aggregator is attached."""

import numpy as np
import pytest
from helpers import stats_options, summary

import raydata_stats as rs


@pytest.fixture(params=["subscribe", "set_stats_aggregator", "options"])
def attach(request, stats):
    def attached(dataset, tag=""):
        if request.param == "options":
            return iter(dataset.with_options(stats_options(stats, prefix=tag)))
        if request.param == "set_stats_aggregator":
            return iter(dataset.apply(rs.set_stats_aggregator(stats, tag)))
        iterator = iter(dataset)
        stats.subscribe(iterator, tag)
        return iterator

    return attached


def assert_ended(iterator):
    for _ in range(2):
        with pytest.raises(rs.errors.OutOfRangeError):
            iterator.get_next()


def copies(x):
    return np.full(x, x, np.int64)


def test_latency(stats, attach):
    iterator = attach(rs.Dataset.range(100).apply(rs.latency_stats("record_latency")))
    for i in range(100):
        assert iterator.get_next() == i
        assert summary(stats)["record_latency"].num == i + 1
    assert_ended(iterator)
    assert summary(stats)["record_latency"].num == 100


def test_two_tags(stats, attach):
    dataset = rs.Dataset.range(100).apply(rs.latency_stats("record_latency"))
    first, second = attach(dataset, "dataset1"), attach(dataset, "dataset2")
    for i in range(100):
        assert first.get_next() == second.get_next() == i
        counts = {name: histogram.num for name, histogram in summary(stats).items()}
        assert counts == {"dataset1_record_latency": i + 1, "dataset2_record_latency": i + 1}


def test_bytes_and_prefetch(stats, attach):
    iterator = attach(rs.Dataset.range(100).map(copies).apply(rs.bytes_produced_stats("bytes")).prefetch(-1))
    for i in range(100):
        assert iterator.get_next().tolist() == [i] * i
        found = summary(stats)
        assert (found["bytes"].num, found["bytes"].sum) == (i + 1, 4 * i * (i + 1))
        fill = found["Prefetch::buffer_utilization"]
        assert fill.num == i + 1 and 0 < fill.min <= fill.max <= 1
        assert 1 <= found["Prefetch::buffer_size"] <= found["Prefetch::buffer_capacity"]
    assert_ended(iterator)


def test_filter(stats, attach):
    iterator = attach(rs.Dataset.range(101).filter(lambda x: x % 3 == 0))
    for i in range(34):
        assert iterator.get_next() == 3 * i
        found = summary(stats)
        assert (found["Filter::filtered_elements"], found.get("Filter::dropped_elements")) == (
            i + 1,
            2 * i or None,
        )
    assert_ended(iterator)
    assert summary(stats) == {"Filter::filtered_elements": 34, "Filter::dropped_elements": 67}


@pytest.mark.parametrize(("ending", "dropped"), [(lambda d: d.batch(4), 67), (lambda d: d.take(34), 66)])
def test_entries_after_the_last_output_count_only_if_the_end_is_used(stats, attach, ending, dropped):
    list(attach(rs.Dataset.range(101).filter(lambda x: x % 3 == 0).apply(ending)))
    assert summary(stats)["Filter::dropped_elements"] == dropped


@pytest.mark.parametrize(
    ("kind", "stage"),
    [
        ("ParallelMap", lambda d: d.map(copies, num_parallel_calls=3)),
        ("ParallelMap", lambda d: d.map(copies, num_parallel_calls=3, workers="threads")),
        ("MapAndBatch", rs.map_and_batch(copies, 1, num_parallel_calls=3)),
        ("ParallelInterleaveV2", lambda d: d.interleave(rs.Dataset.range, 3, num_parallel_calls=3)),
    ],
)
def test_parallel_calls(stats, attach, kind, stage):
    count = 0
    for count, _ in enumerate(attach(rs.Dataset.range(10).apply(stage)), 1):
        found = summary(stats)
        assert 1 <= found[f"{kind}::active_parallel_calls"] <= found[f"{kind}::num_parallel_calls"] == 3
        assert kind == "ParallelInterleaveV2" or found[f"{kind}::copies::execution_time"].num == count
    assert count == (45 if kind == "ParallelInterleaveV2" else 10)


def test_autotune_reports_the_value_in_force(stats, attach):
    list(attach(rs.Dataset.range(10).map(copies, num_parallel_calls=rs.AUTOTUNE)))
    assert summary(stats)["ParallelMap::num_parallel_calls"] >= 2


def asserted():
    kinds = ["LatencyStats", "Map", "LatencyStats", "Prefetch", "LatencyStats"]
    return rs.Dataset.from_tensors(1).apply(rs.assert_next(kinds)).map(lambda x: x * x).prefetch(1)


def edges(stats):
    return {name: value.num for name, value in summary(stats).items() if name.startswith("record_latency")}


def expected_edges(delimiter="_"):
    return {
        f"record_latency{delimiter}{n}": 1
        for n in ("TensorDataset/_1", "MapDataset/_4", "PrefetchDataset/_6")
    }


def older_spelling():
    options = rs.Options()
    options.experimental_latency_all_edges = True
    return options


@pytest.mark.parametrize(
    "rewrite",
    [
        rs.optimize(["latency_all_edges"]),
        lambda d: d.with_options(older_spelling()),
        lambda d: d.with_options(stats_options(latency_all_edges=True)),
        lambda d: d.apply(rs.optimize(["latency_all_edges"])).with_options(older_spelling()),
    ],
)
def test_latency_all_edges(stats, attach, rewrite):
    assert list(attach(asserted().apply(rewrite))) == [1]
    assert edges(stats) == expected_edges()


@pytest.mark.parametrize("delimiter", ["_", "::"])
def test_latency_all_edges_with_one_aggregator_given_twice(stats, delimiter):
    options = stats_options(stats, latency_all_edges=True, delimiter=delimiter)
    options.experimental_optimization.apply_default_optimizations = False
    assert list(asserted().apply(rs.set_stats_aggregator(stats)).with_options(options)) == [1]
    assert edges(stats) == expected_edges(delimiter)


def test_a_wrong_assert_next_shows_what_came_next():
    with pytest.raises(rs.errors.InvalidArgumentError, match=r"came next was \['Map', 'Prefetch'\]"):
        iter(asserted())


def test_a_subscription_counts_from_the_next_element_and_survives_initialising(stats):
    iterator = rs.Dataset.range(10).apply(rs.latency_stats("t")).make_initializable_iterator()
    with pytest.raises(rs.errors.FailedPreconditionError):
        iterator.get_next()
    iterator.initialize()
    assert [next(iterator), next(iterator)] == [0, 1]
    stats.subscribe(iterator)
    assert len(list(iterator)) == summary(stats)["t"].num == 8
    iterator.initialize()
    assert len(list(iterator)) == 10 and summary(stats)["t"].num == 18


def test_subscriptions_that_are_refused(stats):
    with pytest.raises(TypeError):
        stats.subscribe(rs.Dataset.range(3))
    with pytest.raises(rs.errors.FailedPreconditionError, match="options"):
        stats.subscribe(iter(rs.Dataset.range(3).with_options(stats_options(stats))))
    stats.subscribe(iterator := iter(rs.Dataset.range(3)))
    with pytest.raises(rs.errors.FailedPreconditionError, match="already"):
        stats.subscribe(iterator)
