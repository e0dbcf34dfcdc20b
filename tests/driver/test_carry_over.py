"""Going on from the states of all ranks, on other ranks and with other pipelines."""

import functools
import json
import random
import re
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import items, placed

import raydata_stats as rs

Refused = rs.errors.InvalidArgumentError
SIZES = [17, 4, 26, 9, 24]
TOTAL = sum(SIZES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three corpora of the same file names, as text and as Parquet. Record n of corpus c is 1000c + n."""
    root = tmp_path_factory.mktemp("corpora")
    for corpus in range(3):
        (root / str(corpus)).mkdir()
        numbers = iter(range(1000 * corpus, 1000 * corpus + TOTAL))
        for index, size in enumerate(SIZES):
            own = [next(numbers) for _ in range(size)]
            (root / f"{corpus}/{index}.txt").write_text("".join(f"{n}\n" for n in own))
            table = pa.table({"n": pa.array(own, pa.int64())})
            pq.write_table(table, root / f"{corpus}/{index}.parquet", row_group_size=7)
    return root


def source(folder, corpus, kind, shard, shuffle=False, reads=None):
    numbers = range(1000 * corpus, 1000 * corpus + TOTAL)
    options = {"shard": shard, "shuffle": shuffle, "seed": 3}
    if kind == "text":
        return rs.TextLineDataset(f"{folder}/{corpus}/*.txt", num_parallel_reads=reads, **options).map(int)
    if kind == "parquet":
        rows = rs.ParquetDataset(f"{folder}/{corpus}/*.parquet", num_parallel_reads=reads, **options)
        return rows.map(lambda row: row["n"])
    if kind == "source":
        return rs.Dataset.from_source(list(numbers), **options)
    if kind == "lines":
        return rs.TextLineDataset(f"{folder}/{corpus}/*.txt").shard(*shard).map(int)
    whole = rs.Dataset.range(numbers.start, numbers.stop)
    return (
        (whole if kind == "range" else rs.Dataset.from_tensor_slices(np.array(numbers)))
        .shard(*shard)
        .map(int)
    )


def tokens(n):
    """Each names its record and its place there. 0 is padding."""
    return np.arange(n * 7 % 10) + 10 * n + 1


def flat(elements):
    found = [np.ravel(each["tokens"] if isinstance(each, dict) else each) for each in elements]
    return [int(n) for some in found for n in some]


def run(build, stops, chunk=0, placement="local", **loading):
    """For each (ranks, steps), goes on from the states before. Returns what each rank of each run got."""
    runs, states = [], None
    for number, (ranks, steps) in enumerate(stops):
        got, saved = [], []
        for rank in range(ranks):
            iterator = placed(build((ranks, rank), number), placement, chunk).make_initializable_iterator()
            iterator.load_state_dict(states, **loading) if states else iterator.initialize()
            with iterator:
                got.append(items(iterator, steps(rank) if callable(steps) else steps))
                saved.append(json.loads(json.dumps(iterator.state_dict())))
        runs.append(got)
        states = saved[::-1]
    return runs


def delivered(runs):
    return Counter(n for ranks in runs for got in ranks for n in flat(got))


def random_case(folder, seed, changes):
    draw = random.Random(seed)
    kinds = ["text", "text", "parquet", "source", "range", "slices", "lines"]
    corpora = [
        (draw.choice(kinds), draw.random() < 0.5, draw.choice([None, None, 2]))
        for _ in range(draw.randint(1, 3))
    ]
    passes, repeats_last, filters = draw.randint(1, 3), draw.random() < 0.4, draw.random() < 0.4
    end = draw.choice(
        ["", "batch", "buckets", "best fit", *([] if changes else ["pack", "pack", "flat_map"])]
    )

    def build(shard, number):
        recipe = random.Random(f"{seed} {number * changes}")
        inputs = []
        for corpus, (kind, shuffle, reads) in enumerate(corpora):
            dataset = source(folder, corpus, kind, shard, shuffle, reads)
            dataset = dataset.filter(lambda n: n % 4) if filters else dataset
            dataset = dataset.shuffle(recipe.randint(2, 25)) if recipe.random() < 0.5 else dataset
            inputs.append(dataset if repeats_last else dataset.repeat(passes))
        weights = [recipe.randint(1, 5) for _ in inputs]
        size_func = recipe.choice([None, lambda n: n % 5])
        dataset = rs.Dataset.sample_from_datasets(inputs, weights, size_func=size_func)
        dataset = dataset.repeat(passes) if repeats_last else dataset
        dataset = dataset.shuffle(recipe.randint(2, 60)) if recipe.random() < 0.5 else dataset
        size = recipe.randint(2, 4)
        if end == "batch":
            dataset = dataset.batch(size)
        elif end == "buckets":
            dataset = dataset.bucket_by_sequence_length(
                lambda n: n % 9, [1, 5], [size, 2, 3], no_padding=True
            )
        elif end == "flat_map":
            dataset = dataset.interleave(lambda n: rs.Dataset.from_tensor_slices(tokens(n)), size - 1).batch(
                5
            )
        elif end:
            dataset = dataset.map(tokens).pack(
                9 + size, split=end == "pack", open_rows=1 if end == "pack" else 3
            )
        return dataset.prefetch(2)

    kept = [n for c in range(len(corpora)) for n in range(1000 * c, 1000 * c + TOTAL) if n % 4 or not filters]
    is_tokens = end in ("pack", "best fit", "flat_map")
    expected = Counter(flat(map(tokens, kept)) * passes if is_tokens else kept * passes)
    stops = []
    for _ in range(draw.randint(1, 4)):
        steps = [draw.randint(0, 14) for _ in range(7)]
        stops.append((draw.randint(1, 7), steps.__getitem__ if draw.random() < 0.5 else steps[0]))
    return build, [*stops, (draw.randint(1, 6), None)], draw.choice([0, 1, 3]), expected, is_tokens


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_each_record_comes_once_whatever_the_ranks_and_recipes(folder, seed, changes):
    build, stops, chunk, expected, is_tokens = random_case(folder, seed, changes)
    found = delivered(run(build, stops, chunk, allow_changes=changes))
    if is_tokens:
        del found[0]
    assert found == expected


READING = {
    "lines": lambda path: rs.TextLineDataset(path).map(int),
    "bare": rs.TextLineDataset,
    "filtered": lambda path: rs.TextLineDataset(path).map(int).filter(lambda n: n % 4),
    "batched": lambda path: rs.TextLineDataset(path).map(int).batch(3).unbatch().prefetch(1),
    "nested": lambda path: rs.TextLineDataset(path).flat_map(lambda n: rs.Dataset.from_tensors(int(n))),
    "parquet": lambda path: rs.ParquetDataset(path[:-3] + "parquet").map(lambda row: row["n"]),
}


def long_tokens(n):
    return np.arange(n * 7 % 23) + 30 * n + 1


def chunks(sequence):
    return rs.Dataset.range(0, len(sequence), 5).map(lambda start: sequence[start : start + 5])


def splitting_case(folder, seed, changes):
    """Files are split into records, those into chunks and those into rows, with buffers in between."""
    draw = random.Random(seed)
    corpora = [draw.choice([*READING, "text", "parquet", "source"]) for _ in range(draw.randint(1, 2))]
    passes, repeats_at = draw.randint(1, 2), draw.randrange(3)
    chunked, end = draw.random() < 0.5, draw.choice(["", "pack", "pack", "pack", "best fit"])
    flips = [draw.random() < 0.5 for _ in range(8)]

    def build(shard, number):
        recipe = random.Random(f"{seed} {number * changes}")

        def held(dataset):
            return dataset.shuffle(recipe.randint(2, 30)) if recipe.random() < 0.6 else dataset

        def repeated(dataset, place):
            return dataset.repeat(passes) if place == repeats_at else dataset

        inputs = []
        for corpus, kind in enumerate(corpora):
            if kind in READING and (kind != "parquet" or flips[0]):
                names = rs.Dataset.list_files(f"{folder}/{corpus}/*.txt", flips[1], 3).shard(*shard)
                calls, cycle = recipe.choice([None, 2]), recipe.randint(2, 3)
                dataset = repeated(held(names), 0).interleave(READING[kind], cycle, 2, calls).map(int)
            else:
                dataset = repeated(source(folder, corpus, kind, shard, flips[2], 2 if flips[3] else None), 0)
            inputs.append(repeated(held(dataset), 1))
        dataset = functools.reduce(rs.Dataset.concatenate, inputs)
        dataset = (
            (rs.Dataset.sample_from_datasets(inputs) if flips[7] else dataset)
            .filter(lambda n: n % 5 < 2)
            .map(long_tokens)
        )
        dataset = held(dataset.interleave(chunks, 1 + flips[4])) if chunked else dataset
        if end:
            length, split = recipe.randint(4, 9), end == "pack"
            dataset = dataset.pack(length) if split else dataset.pack(length + 20, split=False, open_rows=3)
            dataset = held(dataset.map(lambda row: row["tokens"]))
        dataset = repeated(dataset, 2)
        if flips[5]:
            dataset = dataset.bucket_by_sequence_length(lambda row: int(row.sum()) % 7, [1], [3, 2])
        return dataset.padded_batch(2) if not flips[5] and flips[6] else dataset

    numbers = [
        n
        for corpus, kind in enumerate(corpora)
        for n in range(1000 * corpus, 1000 * corpus + TOTAL)
        if n % 5 < 2 and (n % 4 or kind != "filtered")
    ]
    stops = [(draw.randint(1, 4), draw.randint(0, 15)) for _ in range(draw.randint(1, 5))]
    expected = Counter(flat(map(long_tokens, numbers)) * passes)
    return build, [*stops, (draw.randint(1, 4), None)], draw.choice([0, 1, 3]), expected


@pytest.mark.parametrize("seed", range(9))
def test_each_token_comes_once_wherever_records_are_split_and_held(folder, seed):
    build, stops, chunk, expected = splitting_case(folder, seed, False)
    found = delivered(run(build, stops, chunk))
    del found[0]
    assert found == expected


@pytest.mark.parametrize("seed", range(9, 12))
def test_with_other_recipes_only_the_counted_records_come_again(folder, seed):
    build, stops, chunk, expected = splitting_case(folder, seed, True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        runs = run(build, stops, chunk, allow_changes=True)
    found = delivered(runs)
    del found[0]
    counted = sum(int(match[1]) for each in caught if (match := re.match(r"Up to (\d+)", str(each.message))))
    assert not expected - found and len({token // 30 for token in found - expected}) <= counted


def test_it_works_on_actors(folder):
    def build(shard, _):
        names = rs.Dataset.list_files(f"{folder}/0/*.txt", seed=1).shard(*shard)
        return names.flat_map(READING["lines"]).shuffle(10).map(tokens).pack(8).shuffle(4)

    found = delivered(run(build, [(2, 5), (1, 4), (2, None)], placement="actors"))
    del found[0]
    assert found == Counter(flat(map(tokens, range(TOTAL))))


@pytest.mark.parametrize("kind", ["text", "parquet", "source"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_what_is_left_is_shared_evenly(folder, kind, shuffle):
    _, last = run(lambda shard, _: source(folder, 0, kind, shard, shuffle).shuffle(6), [(2, 11), (3, None)])
    sizes = list(map(len, last))
    assert sum(sizes) == TOTAL - 22 and max(sizes) - min(sizes) <= (4 if kind == "text" else 1)


@pytest.mark.parametrize(("even", "each"), [("drop", 19), ("pad", 20)])
def test_even_shards_stay_even(even, each):
    def build(shard, _):
        return rs.Dataset.from_source(range(80), True, 0, shard=shard, even=even).shuffle(5)

    assert list(map(len, run(build, [(2, 11), (3, None)])[1])) == [each] * 3


def test_on_the_same_ranks_each_goes_on_exactly(folder):
    def build(shard, _):
        return source(folder, 0, "text", shard).scan(0, lambda total, n: (total + n, total))

    (whole,), (first, rest) = run(build, [(3, None)]), run(build, [(3, 4), (3, None)])
    assert [a + b for a, b in zip(first, rest, strict=True)] == whole


def test_a_take_that_ends_the_epoch_keeps_its_share(folder):
    def build(shard, _):
        return source(folder, 0, "parquet", shard, True).repeat().batch(2).take(TOTAL // (2 * shard[0]))

    runs = run(build, [(2, 10), (4, None)])
    assert list(map(len, runs[1])) == [5] * 4 and delivered(runs) == Counter(range(TOTAL))


def test_corpora_can_be_added_and_removed(folder):
    def build(shard, number):
        corpora = [source(folder, c, "text", shard).shuffle(8) for c in ([0, 1], [2, 1])[number]]
        return rs.Dataset.sample_from_datasets(corpora, [1, 1 + number])

    with pytest.raises(Refused, match="allow_changes=True"):
        run(build, [(2, 20), (2, None)])
    with pytest.warns(UserWarning, match=r"data of TextLine\(2/\*.txt\), which starts from its beginning"):
        found = delivered(run(build, [(2, 20), (2, None)], allow_changes=True))
    assert {n: count for n, count in found.items() if n >= 1000} == dict.fromkeys(
        [*range(1000, 1000 + TOTAL), *range(2000, 2000 + TOTAL)], 1
    )


def test_a_record_that_was_begun_comes_again_whole_in_another_pipeline():
    def packed(length):
        return placed(rs.Dataset.range(1, 4).map(lambda n: np.arange(5) + 10 * n).pack(length))

    next(iterator := iter(packed(7)))
    resumed, stats = packed(5).make_initializable_iterator(), rs.StatsAggregator(in_process=True)
    stats.subscribe(resumed)
    with pytest.warns(UserWarning, match="1 records of Range had been delivered in part"):
        resumed.load_state_dict(iterator.state_dict(), allow_changes=True)
    assert flat(resumed) == [*range(20, 25), *range(30, 35)]
    assert [
        each["records_repeated"] for each in stats.snapshot().counters.values() if "records_repeated" in each
    ] == [1]


def test_pieces_that_cannot_be_made_again_come_whole_only_if_allowed(folder):
    def build(shard, _):
        return source(folder, 0, "text", shard).random_map(lambda n, _: tokens(n), 1).pack(8).shuffle(4)

    with pytest.raises(Refused, match=r"RandomMap.* would draw other numbers.*allow_changes=True"):
        run(build, [(2, 5), (3, None)])


def test_a_gap_in_a_sequence_begins_a_new_segment():
    def build(shard, _):
        return rs.Dataset.range(1).shard(*shard).map(lambda _: np.arange(1, 200)).pack(4).shuffle(9, seed=1)

    rows = [row for got in run(build, [(1, 12), (2, None)])[1] for row in got]
    found, ids = (np.array([row[key] for row in rows]) for key in ("tokens", "segment_ids"))
    assert ((np.diff(found) == 1) == (np.diff(ids) == 0))[ids[:, 1:] > 0].all()


def test_a_pipeline_that_has_no_shard_on_one_rank_is_the_same_pipeline(folder):
    def build(shard, _):
        names = rs.Dataset.list_files(f"{folder}/0/*.txt", seed=1)
        return rs.TextLineDataset(names, shard=shard).shuffle(9).map(int)

    assert delivered(run(build, [(2, 7), (1, 9), (3, None)])) == Counter(range(TOTAL))


def test_the_files_of_an_interleave_go_on_at_their_records_with_other_sizes(folder):
    def build(shard, number):
        names = rs.Dataset.list_files(f"{folder}/0/*.txt", seed=number).shard(*shard)
        return names.interleave(rs.TextLineDataset, 2 + number).map(int).shuffle(5 + number).batch(1 + number)

    assert delivered(run(build, [(2, 7), (3, 3), (1, 3), (2, None)], allow_changes=True)) == Counter(
        range(TOTAL)
    )


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda d: d.scan(0, lambda s, n: (s, n)), "Scan.* depends on the elements that came before"),
        (lambda d: d.enumerate(), "Enumerate.* depends on"),
        (lambda d: d.take(30), "chooses elements by their place"),
        (lambda d: d.repeat(2).repeat(2), "repeated already"),
        (lambda d: d.concatenate(rs.Dataset.from_generator(lambda: [1])), "cannot go to a record"),
        (lambda d: d.concatenate(rs.Dataset.range(3)), "every source the same shard="),
    ],
)
def test_what_cannot_be_carried_over_is_refused(then, reason):
    with pytest.raises(Refused, match=f"saved on 2 ranks, and cannot be carried over to 3: .*{reason}"):
        run(lambda shard, _: then(rs.Dataset.range(99).shard(*shard)), [(2, 3), (3, 1)], allow_changes=True)


def test_the_list_must_have_every_rank():
    states = []
    for rank in (0, 2):
        next(iterator := iter(placed(rs.Dataset.range(9).shard(3, rank))))
        states.append(iterator.state_dict())
    with pytest.raises(Refused, match="rank 1's is missing"):
        placed(rs.Dataset.range(9).shard(2, 0)).make_initializable_iterator().load_state_dict(states)


def test_errors_cost_only_their_own_records(folder):
    def build(shard, _):
        failing = source(folder, 0, "text", shard).map(lambda n: n + 0 // (n % 7))
        return failing.shuffle(5).batch(3).ignore_errors()

    assert delivered(run(build, [(2, 3), (3, 2), (2, None)])) == Counter(n for n in range(TOTAL) if n % 7)


def test_long_runs_of_records_are_counted_as_short_ones_are():
    def build(shard, _):
        shuffled = rs.Dataset.range(120_000).shard(*shard).shuffle(3000)
        return shuffled.filter(lambda n: n % 60_000 > 30_000).shuffle(700).batch(900)

    expected = Counter(n for n in range(120_000) if n % 60_000 > 30_000)
    assert delivered(run(build, [(1, 12), (2, 9), (3, None)])) == expected


def test_a_state_takes_few_bytes_for_each_element_held():
    with iter(placed(rs.Dataset.range(10**6).shuffle(50_000).batch(1000))) as iterator:
        items(iterator, 400)
        assert len(json.dumps(iterator.state_dict())) < 8 * 50_000
