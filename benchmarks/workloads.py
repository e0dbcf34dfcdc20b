"""The three workloads: their input, the functions that every system applies, and a check of the output."""

import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from raydata_stats.sources.example_proto import encode_example
from raydata_stats.sources.tfrecord import TFRecordWriter

SIDE = 224
FLOATS = [f"f{number}" for number in range(13)]
INTS = [f"i{number}" for number in range(26)]

_FILES = 4
_INPUTS = Path(__file__).resolve().parent.parent / "out" / "benchmarks"
_EXAMPLE_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type {
  name: "Feature"
  field { name: "floats" number: 2 type_name: "Floats" } field { name: "ints" number: 3 type_name: "Ints" }
}
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
"""

Pipeline = Callable[[], Iterable[Any]]
"""Each call gives one pass of batches."""


@dataclass(frozen=True)
class Workload:
    name: str
    size: int
    """Input elements."""
    batch: int

    def scaled(self, factor: float) -> "Workload":
        return replace(self, size=_FILES * max(round(self.size * factor / _FILES), 1))

    def files(self) -> list[str]:
        """The input's TFRecord files, written on first use."""
        folder = _INPUTS / f"{self.name}-{self.size}"
        if not folder.exists():
            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            records = {"image": _jpegs, "table": _examples}[self.name](np.random.default_rng(0))
            for number in range(_FILES):
                with TFRecordWriter(draft / f"{number}.tfrecord") as writer:
                    for _ in range(self.size // _FILES):
                        writer.write(next(records))
            draft.rename(folder)
        return sorted(map(str, folder.iterdir()))

    def rows(self, batch: Any) -> np.ndarray:
        """A row of numbers for each element of a batch, by which systems are compared."""
        if self.name == "table":
            rows = np.column_stack([np.asarray(batch[name], np.float64) for name in FLOATS + INTS])
        elif self.name == "image":
            images = np.asarray(batch)
            if images.shape[1:] != (SIDE, SIDE, 3) or images.dtype != np.uint8:
                raise ValueError(f"a batch of images is {images.dtype} of shape {images.shape}")
            rows = images[:, ::8, ::8].reshape(len(images), -1)
        else:
            rows = np.array(batch).reshape(-1, 1)
        if len(rows) > self.batch:
            raise ValueError(f"a batch holds {len(rows)} elements, not {self.batch}")
        return rows

    def count(self, batch: Any) -> int:
        return len(batch[FLOATS[0]] if self.name == "table" else batch)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", 1_000_000, 256),
        Workload("image", 2_000, 32),
        Workload("table", 100_000, 1024),
    )
}


def triple(x: Any) -> Any:
    return x * 3 + 1


def even(x: Any) -> Any:
    return x % 2 == 0


def eight_megabytes(number: int) -> np.ndarray:
    return np.full(1_000_000, number)


def decode(jpeg: bytes) -> np.ndarray:
    cv2 = _opencv()
    image: np.ndarray = cv2.resize(
        cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB), (SIDE, SIDE)
    )
    return image


def parse(records: Iterable[bytes]) -> dict[str, np.ndarray]:
    """Examples to columns through protobuf, for the systems that have no fast parser of their own."""
    read = _example_class().FromString
    rows = [read(record).features.feature for record in records]
    columns = {name: np.array([row[name].floats.value[0] for row in rows], np.float32) for name in FLOATS}
    return columns | {name: np.array([row[name].ints.value[0] for row in rows], np.int64) for name in INTS}


class Records:
    """TFRecord files by index, for the systems that have no reader. It skips the checksums."""

    def __init__(self, paths: list[str]) -> None:
        self._places = [(path, *place) for path in paths for place in _places(path)]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        path, length, offset = self._places[index]
        return os.pread(_descriptor(path), length, offset)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


def _places(path: str) -> Iterator[tuple[int, int]]:
    offset = 0
    while header := os.pread(_descriptor(path), 8, offset):
        (length,) = struct.unpack("<Q", header)
        yield length, offset + 12
        offset += length + 16


@cache
def _descriptor(path: str) -> int:
    return os.open(path, os.O_RDONLY)


@cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


@cache
def _opencv() -> Any:
    import cv2

    cv2.setNumThreads(1)
    return cv2


def _jpegs(random: np.random.Generator) -> Iterator[bytes]:
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    while True:
        for photo in photos:
            top, left = random.integers(photo.shape[0] - 375), random.integers(photo.shape[1] - 500)
            yield _opencv().imencode(".jpg", photo[top : top + 375, left : left + 500, ::-1])[1].tobytes()


def _examples(random: np.random.Generator) -> Iterator[bytes]:
    while True:
        values = random.random(len(FLOATS)).tolist() + random.integers(1_000_000, size=len(INTS)).tolist()
        yield encode_example(dict(zip(FLOATS + INTS, values, strict=True)))
