"""What each source has delivered, and shards of unequal size."""

from collections import Counter

import numpy as np
import pytest
from helpers import items, placed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raydata_stats as rs


def corpus(number, documents, length):
    return rs.Dataset.from_source([[number] * length] * documents, name=f"corpus{number}")


@pytest.mark.parametrize("chunk", [0, 3])
def test_each_source_counts_what_the_loop_has_got(chunk, tmp_path):
    corpora = [corpus(1, 20, 3).repeat().shuffle(4), corpus(2, 500, 11), corpus(3, 4, 5)]
    rows = rs.Dataset.sample_from_datasets(corpora, [6, 3, 1], seed=0).pack(8).batch(2).prefetch(4)
    stats = rs.StatsAggregator(in_process=True)
    stats.set_summary_writer(tmp_path)
    with iter(placed(rows, chunk=chunk)) as iterator:
        stats.subscribe(iterator)
        tokens = Counter(np.ravel([batch["tokens"] for batch in items(iterator, 100)]).tolist())
    elements = {number: -(-tokens[number] // length) for number, length in ((1, 3), (2, 11), (3, 5))}
    snapshot, diagnosis = stats.snapshot(), stats.diagnose()
    for number, source in enumerate(diagnosis.sources, 1):
        expected = {"elements_delivered": elements[number], "tokens_delivered": tokens[number]}
        assert snapshot.counters[f"/tensorflow/corpus{number}"] == expected
        assert (source.elements, source.tokens) == tuple(expected.values()) and source.tokens_per_second > 0
        assert source.passes == snapshot.scalars[f"corpus{number}::passes"]
    assert [each.ran_out for each in diagnosis.sources] == [False, False, True]
    assert 0 <= diagnosis.sources[0].passes - -(-elements[1] // 20) <= 1
    assert "Ran out: corpus3(list)" in str(diagnosis) and "Tokens/s" in str(diagnosis)
    stats.flush()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars("counters/tensorflow/corpus2/tokens_delivered")[-1].value == tokens[2]
    assert events.Scalars("input/tokens_per_second")[-1].value > 0


@pytest.mark.parametrize("shuffle", [False, True])
def test_unequal_shards_are_pointed_out(tmp_path, shuffle):
    for index in range(3):
        (tmp_path / f"{index}.txt").write_text("line\n" * 40)
    stats = rs.StatsAggregator(in_process=True)
    for rank in range(2):
        lines = rs.TextLineDataset(tmp_path, shard=(2, rank), shuffle=shuffle, seed=0)
        with iter(placed(lines.repeat().take(60))) as iterator:
            stats.subscribe(iterator, rank=rank)
            items(iterator)
    assert ("has 40 records on rank 1, and at least" in str(stats.diagnose())) != shuffle
