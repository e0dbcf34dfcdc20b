import os
import time

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

import raydata_stats as rs


def placed(dataset, placement="local", chunk=0, **settings):
    options = rs.Options()
    options.placement, options._chunk_elements = placement, chunk
    for name, value in settings.items():
        setattr(options, name, value)
    return dataset.with_options(options)


def stats_options(aggregator=None, **fields):
    options = rs.Options()
    for name, value in {"aggregator": aggregator, **fields}.items():
        if value is not None:
            setattr(options.experimental_stats, name, value)
    return options


def summary(stats):
    """Each histogram's proto and each scalar's value, by name."""
    values = Summary.FromString(stats.get_summary()).value
    return {value.tag: value.histo if value.HasField("histo") else value.simple_value for value in values}


def plain(value):
    """As the reference files write values."""
    if isinstance(value, rs.SparseTensor):
        return {name: plain(getattr(value, name)) for name in ("indices", "values", "dense_shape")}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, str):
        value = value.encode()
    return value.decode("latin-1") if isinstance(value, bytes) else value


def items(iterator, limit=None):
    """Elements, with the name of each error's type in its place."""
    found = []
    while limit is None or len(found) < limit:
        try:
            found.append(plain(next(iterator)))
        except StopIteration:
            break
        except (rs.errors.StageDiedError, rs.errors.FailedPreconditionError):
            raise
        except Exception as error:
            found.append({"error": type(error).__name__})
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return result


def note(path, text=None):
    """Appends a line, from any process."""
    with open(path, "a") as file:
        file.write(f"{os.getpid() if text is None else text}\n")


def notes(path):
    return path.read_text().splitlines() if path.exists() else []
