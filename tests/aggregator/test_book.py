"""The aggregator's book-keeping, without Ray."""

import json

import pytest
from reporters import telemetry, values

from raydata_stats.limits import MAX_SERIES, MAX_TAGS
from raydata_stats.stats.book import FOLD_AFTER, SILENT_AFTER, Book
from raydata_stats.stats.protocol import Report, to_text
from raydata_stats.stats.stamped import StampedTotals
from raydata_stats.stats.totals import Totals


def report(reporter, *parts, tag="", rank=None, **fields):
    """The nth report of a reporter that has seen no receipt, with one part for each report so far."""
    texts = [(n, 0, StampedTotals(part).to_text()) for n, part in enumerate(parts, 1)]
    return Report(reporter, len(parts), tag, rank, texts, **fields)


def count(book, **selection):
    histogram = book.read(**selection).totals.histograms.get("h")
    return histogram.count if histogram else 0


@pytest.mark.parametrize("order", [[0, 1, 2], [2], [0, 0, 2, 2], [1, 0, 2, 1, 0]], ids=str)
def test_lost_repeated_and_late_reports_do_no_harm(order):
    parts = [values(1), values(2, 3), values(4)]
    reports = [report("a", *parts[:n], delivered=n, final=n == 3) for n in (1, 2, 3)]
    book = Book()
    for index in order:
        book.receive(reports[index])
    assert (count(book), book.read().totals.histograms["h"].sum, book.delivered) == (4, 10, 3)


def test_tags_and_ranks_merge_and_stay_readable():
    book = Book()
    book.receive(report("a", values(1), tag="train", rank=0, final=True))
    book.receive(report("b", values(1, 1), tag="train", rank=1))
    book.receive(report("c", values(1, 1, 1, 1), tag="test", rank=0))
    assert (count(book), count(book, tag="train"), count(book, rank=0)) == (7, 3, 5)
    assert (count(book, tag="train", rank=1), count(book, tag="none")) == (2, 0)
    assert book.read(tag="train").tags == ["test", "train"]


def test_the_last_new_scalar_wins_however_often_an_old_one_is_repeated():
    book, old = Book(), Totals(scalars={"s": 1})
    book.receive(report("a", old))
    book.receive(report("b", Totals(scalars={"s": 2}), final=True))
    book.receive(report("a", old, values(1), final=True))
    assert book.read().totals.scalars == {"s": 2}


def test_filter_counts_add_across_ranks_and_restart_with_each_run():
    book = Book()
    for name, rank, kept in (("a", 0, 5), ("b", 1, 7), ("c", 1, 2)):
        book.receive(report(name, Totals(scalars={"kept": kept}, tallies={"kept"}), rank=rank, final=True))
    assert book.read().totals.scalars == {"kept": 7}
    assert book.read(rank=1).totals.scalars == {"kept": 2}


def test_a_reset_wipes_what_a_live_reporter_sends_again():
    book = Book()
    book.receive(report("a", values(-5), tag="train"))
    book.receive(report("b", values(9), tag="test"))
    book.reset("train")
    book.receive(report("a", values(-5), values(3), tag="train"))
    assert (count(book), book.read("train").totals.histograms["h"].min) == (2, 3)


def test_telemetry_is_that_of_the_run_that_began_last():
    def run(name):
        return to_text(telemetry(10, 1, 1, run=name).to_plain())

    book = Book()
    book.receive(report("old", values(1), run=run("old")))
    book.receive(report("new", values(1), run=run("new")))
    book.receive(report("old", values(1), values(1), run=run("old"), final=True))
    assert [run.run for run in book.read().snapshot().runs] == ["new"]


def test_a_silent_reporter_is_a_gap_until_it_comes_back():
    now = [0.0]
    book = Book(lambda: now[0])
    book.receive(report("a", values(1), tag="train", rank=3))
    assert book.read().gaps == []
    for now[0] in (SILENT_AFTER + 1, FOLD_AFTER + 1):
        book.fold_silent()
        (gap,) = book.read().gaps
        assert "tag 'train' rank 3" in gap
        assert count(book) == 1
    assert book.to_plain()["live"] == {}
    book.receive(report("a", values(1), values(2), tag="train", rank=3))
    assert (count(book), book.read().gaps) == (2, [])


def test_the_oldest_finished_tags_are_evicted_and_counted():
    book = Book()
    book.receive(report("live", values(1), tag="live"))
    for n in range(MAX_TAGS + 4):
        book.receive(report(str(n), values(1), tag=str(n), final=True))
    reading = book.read()
    assert set(reading.tags) == {"live", *map(str, range(5, MAX_TAGS + 4))}
    assert reading.evicted_tags == 5
    assert "evicted: 5" in reading.gaps[0]
    assert book.read("live").gaps == []


def test_the_state_stops_growing():
    book, sizes, part = Book(), [], Totals(scalars={"s": 1})
    for n in range(10_000, 20_000):
        book.receive(report(str(n), part, tag=str(n) if n % 2 else "same", final=True))
        if n % 5000 == 4999:
            sizes.append(len(json.dumps(book.to_plain())))
    assert sizes[0] == sizes[1]


def test_series_past_the_limit_are_refused_and_known_ones_go_on():
    book = Book()
    book.receive(report("a", Totals(scalars=dict.fromkeys(map(str, range(MAX_SERIES)), 0)), final=True))
    receipt = book.receive(report("b", Totals(scalars={"0": 1, "new": 1}), final=True))
    reading = book.read()
    assert (receipt.refused, len(reading.totals), reading.totals.scalars["0"]) == (1, MAX_SERIES, 1)
    assert "were left out" in reading.gaps[0]
