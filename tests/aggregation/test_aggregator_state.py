"""The aggregator's state, without Ray."""

import json

import pytest
from reporters import telemetry, values

from raydata_stats.aggregation.mergeable_totals import MergeableTotals
from raydata_stats.aggregation.protocol import Report, to_text
from raydata_stats.aggregation.state import FOLD_AFTER, SILENT_AFTER, AggregatorState
from raydata_stats.limits import MAX_STATISTICS, MAX_TAGS
from raydata_stats.stats.totals import Totals


def report(reporter, *parts, tag="", rank=None, **fields):
    """The nth report of a reporter that has seen no receipt, with one part for each report so far."""
    texts = [(n, 0, MergeableTotals(part).to_text()) for n, part in enumerate(parts, 1)]
    return Report(reporter, len(parts), tag, rank, texts, **fields)


def count(state, **selection):
    histogram = state.read(**selection).totals.histograms.get("h")
    return histogram.count if histogram else 0


@pytest.mark.parametrize("order", [[0, 1, 2], [2], [0, 0, 2, 2], [1, 0, 2, 1, 0]], ids=str)
def test_lost_repeated_and_late_reports_do_no_harm(order):
    parts = [values(1), values(2, 3), values(4)]
    reports = [report("a", *parts[:n], delivered=n, final=n == 3) for n in (1, 2, 3)]
    state = AggregatorState()
    for index in order:
        state.receive(reports[index])
    assert (count(state), state.read().totals.histograms["h"].sum, state.delivered) == (4, 10, 3)


def test_tags_and_ranks_merge_and_stay_readable():
    state = AggregatorState()
    state.receive(report("a", values(1), tag="train", rank=0, final=True))
    state.receive(report("b", values(1, 1), tag="train", rank=1))
    state.receive(report("c", values(1, 1, 1, 1), tag="test", rank=0))
    assert (count(state), count(state, tag="train"), count(state, rank=0)) == (7, 3, 5)
    assert (count(state, tag="train", rank=1), count(state, tag="none")) == (2, 0)
    assert state.read(tag="train").tags == ["test", "train"]


def test_the_last_new_scalar_wins_however_often_an_old_one_is_repeated():
    state, old = AggregatorState(), Totals(scalars={"s": 1})
    state.receive(report("a", old))
    state.receive(report("b", Totals(scalars={"s": 2}), final=True))
    state.receive(report("a", old, values(1), final=True))
    assert state.read().totals.scalars == {"s": 2}


def test_filter_counts_add_across_ranks_and_restart_with_each_run():
    state = AggregatorState()
    for name, rank, kept in (("a", 0, 5), ("b", 1, 7), ("c", 1, 2)):
        state.receive(report(name, Totals(scalars={"kept": kept}, tallies={"kept"}), rank=rank, final=True))
    assert state.read().totals.scalars == {"kept": 7}
    assert state.read(rank=1).totals.scalars == {"kept": 2}


def test_a_reset_wipes_what_a_live_reporter_sends_again():
    state = AggregatorState()
    state.receive(report("a", values(-5), tag="train"))
    state.receive(report("b", values(9), tag="test"))
    state.reset("train")
    state.receive(report("a", values(-5), values(3), tag="train"))
    assert (count(state), state.read("train").totals.histograms["h"].min) == (2, 3)


def test_telemetry_is_that_of_the_run_that_began_last():
    def run(name):
        return to_text([telemetry(10, 1, 1, run=name).to_plain()])

    state = AggregatorState()
    state.receive(report("old", values(1), run=run("old")))
    state.receive(report("new", values(1), run=run("new")))
    state.receive(report("old", values(1), values(1), run=run("old"), final=True))
    assert [run.run for run in state.read().snapshot().runs] == ["new"]


def test_a_silent_reporter_is_a_gap_until_it_comes_back():
    now = [0.0]
    state = AggregatorState(lambda: now[0])
    state.receive(report("a", values(1), tag="train", rank=3))
    assert state.read().gaps == []
    for now[0] in (SILENT_AFTER + 1, FOLD_AFTER + 1):
        state.fold_silent()
        (gap,) = state.read().gaps
        assert "tag 'train' rank 3" in gap
        assert count(state) == 1
    assert state.to_plain()["live"] == {}
    state.receive(report("a", values(1), values(2), tag="train", rank=3))
    assert (count(state), state.read().gaps) == (2, [])


def test_the_oldest_finished_tags_are_evicted_and_counted():
    state = AggregatorState()
    state.receive(report("live", values(1), tag="live"))
    for n in range(MAX_TAGS + 4):
        state.receive(report(str(n), values(1), tag=str(n), final=True))
    encoded = state.read()
    assert set(encoded.tags) == {"live", *map(str, range(5, MAX_TAGS + 4))}
    assert encoded.evicted_tags == 5
    assert "evicted: 5" in encoded.gaps[0]
    assert state.read("live").gaps == []


def test_the_state_stops_growing():
    state, sizes, part = AggregatorState(), [], Totals(scalars={"s": 1})
    for n in range(10_000, 20_000):
        state.receive(report(str(n), part, tag=str(n) if n % 2 else "same", final=True))
        if n % 5000 == 4999:
            sizes.append(len(json.dumps(state.to_plain())))
    assert sizes[0] == sizes[1]


def test_statistics_past_the_limit_are_refused_and_known_ones_go_on():
    state = AggregatorState()
    state.receive(report("a", Totals(scalars=dict.fromkeys(map(str, range(MAX_STATISTICS)), 0)), final=True))
    receipt = state.receive(report("b", Totals(scalars={"0": 1, "new": 1}), final=True))
    encoded = state.read()
    assert (receipt.refused, len(encoded.totals), encoded.totals.scalars["0"]) == (1, MAX_STATISTICS, 1)
    assert "were left out" in encoded.gaps[0]
