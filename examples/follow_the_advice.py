"""Starts slow, follows its own diagnosis, and shows the predicted gain beside the measured one."""

import time
from typing import Any

import numpy as np

import raydata_stats as rs

SECONDS = 3.0  # for each measurement


def download(index: int) -> np.ndarray:
    time.sleep(0.02)  # stands for a request to an object store
    return np.full((32, 32), index % 256, np.uint8)


def normalize(image: np.ndarray) -> np.ndarray:
    return image.astype(np.float32) / 255


def make_dataset(**download_settings: Any) -> rs.Dataset:
    return rs.Dataset.range(10**12).map(download, **download_settings).map(normalize).batch(8).prefetch(2)


def train(dataset: rs.Dataset, stats: rs.StatsAggregator) -> float:
    """Returns batches a second, by the loop's own clock."""
    with iter(dataset) as iterator:
        stats.subscribe(iterator)
        next(iterator)
        began, batches = time.perf_counter(), 0
        while time.perf_counter() - began < SECONDS:
            time.sleep(0.03)  # stands for a training step
            next(iterator)
            batches += 1
        return batches / (time.perf_counter() - began)


def main() -> None:
    stats = rs.StatsAggregator()
    before = train(make_dataset(), stats)
    diagnosis = stats.diagnose()
    print(diagnosis)

    advice = next((each for each in diagnosis.advice if each.setting == "num_parallel_calls"), None)
    if advice is None:
        raise SystemExit("This machine is too busy for parallel calls to help.")
    settings = {advice.setting: advice.value} | ({"workers": advice.workers} if advice.workers else {})
    print(f"\n--- Again, with {settings} on {advice.stage} ---\n")
    after = train(make_dataset(**settings), stats)
    print(stats.diagnose())

    print(f"\nFrom {before:.1f} to {after:.1f} batches a second.")
    print(f"Predicted {advice.predicted_speedup:.1f}x, measured {after / before:.1f}x.")


if __name__ == "__main__":
    main()
