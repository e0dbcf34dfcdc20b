"""Cases that run on this package and on TensorFlow alike. `api` is either, and `records` hold `CONTENTS`."""

import numpy as np

CONTENTS = [
    (
        {"id": [7], "flat": [1, 2, 3, 4], "tags": [b"a", b"bc"]},
        {"ids": [[1], [2], [3]], "xy": [[0.5, 1.5], [2.5, 3.5]], "words": [[b"x"], [], [b"y", b"z"]]},
    ),
    ({"id": [8], "flat": [5, 6]}, {"ids": [[4]], "xy": [], "words": [[b"w"]], "extra": [[9]]}),
    ({"id": [9]}, {"ids": [[5], [6]], "xy": [[4.5, 5.5]]}),
]
LENGTHS = [3, 0, 9, 4, 1, 7, 2, 5, 5, 8, 3, 1, 6, 4]


def _context(api):
    return {"id": api.FixedLenFeature([], np.int64), "tags": api.VarLenFeature(api.text)}


def _lists(api):
    return {
        "ids": api.FixedLenSequenceFeature([], np.int64),
        "xy": api.FixedLenSequenceFeature([2], np.float32),
        "words": api.VarLenFeature(api.text),
        "extra": api.FixedLenSequenceFeature([], np.int64, allow_missing=True),
    }


def _one_list(name, *feature, at=0):
    return lambda api, records: api.parse_single_sequence_example(
        records[at], None, {name: api.FixedLenSequenceFeature(*feature)}
    )


def _flat(api, shape, default=None):
    return {
        "flat": api.FixedLenSequenceFeature(shape, np.int64, True, default),
        "tags": api.FixedLenSequenceFeature([], api.text, True),
    }


def _buckets(boundaries, sizes, lengths=LENGTHS, **arguments):
    def case(api, _):
        rows = api.Dataset.from_generator(
            lambda: ({"x": np.full((n, 2), n), "n": n} for n in lengths),
            output_signature={"x": api.TensorSpec([None, 2], np.int64), "n": api.TensorSpec([], np.int64)},
        )
        return rows.bucket_by_sequence_length(
            lambda row: api.length(row["x"]), boundaries, sizes, **arguments
        )

    return case


CASES = {
    "first sequence": lambda api, records: api.parse_single_sequence_example(
        records[0], _context(api), _lists(api)
    ),
    "empty lists": lambda api, records: api.parse_single_sequence_example(
        records[1], _context(api), _lists(api)
    ),
    "missing lists": lambda api, records: api.parse_single_sequence_example(records[2], None, _lists(api)),
    "only context": lambda api, records: api.parse_single_sequence_example(records[0], _context(api)),
    "batch": lambda api, records: api.parse_sequence_example(records, _context(api), _lists(api)),
    "required list": _one_list("extra", [], np.int64),
    "wrong size": _one_list("xy", [3], np.float32),
    "wrong type": _one_list("ids", [], np.float32),
    "steps in an Example": lambda api, records: api.parse_single_example(records[0], _flat(api, [2])),
    "no steps in an Example": lambda api, records: api.parse_single_example(records[2], _flat(api, [2])),
    "steps in Examples": lambda api, records: api.parse_example(records * 3, _flat(api, [2], -1)),
    "broken steps": lambda api, records: api.parse_example(records, _flat(api, [3])),
    "steps need allow_missing": lambda api, records: api.parse_example(
        records, {"flat": api.FixedLenSequenceFeature([], np.int64)}
    ),
    "buckets": _buckets([3, 6], [2, 4, 3]),
    "buckets dropped": _buckets([3, 6], [3, 4, 3], drop_remainder=True),
    "buckets to the boundary": _buckets([3, 6, 11], [2, 4, 3, 1], pad_to_bucket_boundary=True),
    "past the last boundary": _buckets([3, 6], [2, 4, 3], pad_to_bucket_boundary=True),
    "buckets with shapes and values": _buckets(
        [5],
        [4, 4],
        padded_shapes={"x": [10, 2], "n": []},
        padding_values={"x": np.int64(-1), "n": np.int64(0)},
    ),
    "buckets unpadded": _buckets([2, 3], [2, 2, 2], [1, 2, 2, 1, 3, 1], no_padding=True),
    "too few batch sizes": _buckets([3, 6], [2, 4]),
    "take_while": lambda api, _: api.Dataset.range(10).take_while(lambda x: x % 7 < 4),
    "take_while of pairs": lambda api, _: (
        api.Dataset.range(9).enumerate(3).take_while(lambda i, x: i + x < 10)
    ),
    "take_while none": lambda api, _: api.Dataset.range(3).take_while(lambda x: x < 0),
    "scan": lambda api, _: api.Dataset.range(5).scan(np.int64(1), lambda s, x: (s + x, s * 10)).repeat(2),
    "scan of pairs": lambda api, _: (
        api.Dataset.range(4)
        .enumerate(5)
        .scan(
            (np.int64(0), np.int64(1)),
            lambda s, pair: ((s[1], s[0] + s[1] + pair[0]), {"s": s[0], "x": pair[1]}),
        )
    ),
}
