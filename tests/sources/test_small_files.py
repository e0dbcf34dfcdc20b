"""Small inner files are read without a stage each. Nothing but the speed may show it."""

import gzip
import json
import os
import random
import threading

import pytest
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.engine.passes import small_datasets
from raydata_stats.formats.tfrecord import frame
from raydata_stats.sources import files

TEXTS = [
    b"a\nb\n",
    b"no end",
    b"crlf\r\nand\rcr\r",
    b"\n\n",
    b"",
    b"\xef\xbb\xbfmarked\nline\n",
    b"\xef\xbb\xbf",
    "é\u2028\x0b\x0c\x1c\x85\n".encode(),
    b"good\n\xff bad\ngood\n",
    gzip.compress(b"compressed, but not by its name\n"),
    b"long\n" * 20_000,
]
RECORDS = [frame(b"a") + frame(b""), frame(b"b") * 5, frame(b"c") + frame(b"cut")[:-2], b"no records here"]
READERS = {
    "bytes": (rs.TextLineDataset, TEXTS),
    "text": (lambda path: rs.TextLineDataset(path, encoding="utf-8"), TEXTS),
    "skipping": (lambda path: rs.TextLineDataset(path, skip_rows=1, name=f"Lines{len(path) % 2}"), TEXTS),
    "records": (rs.TFRecordDataset, RECORDS),
    "csv": (rs.CsvDataset, [b"n,m\n1,2\n3,4\n", b"n,m\n0.5,x\n", b"n\n", b"k\n7\n"]),
}


@pytest.fixture(params=READERS)
def interleaved(request, write):
    reader, contents = READERS[request.param]
    chosen = random.Random(0).choices(contents, [1 if len(each) < 1000 else 0.2 for each in contents], k=60)
    paths = [write(content, str(number)) for number, content in enumerate(chosen)]
    paths.insert(30, paths[0] + " is missing")
    return lambda *cycle: placed(rs.Dataset.from_tensor_slices(paths).interleave(reader, *cycle))


def observed(dataset, limit):
    stats = rs.StatsAggregator(in_process=True)
    with iter(dataset) as iterator:
        stats.subscribe(iterator)
        found = items(iterator, limit)
    snapshot = stats.snapshot()
    counts = [
        (stage.name, stage.passes, stage.elements_out, stage.errors, stage.bytes_read, stage.used)
        for stage in snapshot.runs[0].stages
    ]
    return found, snapshot.counters, sorted(counts) if limit is None else None


@pytest.mark.parametrize("cycle", [(1, 1), (3, 1), (7, 2), (100, 1)])
@pytest.mark.parametrize("limit", [7, 40, None])
def test_elements_and_counts_are_those_of_stages(interleaved, cycle, limit, monkeypatch):
    quick = observed(interleaved(*cycle), limit)
    monkeypatch.setattr(files, "_SMALL_FILE_BYTES", 0)
    assert quick == observed(interleaved(*cycle), limit)


def test_a_checkpoint_after_each_item(interleaved):
    dataset = interleaved(3, 2).take(40)
    whole, states = [], []
    with iter(dataset) as iterator:
        while found := items(iterator, 1):
            whole += found
            states.append(json.dumps(iterator.state_dict()))
    for index, state in enumerate(states):
        with iter(dataset) as resumed:
            resumed.load_state_dict(json.loads(state))
            assert items(resumed) == whole[index + 1 :]


def test_small_files_get_no_stage_and_are_read_in_runs(write, monkeypatch):
    runs, take = [], small_datasets.SmallDatasets.take
    monkeypatch.setattr(
        small_datasets.SmallDatasets, "take", lambda *given: runs.append(take(*given)) or runs[-1]
    )
    paths = [write(f"{number}\n", str(number)) for number in range(50)]
    dataset = placed(rs.Dataset.from_tensor_slices(paths).interleave(rs.TextLineDataset, 4))
    assert list(map(int, dataset)) == list(range(50))
    assert sum(map(len, runs)) == 50 and len(runs) < 25


def test_a_function_may_reuse_one_temporary_file(write):
    def lines(number):
        return [f"{number} {line}" for line in range(20_000 if number % 9 == 5 else 2)]

    def fetched(number):
        return rs.TextLineDataset(write("\n".join(lines(number))), encoding="utf-8")

    expected = [line for number in range(30) for line in lines(number)]
    assert list(placed(rs.Dataset.range(30).flat_map(fetched))) == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_opened_once(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=("a\nb\n",), daemon=True).start()
    assert list(placed(rs.TextLineDataset(rs.Dataset.from_tensor_slices([str(path)])))) == [b"a", b"b"]
