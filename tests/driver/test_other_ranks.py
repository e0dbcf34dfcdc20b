"""`shard="auto"`, even shards, and resuming from another rank's state."""

import json

import pytest
from helpers import items, placed

import raydata_stats as rs

Refused = rs.errors.InvalidArgumentError


@pytest.fixture
def be(monkeypatch):
    def be(ranks, rank):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("RANK", str(rank))

    return be


@pytest.fixture
def files(write):
    return [write("".join(f"{10 * file + line}\n" for line in range(10)), f"{file}.txt") for file in range(4)]


def source(shard="auto", length=41, **arguments):
    return rs.Dataset.from_source(range(length), shuffle=True, seed=1, shard=shard, **arguments)


def state_after(count, dataset, epoch=1):
    with placed(dataset).make_one_shot_iterator(epoch) as iterator:
        return items(iterator, count), json.loads(json.dumps(iterator.state_dict()))


def resumed(dataset, state, placement="local"):
    iterator = placed(dataset, placement).make_initializable_iterator()
    iterator.load_state_dict(state)
    return iterator


@pytest.mark.parametrize(
    "build",
    [
        lambda files, shard: source(shard).random_map(lambda x, rng: x + rng.random(), seed=2),
        lambda files, shard: rs.TextLineDataset(files, shard=shard),
        lambda files, shard: rs.TextLineDataset(files[0], shard=shard, num_parallel_reads=2),
        lambda files, shard: rs.TextLineDataset(rs.Dataset.list_files(files, seed=1), shard=shard),
        lambda files, shard: rs.Dataset.range(9).shard(*[shard] if shard == "auto" else shard),
        lambda files, shard: rs.Dataset.from_tensors(files[0]).flat_map(
            lambda f: rs.TextLineDataset(f, shard=shard)
        ),
    ],
)
def test_auto_finds_the_rank_when_iteration_starts(be, files, build):
    dataset = placed(build(files, "auto"))
    for shard in (2, 1), (3, 0), (1, 0):
        be(*shard)
        explicit = placed(build(files, shard))
        assert items(dataset.make_one_shot_iterator(0)) == items(iter(explicit))
        assert dataset.cardinality() == explicit.cardinality()


def test_an_actor_shards_its_inner_datasets_by_the_loops_rank(be, files, ray_running):
    be(2, 1)
    dataset = rs.Dataset.from_tensors(files[0]).flat_map(lambda file: rs.TextLineDataset(file, shard="auto"))
    assert list(map(int, dataset)) == [1, 3, 5, 7, 9]


def test_auto_never_guesses(be, monkeypatch):
    unseeded = placed(rs.Dataset.from_source(range(9), shuffle=True, shard="auto"))
    with pytest.raises(Refused, match="already sharded"):
        unseeded.shard("auto")
    be(2, 0)
    with pytest.raises(Refused, match="has no seed"):
        iter(unseeded)
    monkeypatch.delenv("RANK")
    with pytest.raises(rs.errors.FailedPreconditionError, match="not which one"):
        iter(placed(source()))


@pytest.mark.parametrize(
    ("length", "even", "each"), [(10, "drop", 2), (10, "pad", 3), (8, "pad", 2), (1, "pad", 1)]
)
def test_even_shards(length, even, each):
    shards = [source((4, rank), length, even=even) for rank in range(4)]
    found = [list(placed(shard)) for shard in shards]
    assert list(map(len, shards)) == list(map(len, found)) == [each] * 4
    assert len({x for shard in found for x in shard}) == min(length, 4 * each)


PIPELINES = {
    "source": lambda files, shard: (
        source(shard).random_map(lambda x, rng: x + rng.random(), 2).batch(3).prefetch(2)
    ),
    "files": lambda files, shard: (
        rs.TextLineDataset(files, shard=shard).map(int).filter(lambda x: x % 7).shuffle(5, 1).batch(3)
    ),
    "inner": lambda files, shard: (
        rs.Dataset.from_tensor_slices(files)
        .flat_map(lambda f: rs.TextLineDataset(f, shard="auto"))
        .shuffle(5, 1)
    ),
}


@pytest.mark.parametrize("auto", [True, False])
@pytest.mark.parametrize("name", PIPELINES)
def test_one_ranks_state_resumes_any_rank(be, files, name, auto):
    def pipeline(rank):
        be(2, rank)
        return PIPELINES[name](files, "auto" if auto else (2, rank))

    whole = state_after(None, pipeline(1))[0]
    for steps in range(len(whole) + 1):
        iterator = resumed(pipeline(0), state := state_after(steps, pipeline(0))[1]) and resumed(
            pipeline(1), state
        )
        assert items(iterator, 1) + items(resumed(pipeline(1), iterator.state_dict())) == whole[steps:]


@pytest.mark.parametrize("counts", [(2, 3, 1), (1, 4, 4), (3, 2, 5), (2, 2, 3)])
def test_a_source_is_dealt_out_anew_to_another_number_of_ranks(be, counts, placement):
    def pipeline():
        return source().map(abs).batch(2).prefetch(1)

    found, state = [], state_after(0, pipeline())[1]
    for ranks, steps in zip(counts, [3, 2, None], strict=True):
        states = []
        for rank in range(ranks):
            be(ranks, rank)
            with resumed(pipeline(), state, placement if rank == 1 else "local") as iterator:
                found += [x for batch in items(iterator, steps) for x in batch]
                states.append(iterator.state_dict())
        state = states[0]
    assert sorted(found) == list(range(41))


def fails(x):
    return 1 // (x % 2 - 1)


@pytest.mark.parametrize(
    ("build", "now", "reason"),
    [
        (lambda: source().filter(bool).batch(2), (3, 0), "saved on 2 ranks, and now there are 3.*Filter"),
        (lambda: source().shuffle(4), (2, 1), "Shuffle.* without a seed"),
        (
            lambda: source().flat_map(lambda x: rs.Dataset.range(9).shuffle(9)),
            (2, 1),
            "FlatMap.* without a seed",
        ),
        (lambda: source().map(fails), (2, 1), "errors in place of elements"),
    ],
)
def test_anything_else_is_refused_with_the_reason(be, build, now, reason):
    be(2, 0)
    state, at_the_end = state_after(7, build())[1], state_after(None, build())[1]
    be(*now)
    with pytest.raises(Refused, match=reason):
        resumed(build(), state)
    assert items(resumed(build(), at_the_end)) == []


def test_the_diagnosis_says_which_ranks_end_early(stats):
    for rank in range(3):
        with iter(placed(source((3, rank), 10).filter(lambda x: True))) as iterator:
            stats.subscribe(iterator, rank=rank)
            list(iterator)
    assert "Uneven ranks: ranks 1, 2 end after 3 steps; rank 0 ends after 4 steps." in str(stats.diagnose())


@pytest.mark.parametrize("name", ["", "cache"])
def test_each_rank_has_a_cache_of_its_own(be, tmp_path, name):
    dataset = placed(rs.Dataset.from_source(range(6), shard="auto").cache(name and tmp_path / name))
    for rank in 0, 1, 0, 1:
        be(2, rank)
        assert list(dataset) == [rank, rank + 2, rank + 4]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache.0-of-2", "cache.1-of-2"] * bool(name)


def test_the_errors_in_one_ranks_cache_drop_nothing_from_anothers(be):
    def dataset():
        return placed(
            rs.Dataset.range(8).shard("auto").map(lambda x: x + 0 // (x - 2)).ignore_errors().cache()
        )

    be(2, 0)
    first = dataset()
    with pytest.warns(match="kept a pass"):
        assert list(first) == [0, 4, 6]
    state = state_after(1, first)[1]
    be(2, 1)
    with pytest.warns(match="another rank"):
        assert list(resumed(dataset(), state)) == [3, 5, 7]


def test_an_inner_dataset_is_not_sharded_again(be, files):
    be(2, 0)
    paths = rs.Dataset.from_source(files, shard="auto")
    with pytest.raises(rs.errors.FailedPreconditionError, match="Shard it once"):
        list(placed(paths.flat_map(lambda path: rs.TextLineDataset(path).shard("auto")).ignore_errors()))
