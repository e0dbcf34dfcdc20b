"""The files that the samples' readers read. Checkpoints hold offsets into them, so they must not change."""

import gzip
import json
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

import raydata_stats as rs

LONG = 1500
"""Records in a long file: enough to span several of the 512 KiB blocks in which files are read."""
ROW_GROUP = 1300
SHORT = (11, 0, 23, 5, 17)
"""Records in each of the short files."""


def write_inputs(folder):
    for name, (count, width, start) in _files().items():
        numbers = range(start, start + count)
        texts = [f"{number} é {'x' * (width + number * 37 % 29)}" for number in numbers]
        rows = [_row(number, text) for number, text in zip(numbers, texts, strict=True)]
        with rs.TFRecordWriter(folder / f"{name}.tfrecord") as writer:
            for text in texts:
                writer.write(text.encode())
        _write_lines(folder / f"{name}.txt", texts)
        _write_lines(folder / f"{name}.jsonl", [json.dumps(row | {"tags": [row["id"]]}) for row in rows])
        _write_lines(folder / f"{name}.csv", [",".join(_row(0, "")), *(_cells(row, ",") for row in rows)])
        if name != "long":
            _write_parquet(folder / f"{name}.parquet", numbers, 8)
            _write_examples(folder / f"{name}.examples", numbers)
    _write_parquet(folder / "long.parquet", range(2 * ROW_GROUP + 1100), ROW_GROUP)
    _write_variants(folder)


def _files():
    short = {f"short-{index}": (count, 0, 100 * index) for index, count in enumerate(SHORT)}
    return {"long": (LONG, 800, 0), **short}


def _row(number, text):
    score = None if number % 7 == 3 else number / 4
    return {"id": number, "score": score, "flag": number % 3 == 0, "text": text}


def _cells(row, delimiter):
    return delimiter.join("" if cell is None else str(cell) for cell in row.values())


def _write_lines(path, lines, end="\n", encoding="utf-8"):
    path.write_bytes("".join(line + end for line in lines).encode(encoding))


def _write_parquet(path, numbers, row_group):
    columns = {
        "id": pa.array(numbers, pa.int64()),
        "small": pa.array([number % 100 for number in numbers], pa.int8()),
        "ratio": pa.array([number / 3 for number in numbers], pa.float32()),
        "flag": pa.array([number % 3 == 0 for number in numbers], pa.bool_()),
        "maybe": pa.array([None if number % 1201 == 3 else number for number in numbers], pa.int32()),
        "text": pa.array([f"é{number}" for number in numbers], pa.string()),
        "raw": pa.array([b"%d\0" % number for number in numbers], pa.binary()),
        "tags": pa.array([[number] * (number % 3) for number in numbers], pa.list_(pa.int32())),
    }
    pq.write_table(pa.table(columns), path, row_group_size=row_group)


def _write_examples(path, numbers):
    with rs.TFRecordWriter(path) as writer:
        for number in numbers:
            features = {"id": number, "point": [number / 3, -1.5], "name": f"n{number}"}
            if number % 3:
                features |= {"words": ["w"] * (number % 3), "counts": [number] * (number % 3), "label": 1}
            writer.write(rs.encode_example(features))


def _write_variants(folder):
    for suffix in ("tfrecord", "txt", "csv", "jsonl"):
        (folder / f"long.{suffix}.gz").write_bytes(gzip.compress((folder / f"long.{suffix}").read_bytes(), 1))
    (folder / "zlib.tfrecord.z").write_bytes(zlib.compress((folder / "short-2.tfrecord").read_bytes()))
    _write_lines(folder / "wide.txt", [f"{n} é {'x' * 500}" for n in range(LONG)], "\r\n", "utf-16")
    rows = [_cells(_row(number, f'"é;\n{number}"'), ";") for number in range(40)]
    _write_lines(folder / "odd.csv", ["a title", "old;names;are;dropped", *rows], "\r\n", "latin-1")
    lines = [json.dumps({"id": number, "é": "é"}, ensure_ascii=False) for number in range(40)]
    _write_lines(folder / "odd.jsonl", ["a title", *lines], encoding="latin-1")

    damaged = bytearray((folder / "short-2.tfrecord").read_bytes())
    damaged[damaged.index(b"205 ")] ^= 1
    (folder / "damaged.tfrecord").write_bytes(damaged[:-3])
    _write_lines(folder / "damaged.csv", ["a,b", *("1" if n == 9 else f"{n},x" for n in range(30))])
    _write_lines(folder / "damaged.jsonl", ["{" if n == 9 else f'{{"a": {n}}}' for n in range(30)])
