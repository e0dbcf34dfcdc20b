"""The workloads' input, which is the same in every process and every run."""

import io
import shutil
import tarfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

import raydata_stats as rs
from benchmarks.workloads import FLOATS, INTS, PARTS, Workload, opencv

_FOLDER = Path(__file__).resolve().parent.parent / "out" / "benchmarks"
_LARGEST_ROW_GROUP = 100_000
_FEATURES = 20
_IMAGES_IN_A_SHARD = 128


def files(workload: Workload) -> list[str]:
    """The files of `image`, `table`, `parquet` or `remote`, written on first use."""
    folder = _FOLDER / f"{workload.name}-{workload.size}"
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write = {"parquet": _write_parquet, "remote": _write_tars}.get(workload.name, _write_records)
        write(draft, workload, np.random.default_rng(0))
        draft.rename(folder)
    return sorted(map(str, folder.iterdir()))


@cache
def arrays(workload: Workload) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    features = random.random((workload.size, _FEATURES), np.float32)
    return {"features": features, "label": random.integers(10, size=workload.size)}


def _write_parquet(folder: Path, workload: Workload, random: np.random.Generator) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    group = min(workload.size // PARTS, _LARGEST_ROW_GROUP)
    schema = pa.schema(dict.fromkeys(FLOATS, pa.float32()) | dict.fromkeys(INTS, pa.int64()))
    with pq.ParquetWriter(folder / "rows.parquet", schema) as writer:
        for start in range(0, workload.size, group):
            count = min(group, workload.size - start)
            columns = {name: random.random(count, np.float32) for name in FLOATS}
            columns |= {name: random.integers(1_000_000, size=count) for name in INTS}
            writer.write_table(pa.table(columns))


def _write_records(folder: Path, workload: Workload, random: np.random.Generator) -> None:
    records = {"image": _jpegs, "table": _examples}[workload.name](random)
    for number in range(PARTS):
        with rs.TFRecordWriter(folder / f"{number}.tfrecord") as writer:
            for _ in range(workload.size // PARTS):
                writer.write(next(records))


def _write_tars(folder: Path, workload: Workload, random: np.random.Generator) -> None:
    jpegs = _jpegs(random)
    for first in range(0, workload.size, _IMAGES_IN_A_SHARD):
        with tarfile.open(folder / f"{first:06}.tar", "w") as shard:
            for number in range(first, min(first + _IMAGES_IN_A_SHARD, workload.size)):
                member = tarfile.TarInfo(f"{number:06}.jpg")
                member.size = len(jpeg := next(jpegs))
                shard.addfile(member, io.BytesIO(jpeg))


def _jpegs(random: np.random.Generator) -> Iterator[bytes]:
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    while True:
        for photo in photos:
            top, left = random.integers(photo.shape[0] - 375), random.integers(photo.shape[1] - 500)
            yield opencv().imencode(".jpg", photo[top : top + 375, left : left + 500, ::-1])[1].tobytes()


def _examples(random: np.random.Generator) -> Iterator[bytes]:
    while True:
        values = random.random(len(FLOATS)).tolist() + random.integers(1_000_000, size=len(INTS)).tolist()
        yield rs.encode_example(dict(zip(FLOATS + INTS, values, strict=True)))
