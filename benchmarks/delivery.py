"""Checks that a system delivers the same data as the yardstick."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.workloads import FLOATS, INTS, SIDE, Workload

_JPEG_TOLERANCE = 3.0  # an image's mean difference in levels of 255, between two decoders and resizers


def digest(workload: Workload, batches: Iterable[Any]) -> np.ndarray:
    """A thumbnail of each image, or a hash of each other element."""
    parts = [_digest(workload, batch) for batch in batches]
    sizes = [len(part) for part in parts]
    # Each of two workers may end on a short batch.
    if max(sizes) > workload.batch or sum(size < workload.batch for size in sizes) > 2:
        raise ValueError(f"batches hold {sorted(set(sizes))} elements, not {workload.batch}")
    return np.concatenate(parts)


def same(system: str, workload: Workload, found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    if (system, workload.name) == ("tf.data", "image"):
        return bool(np.abs(found.astype(np.int16) - expected).mean(axis=1).max() <= _JPEG_TOLERANCE)
    two_streams = system == "dataloader" and workload.name in ("tiny", "parquet")
    if workload.name == "arrays" or system == "ray-data" or two_streams:  # the order is not kept
        found, expected = (each[np.lexsort(each.T)] for each in (found, expected))
    return np.array_equal(found, expected)


def _digest(workload: Workload, batch: Any) -> np.ndarray:
    if workload.name == "image":
        images = np.asarray(batch)
        if images.shape[1:] != (SIDE, SIDE, 3) or images.dtype != np.uint8:
            raise ValueError(f"a batch of images is {images.dtype} of shape {images.shape}")
        return images[:, ::8, ::8].reshape(len(images), -1).copy()
    names = ["features", "label"] if workload.name == "arrays" else FLOATS + INTS
    columns = [batch] if workload.name == "tiny" else [batch[name] for name in names]
    bits = np.column_stack([np.asarray(column).astype(np.float64) for column in columns]).view(np.uint64)
    weights = 2 * np.arange(bits.shape[1], dtype=np.uint64) + 1
    return (bits * weights).sum(axis=1, keepdims=True)
