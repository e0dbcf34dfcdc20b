"""What each rank of a data-parallel job reads."""

import pytest

import raydata_stats as rs

LENGTHS = (7, 2, 4, 1)
LINES = [[f"{file}.{line}" for line in range(length)] for file, length in enumerate(LENGTHS)]
EVERY_LINE = [line for lines in LINES for line in lines]


def read(dataset):
    options = rs.Options()
    options.placement = "local"
    return list(dataset.with_options(options))


@pytest.fixture
def shard(tmp_path):
    for file, lines in enumerate(LINES):
        (tmp_path / f"{file}.txt").write_text("".join(f"{line}\n" for line in lines))
    return lambda *shard, **more: rs.TextLineDataset(
        tmp_path / "*.txt", encoding="utf-8", shard=shard, **more
    )


def test_with_enough_files_a_rank_opens_only_its_own(shard, tmp_path):
    first, second = shard(2, 0), shard(2, 1)
    assert read(second) == LINES[1] + LINES[3]
    (tmp_path / "1.txt").unlink()
    (tmp_path / "3.txt").unlink()
    assert read(first) == LINES[0] + LINES[2]


def test_with_too_few_files_ranks_take_records_in_turn(shard):
    assert [read(shard(5, rank)) for rank in range(5)] == [EVERY_LINE[rank::5] for rank in range(5)]


@pytest.mark.parametrize("reads", [None, 2])
@pytest.mark.parametrize("ranks", [1, 3, 4, 5, 20])
def test_every_record_goes_to_one_rank(shard, ranks, reads):
    shares = [read(shard(ranks, rank, num_parallel_reads=reads)) for rank in range(ranks)]
    assert sorted(line for share in shares for line in share) == EVERY_LINE


def test_a_seeded_source_is_dealt_out_anew_each_epoch():
    datasets = [rs.Dataset.from_source(range(31), shuffle=True, seed=3, shard=(2, rank)) for rank in range(2)]
    first, second = (read(dataset.repeat(2)) for dataset in datasets)
    assert sorted(first[:16] + second[:15]) == sorted(first[16:] + second[15:]) == list(range(31))
    assert set(first[:16]) != set(first[16:])


@pytest.mark.parametrize(
    "build",
    [
        lambda files, seed: rs.Dataset.from_source(range(9), shuffle=True, seed=seed, shard=(2, 0)),
        lambda files, seed: rs.Dataset.range(9).shuffle(9, seed).map(abs).shard(2, 0),
        lambda files, seed: rs.TextLineDataset(rs.Dataset.list_files(files, seed=seed), shard=(2, 0)),
    ],
)
def test_a_shuffle_before_a_shard_needs_a_seed(shard, tmp_path, build):
    with pytest.raises(rs.errors.InvalidArgumentError, match=r"test_rank_shards\.py:\d+ has no seed"):
        build(tmp_path / "*.txt", None)
    assert read(build(tmp_path / "*.txt", 1))


def test_a_shuffle_after_a_shard_needs_none(shard):
    assert sorted(read(shard(2, 1).shuffle(9))) == LINES[1] + LINES[3]


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_repeat_and_take_give_all_ranks_as_many_batches(shard, ranks):
    assert len({len(read(shard(ranks, rank))) for rank in range(ranks)}) > 1
    steps = len(EVERY_LINE) // (ranks * 2)
    for rank in range(ranks):
        batches = read(shard(ranks, rank).shuffle(10).repeat().batch(2).take(steps))
        assert [len(batch) for batch in batches] == [2] * steps
