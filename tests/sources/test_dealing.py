"""Readers with `shuffle=True`."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import items, placed

import raydata_stats as rs


def write_lines(folder, files, each):
    for index in range(files):
        (folder / f"{index}.txt").write_text("".join(f"{index * each + n}\n" for n in range(each)))


@pytest.mark.parametrize("reads", [None, 2])
@pytest.mark.parametrize(("files", "ranks"), [(3, 2), (4, 3), (1, 3), (6, 3)])
def test_the_manuals_recipe_gives_each_record_once_in_every_epoch(tmp_path, files, ranks, reads):
    write_lines(tmp_path, files, 12)
    shards = [
        rs.TextLineDataset(tmp_path, num_parallel_reads=reads, shard=(ranks, rank), shuffle=True, seed=0)
        for rank in range(ranks)
    ]
    shards = [placed(each.map(int).shuffle(5).repeat().take(files * 12 // ranks)) for each in shards]
    epochs = [[sorted(shard) for shard in shards] for _ in range(4)]
    assert all(sorted(np.ravel(epoch)) == list(range(files * 12)) for epoch in epochs)
    assert files == 1 or len({tuple(epoch[0]) for epoch in epochs}) > 1


def test_a_rank_reads_only_its_row_groups_and_damage_costs_only_its_own(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"n": range(800)}), path, row_group_size=100, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(2).column(0).data_page_offset - 10] ^= 0xFF
    path.write_bytes(content)
    found, stats = [], rs.StatsAggregator(in_process=True)
    for rank in range(8):
        rows = rs.ParquetDataset(path, shard=(8, rank), shuffle=True, seed=1)
        assert len(rows) == 100
        stats.subscribe(iterator := iter(placed(rows)))
        found += [row.get("n", "error") for row in items(iterator)]
    assert Counter(found) == Counter([*range(200), "error", *range(300, 800)])
    assert stats.snapshot().counters["/tensorflow/Parquet"]["records_read"] == 700


@pytest.mark.parametrize("reads", [None, 2])
def test_it_resumes_exactly(tmp_path, reads):
    for index in range(2):
        pq.write_table(pa.table({"n": range(20 * index, 20 * index + 20)}), tmp_path / f"{index}.parquet", 6)
    write_lines(tmp_path, 4, 7)
    for reader, pattern in (rs.ParquetDataset, "*.parquet"), (rs.TextLineDataset, "*.txt"):
        options = {"shard": (3, 1), "shuffle": True, "seed": 0, "num_parallel_reads": reads}
        dataset = placed(reader(tmp_path / pattern, **options).repeat(2), chunk=2)
        whole, iterator = (dataset.make_one_shot_iterator(epoch=0) for _ in range(2))
        whole = items(whole)
        for taken in range(0, len(whole), 3):
            (resumed := dataset.make_initializable_iterator()).load_state_dict(iterator.state_dict())
            assert items(resumed) == whole[taken:]
            items(iterator, 3)


def test_shards_need_a_seed_and_paths(tmp_path):
    write_lines(tmp_path, 2, 1)
    with pytest.raises(rs.errors.InvalidArgumentError, match="has no seed"):
        rs.TextLineDataset(tmp_path, shard=(2, 0), shuffle=True)
    with pytest.raises(rs.errors.InvalidArgumentError, match="not a dataset of them"):
        rs.TextLineDataset(rs.Dataset.list_files(tmp_path / "*"), shuffle=True)
