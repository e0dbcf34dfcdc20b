"""Runs a format the way its source does."""

import json
import tracemalloc
from contextlib import contextmanager

import numpy as np

from raydata_stats.errors import Error
from raydata_stats.formats.file import File
from raydata_stats.options import Options


def pieces(format, path, cursor=None):
    try:
        for piece in format.read(File(path), cursor):
            assert piece.sizes.dtype == np.int64
            yield piece[:3]
    except Error as error:
        yield error, [0], None


def items(format, path):
    """The records of a file, with errors in their places."""
    return [item for found, _, _ in pieces(format, path) for item in _listed(found)]


def records(format, path):
    found = items(format, path)
    for item in found:
        if isinstance(item, Exception):
            raise item
    return found


def assert_resumes(format, path):
    """From every cursor, stored as JSON, come the same records, errors and sizes as followed it."""
    whole = list(pieces(format, path))
    assert len(whole) > 1
    for index, (_, _, cursor) in enumerate(whole):
        if cursor is not None:
            resumed = pieces(format, path, json.loads(json.dumps(cursor)))
            assert _flat(resumed) == _flat(whole[index + 1 :])


@contextmanager
def allocating_at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= size
    finally:
        tracemalloc.stop()


def _listed(found):
    return [found] if isinstance(found, Exception) else found.rows()


def _flat(pieces):
    return [
        (repr(item), size)
        for found, sizes, _ in pieces
        for item, size in zip(_listed(found), sizes, strict=True)
    ]


def placed(dataset, placement="local"):
    options = Options()
    options.placement = placement
    return dataset.with_options(options)
