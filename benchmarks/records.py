"""A TFRecord reader and an Example parser, for the systems that have none of their own."""

import os
import struct
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from benchmarks.workloads import FLOATS, INTS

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


def parse_one(record: bytes) -> dict[str, Any]:
    row = _example_class().FromString(record).features.feature
    floats = {name: row[name].floats.value[0] for name in FLOATS}
    return floats | {name: row[name].ints.value[0] for name in INTS}


def parse_batch(records: Iterable[bytes]) -> dict[str, np.ndarray]:
    read = _example_class().FromString
    rows = [read(record).features.feature for record in records]
    columns = {name: np.array([row[name].floats.value[0] for row in rows], np.float32) for name in FLOATS}
    return columns | {name: np.array([row[name].ints.value[0] for row in rows], np.int64) for name in INTS}


class Records:
    """TFRecord files by index. It skips the checksums."""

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
