"""Examples through protobuf, one at a time: the encoder, and the decoder that defines what a record means."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from raydata_stats.errors import InvalidArgumentError

# The wire format of `tensorflow.Example`. Its map is spelled as a list of entries with unopened values, so
# that entries keep their order, repeated ones are counted, and features nobody asked for are not parsed.
# A SequenceExample's context is its field 1, so that is read and written as an Example.
_SCHEMA = """
name: "example.proto" syntax: "proto2"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "SequenceExample" field { name: "feature_lists" number: 2 type_name: "Features" } }
message_type {
  name: "FeatureList" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature" }
}
message_type {
  name: "Features" field { name: "entry" number: 1 label: LABEL_REPEATED type_name: "Entry" }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
}
message_type {
  name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT options { packed: true } }
}
message_type {
  name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 options { packed: true } }
}
"""
_POOL = descriptor_pool.DescriptorPool()  # private, since TensorFlow may share the process
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))
_Feature: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Feature"))
_Entry: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Entry"))
_SequenceExample: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("SequenceExample"))
_FeatureList: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("FeatureList"))
_Int64List: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Int64List"))

Wanted = tuple[tuple[str, str], ...]
"""The features to decode: the name of each, and its kind of list."""

DTYPES = {"bytes_list": np.dtype(object), "float_list": np.dtype("f4"), "int64_list": np.dtype("i8")}
_SCALARS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def encode_example(features: Mapping[str, Any]) -> bytes:
    """Serializes a dict of numbers, bytes, strings, or lists or arrays of one of these, as an Example.

    Arrays are flattened. Integers and booleans are stored as int64, floats as float32 and strings as
    UTF-8. `None` and `[]` have no type, and parse as a missing feature.
    """
    return _encoded(_Example(features={}), "features", features, _feature)


def encode_feature_lists(feature_lists: Mapping[str, Any]) -> bytes:
    return _encoded(_SequenceExample(feature_lists={}), "feature_lists", feature_lists, _feature_list)


def _encoded(example: Any, field: str, features: Mapping[str, Any], encode: Callable[[Any], Any]) -> bytes:
    if not isinstance(features, Mapping):
        raise TypeError(f"an Example is made of a dict of values by name, not {type(features).__name__}")
    for name, value in features.items():
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {name!r}")
        try:
            feature = encode(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgumentError(f"feature {name!r} cannot be stored in an Example: {error}") from None
        getattr(example, field).entry.add(key=name.encode(), value=feature.SerializeToString())
    return example.SerializeToString()


def decode_example(record: bytes, wanted: Wanted) -> tuple[int, list[Any]]:
    """The number of features in `record`, and the values of each wanted one, or None."""
    try:
        entries = _Example.FromString(record).features.entry
        stored = {entry.key: entry.value for entry in entries}
        features = [_Feature.FromString(stored.get(name.encode(), b"")) for name, _ in wanted]
    except (message.DecodeError, TypeError) as error:
        raise _not_an_example(record, error) from None
    return len(entries), [_values(feature, *each) for feature, each in zip(features, wanted, strict=True)]


def decode_feature_lists(record: bytes, wanted: Wanted) -> list[list[Any] | None]:
    """For each wanted feature list of a SequenceExample, the values of each step, or None."""
    try:
        stored = {entry.key: entry.value for entry in _SequenceExample.FromString(record).feature_lists.entry}
        return [
            [
                _values(step, name, kind) or ()
                for step in _FeatureList.FromString(stored[name.encode()]).feature
            ]
            if name.encode() in stored
            else None
            for name, kind in wanted
        ]
    except (message.DecodeError, TypeError) as error:
        raise _not_an_example(record, error) from None


def _values(feature: Any, name: str, kind: str) -> Any:
    found = feature.WhichOneof("kind")
    if found and found != kind:
        raise InvalidArgumentError(f"feature {name!r} is stored as {found}, but its dtype needs {kind}")
    return found and getattr(feature, kind).value


def _not_an_example(record: Any, error: Exception) -> InvalidArgumentError:
    if isinstance(error, TypeError):
        return InvalidArgumentError(f"a serialized Example is bytes, not {type(record).__name__}")
    return InvalidArgumentError(f"a record is not a serialized Example: {record[:40]!r}")


def decode_packed_int64s(packed: bytes) -> np.ndarray | None:
    """The varints that make up `packed`, or None if it is malformed."""
    try:
        return np.array(_Int64List.FromString(_Entry(key=packed).SerializeToString()).value, np.int64)
    except message.DecodeError:
        return None


def _feature(value: Any) -> Any:
    feature = _Feature()
    kind, items = _typed_items(value)
    if kind:
        getattr(feature, kind).value.extend(items)
        getattr(feature, kind).SetInParent()
    if kind == "float_list" and not math.isfinite(sum(stored := feature.float_list.value[:])):
        for item, narrowed in zip(items, stored, strict=True):
            if math.isinf(narrowed) and item != narrowed:
                raise ValueError(f"{item!s} is too large for a float32")
    return feature


def _feature_list(steps: Any) -> Any:
    if isinstance(steps, str | bytes) or not np.iterable(steps):
        raise TypeError("a feature list must be a list or an array, with a value for each step")
    return _FeatureList(feature=map(_feature, steps))


def _typed_items(value: Any) -> tuple[str | None, list[Any]]:
    if type(value) in _SCALARS:
        return _SCALARS[type(value)], [value]
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if getattr(value, "mask", None) is not None and np.ma.is_masked(value):
        raise ValueError("it has masked values, and an Example has no mask; call filled() first")
    array = np.asarray(value) if hasattr(value, "__array__") else np.array(value, object)
    items = [] if value is None else array.ravel().tolist()
    kind = array.dtype.kind
    if kind == "O":
        items = [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]
        if not items:
            return None, []
        types = set(map(type, items))
        kind = "i" if types <= {int, bool} else "f" if types <= {int, bool, float} else "S"
    if kind in "biu":
        return "int64_list", list(map(int, items))
    if kind == "f":
        return "float_list", items
    if all(isinstance(item, bytes | str) for item in items):
        return "bytes_list", [item.encode() if isinstance(item, str) else item for item in items]
    names = ", ".join(sorted({type(item).__name__ for item in items}))
    raise TypeError(f"it holds {names}, and must be all numbers or all bytes and strings")
