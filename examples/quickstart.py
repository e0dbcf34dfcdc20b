"""Trains a classifier of handwritten digits, finds the slow line of its input, and fixes it.

The digits are the UCI Optical Recognition of Handwritten Digits data (E. Alpaydin and C. Kaynak), as
scikit-learn ships them.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import raydata_stats as rs

OUT = Path("out/quickstart")
EPOCHS = 2
FILES = 4
FEATURES = {"image": rs.FixedLenFeature([8, 8], np.float32), "label": rs.FixedLenFeature([], np.int64)}

DIGITS = load_digits()
IMAGES, TEST_IMAGES, LABELS, TEST_LABELS = train_test_split(
    DIGITS.images / 16, DIGITS.target, test_size=0.2, random_state=0
)
TYPICAL = np.median(IMAGES, axis=0)


def write_records() -> None:
    for part in range(FILES):
        with rs.TFRecordWriter(OUT / f"digits-{part}.tfrecord") as writer:
            for image, label in zip(IMAGES[part::FILES], LABELS[part::FILES], strict=True):
                writer.write(rs.encode_example({"image": image, "label": label}))


def parse(record: bytes) -> tuple[np.ndarray, Any]:
    example = rs.parse_single_example(record, FEATURES)
    return example["image"], example["label"]


def distort(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turns, scales and moves a digit a little."""
    angle, scale = rng.normal(0, 0.12), rng.uniform(0.93, 1.07)
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offset = 3.5 - matrix @ [3.5, 3.5] + rng.normal(0, 0.25, 2)
    return ndimage.affine_transform(image, matrix, offset, mode="grid-constant")


def augment(image: np.ndarray, label: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
    image = distort(image, rng)
    image = image - np.median(IMAGES, axis=0)  # the same for every digit, but computed for each
    return image.ravel(), label


def augment_fixed(image: np.ndarray, label: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
    image = distort(image, rng)
    image = image - TYPICAL
    return image.ravel(), label


def train(name: str, function: Callable[..., Any]) -> rs.StatsAggregator:
    stats = rs.StatsAggregator(path=OUT / name)
    stats.set_summary_writer(OUT / "logs" / name)
    dataset = (
        rs.TFRecordDataset(OUT / "digits-*.tfrecord")
        .map(parse)
        .shuffle(1000, seed=2)
        .repeat(EPOCHS)
        .random_map(function, seed=1, name="Augment")
        .batch(32)
        .prefetch(2)
        .apply(rs.latency_stats("wait_us"))
    )
    model = MLPClassifier([128], learning_rate_init=0.01, random_state=0)
    iterator = iter(dataset)
    stats.subscribe(iterator, tag="train")
    with Progress() as progress:
        bar = progress.add_task("Training", total=EPOCHS * len(LABELS))
        for batch, labels in iterator:
            model.partial_fit(batch, labels, classes=range(10))
            progress.advance(bar, len(batch))
    stats.flush()
    accuracy = model.score((TEST_IMAGES - TYPICAL).reshape(-1, 64), TEST_LABELS)
    print(f"Accuracy on {len(TEST_LABELS)} held-out digits: {accuracy:.1%}\n")
    return stats


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    write_records()
    print("1. Train, and ask where the time goes. Ray starts first.\n")
    print(train("before", augment).diagnose())
    print("\n2. Compute that median once, and train again.\n")
    train("after", augment_fixed)
    print("3. Compare the two runs.\n", flush=True)
    tools = Path(sys.executable).parent
    for arguments in (["compare", "before", "after", "-o", "comparison.html"], ["report", "before"]):
        subprocess.run([tools / "raydata-stats", *arguments], cwd=OUT, check=True)
    tools = tools.relative_to(Path.cwd()) if tools.is_relative_to(Path.cwd()) else tools
    print(f"\nBoth pages are in {OUT}. For the logs: {tools / 'tensorboard'} --logdir {OUT / 'logs'}")


if __name__ == "__main__":
    main()
