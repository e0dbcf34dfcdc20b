"""Large TFRecords are read one by one where that saves a copy. Nothing but the speed may show it."""

import json
import os
import random

import pytest
from helpers import placed

import raydata_stats as rs
from raydata_stats.engine.blocks import Objects
from raydata_stats.formats import tfrecord
from raydata_stats.formats.file import File
from raydata_stats.formats.tfrecord import TFRecordFormat, frame
from raydata_stats.plan.placement import place
from raydata_stats.plan.steps import compile_plan

LARGE = [random.Random(number).randbytes(40_000 + number) for number in range(60)]
FRAMES = list(map(frame, LARGE))


def read(path, becomes_rows, cursor=None):
    """Each record or error, with the bytes read for it."""
    found = []
    try:
        for records, sizes, _ in TFRecordFormat().read(File(path, becomes_rows=becomes_rows), cursor):
            found += zip(
                [str(records)] if isinstance(records, Exception) else records.rows(), sizes, strict=True
            )
    except rs.errors.DataLossError as error:
        found.append((str(error), None))
    return found


def test_no_flipped_byte_or_cut_gives_another_result(write):
    data, size = b"".join(FRAMES[:3]), len(FRAMES[0])
    for at in [*range(14), *range(size - 6, size + 14), *range(len(data) - 6, len(data))]:
        for content in data[:at], data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]:
            path = write(content)
            assert read(path, True) == read(path, False)


def test_every_cursor_resumes_either_way_and_small_records_go_back_to_buffers(write):
    written = [*LARGE, *[b"small"] * 100, *LARGE]
    path, done, kinds = write(b"".join(map(frame, written))), 0, []
    for records, _, cursor in TFRecordFormat().read(File(path, becomes_rows=True)):
        done, kinds = done + len(records), [*kinds, type(records) is Objects]
        for becomes_rows in True, False:
            assert [record for record, _ in read(path, becomes_rows, cursor)] == written[done:]
    assert done == len(written) and kinds[:3] == [True, True, False]


@pytest.mark.parametrize("tail", [[], [b"small"] * 100])
@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_file_that_loses_its_name_is_read_to_its_end(write, change, tail):
    path = write(b"".join([*FRAMES, *map(frame, tail)]))
    pieces = TFRecordFormat().read(File(path, becomes_rows=True))
    records = next(pieces).records.rows()
    os.remove(path)
    if change == "replaced":
        with open(path, "wb") as other:
            other.write(b"".join(FRAMES * 2))
    assert records + [record for piece in pieces for record in piece.records.rows()] == LARGE + tail


def test_records_of_uneven_size_are_counted_exactly(write):
    written = [bytes(400_000), *LARGE[:2], bytes(3_000_000), *LARGE]
    pieces = TFRecordFormat().read(File(write(b"".join(map(frame, written))), becomes_rows=True))
    assert sum(piece.records.nbytes for piece in pieces) == sum(map(len, written))


def test_the_limit_holds(write, monkeypatch):
    monkeypatch.setattr(tfrecord.limits, "MAX_RECORD_BYTES", 40_000)
    (first, _), (error, _) = read(write(b"".join(FRAMES)), True)
    assert first == LARGE[0] and "40,001 bytes is past the limit" in error


@pytest.mark.parametrize(("before", "after"), [("local", "actors"), ("actors", "local")])
def test_a_checkpoint_moves_between_the_two_ways(ray_running, write, before, after):
    dataset = rs.TFRecordDataset(write(b"".join(FRAMES))).shuffle(5, seed=1).map(len)
    with iter(placed(dataset, before)) as iterator:
        first = [next(iterator) for _ in range(33)]
        state = json.dumps(iterator.state_dict())
    with iter(placed(dataset, after)) as iterator:
        iterator.load_state_dict(json.loads(state))
        assert first + list(iterator) == list(placed(dataset))


@pytest.mark.parametrize(
    ("build", "placements"),
    [
        (lambda records: records, ["local"]),
        (lambda records: records.shuffle(3).map(len, 2, workers="threads").batch(2), ["fused", "local"]),
        (lambda records: records.map(len, 2), ["local"]),
        (lambda records: records.batch(2).map(len), []),
    ],
)
def test_only_records_that_stay_in_their_process_become_rows(write, build, placements):
    def becomes_rows(placement):
        layout = place(compile_plan(build(rs.TFRecordDataset(write(b"")))._node).step, placement)
        steps = [step for process in (layout.consumer, *layout.actors.values()) for step in process.steps]
        return next(step for step in steps if step.name == "TFRecord").becomes_rows

    assert list(filter(becomes_rows, ["actors", "fused", "local"])) == placements
