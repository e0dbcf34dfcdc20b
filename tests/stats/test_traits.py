"""Traits travel in telemetry, and are told from the kind in a state of format 1."""

import json

from constructed import judged, run, stage
from helpers import placed

import raydata_stats as rs
from raydata_stats.aggregation.upgrade import upgraded
from raydata_stats.stats.telemetry import RunStats
from raydata_stats.stats.traits import Trait


def as_released(stats):
    plain = json.loads(json.dumps(stats.to_plain()))
    for each in plain["stages"]:
        del each["traits"]
    state = upgraded({"shares": [["", None, {"run": json.dumps(plain | {"series": []})}]]}, 1)
    return RunStats.from_plain(json.loads(state["shares"][0][2]["run"])[0])


def test_released_kinds_get_the_traits_that_their_operators_declare(stats, write):
    def same(x):
        return x

    def one(x):
        return rs.Dataset.from_tensors(x)

    numbers = rs.Dataset.from_source([1, 2]).map(same).map(same, num_parallel_calls=2).filter(bool)
    numbers = numbers.flat_map(one).interleave(one, 2).interleave(one, 2, num_parallel_calls=2)
    numbers = numbers.cache().random_map(lambda x, rng: x).shuffle(2).repeat(2)
    numbers = numbers.apply(rs.map_and_batch(same, 2))
    lines = rs.TextLineDataset(write("a\nb\n"))
    with iter(placed(rs.Dataset.zip(numbers, lines).prefetch(1), "local")) as iterator:
        stats.subscribe(iterator)
        list(iterator)
    (sent,) = stats.snapshot().runs
    assert {trait for each in sent.stages for trait in each.traits} == set(Trait)
    assert [set(each.traits) for each in as_released(sent).stages] == [
        set(each.traits) for each in sent.stages
    ]


def test_a_new_operator_is_diagnosed_by_its_traits():
    def advised(traits):
        novel = stage("Novel", sleep=20, traits=traits)
        return [each.setting for each in judged(run(novel, wait=20)).advice]

    assert advised([]) == []
    assert advised([Trait.PARALLEL_CALLS, "of a later version"]) == ["num_parallel_calls"]
    assert advised([Trait.PARALLEL_READS]) == ["num_parallel_reads"]
