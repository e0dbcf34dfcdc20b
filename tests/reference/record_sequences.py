"""Writes sequences.json: what TensorFlow makes of the cases in sequence_cases.py. It needs TensorFlow."""

import json
import sys
from pathlib import Path

import tensorflow as tf

sys.path.append(str(Path(__file__).parent.parent / "support"))
import sequence_cases
from helpers import plain


def as_numpy(value):
    if isinstance(value, tf.SparseTensor):
        return {name: getattr(value, name).numpy() for name in ("indices", "values", "dense_shape")}
    return value.numpy()


def feature(values):
    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])] if values else None
    return tf.train.Feature(**{kind: {"value": values}} if kind else {})


class TensorFlow:
    Dataset, FixedLenFeature, VarLenFeature = tf.data.Dataset, tf.io.FixedLenFeature, tf.io.VarLenFeature
    FixedLenSequenceFeature, TensorSpec = tf.io.FixedLenSequenceFeature, tf.TensorSpec
    parse_single_example = staticmethod(tf.io.parse_single_example)
    parse_sequence_example = staticmethod(tf.io.parse_sequence_example)
    parse_single_sequence_example = staticmethod(tf.io.parse_single_sequence_example)
    text, length, parse_example = (
        tf.string,
        staticmethod(lambda row: tf.shape(row)[0]),
        staticmethod(tf.io.parse_example),
    )


def serialized(context, lists):
    return tf.train.SequenceExample(
        context={"feature": {name: feature(values) for name, values in context.items()}},
        feature_lists={
            "feature_list": {name: {"feature": list(map(feature, steps))} for name, steps in lists.items()}
        },
    ).SerializeToString(deterministic=True)


if __name__ == "__main__":
    records, results = [serialized(*content) for content in sequence_cases.CONTENTS], {}
    for name, case in sequence_cases.CASES.items():
        try:
            made = case(TensorFlow, records)
            made = tf.nest.map_structure(as_numpy, list(made) if isinstance(made, tf.data.Dataset) else made)
            results[name] = plain(made)
        except (tf.errors.OpError, ValueError):
            results[name] = "error"
    lines = [
        f"{json.dumps(name)}: {json.dumps(value)}"
        for name, value in {"tensorflow": tf.__version__, "records": plain(records), **results}.items()
    ]
    Path(__file__).with_name("sequences.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
