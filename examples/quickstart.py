"""Trains a small classifier on handwritten digits, and shows where the input pipeline's time went.

The digits are the UCI Optical Recognition of Handwritten Digits data (E. Alpaydin and C. Kaynak), as
scikit-learn ships them.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from tensorboard.compat.proto.summary_pb2 import Summary

import raydata_stats as rs

OUT = Path("out/quickstart")
EPOCHS = 12
FILES = 4
FEATURES = {"image": rs.FixedLenFeature([8, 8], np.float32), "label": rs.FixedLenFeature([], np.int64)}


def write_records(images: np.ndarray, labels: np.ndarray) -> None:
    for part in range(FILES):
        with rs.TFRecordWriter(OUT / f"digits-{part}.tfrecord") as writer:
            for image, label in zip(images[part::FILES], labels[part::FILES], strict=True):
                writer.write(rs.encode_example({"image": image, "label": label}))


def parse(record: bytes) -> tuple[np.ndarray, Any]:
    example = rs.parse_single_example(record, FEATURES)
    return example["image"], example["label"]


def augment(image: np.ndarray, label: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
    """Turns, scales and moves a digit a little."""
    angle, scale = rng.normal(0, 0.12), rng.uniform(0.93, 1.07)
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offset = 3.5 - matrix @ [3.5, 3.5] + rng.normal(0, 0.25, 2)
    return ndimage.affine_transform(image, matrix, offset, mode="grid-constant").ravel(), label


def has_ink(image: np.ndarray, label: Any) -> bool:
    return bool(image.sum() > 15)


def summary_table(serialized: bytes) -> Table:
    table = Table("Summary", "Count", "Mean or value", box=None)
    table.columns[1].justify = table.columns[2].justify = "right"
    for value in Summary.FromString(serialized).value:
        if value.HasField("histo"):
            table.add_row(value.tag, f"{value.histo.num:,.0f}", f"{value.histo.sum / value.histo.num:,.2f}")
        else:
            table.add_row(value.tag, "", f"{value.simple_value:,.0f}")
    return table


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images / 16, digits.target, test_size=0.2, random_state=0
    )
    write_records(images, labels)

    print("Starting Ray...")
    stats = rs.StatsAggregator(path=OUT / "stats")
    stats.set_summary_writer(OUT / "logs")
    dataset = (
        rs.TFRecordDataset(OUT / "digits-*.tfrecord")
        .apply(rs.bytes_produced_stats("record_bytes"))
        .map(parse)
        .random_map(augment, seed=1, num_parallel_calls=2)
        .filter(has_ink)
        .shuffle(1000, seed=2)
        .repeat(EPOCHS)
        .batch(128)
        .prefetch(2)
        .apply(rs.latency_stats("wait_us"))
    )

    model = MLPClassifier([128], learning_rate_init=0.01, random_state=0)
    iterator = iter(dataset)
    stats.subscribe(iterator, tag="train")
    with Progress() as progress:
        bar = progress.add_task("Training", total=EPOCHS * len(labels))
        for batch, batch_labels in iterator:
            model.partial_fit(batch, batch_labels, classes=range(10))
            progress.advance(bar, len(batch))
        progress.update(bar, completed=EPOCHS * len(labels))  # the filter dropped the rest
    stats.flush()

    accuracy = model.score(test_images.reshape(-1, 64), test_labels)
    print(f"\nAccuracy on {len(test_labels)} held-out digits: {accuracy:.1%}\n")
    Console().print(summary_table(stats.get_summary()))
    print(f"\n{stats.diagnose()}\n", flush=True)

    tools = Path(sys.executable).parent
    subprocess.run([tools / "raydata-stats", "report", OUT / "stats", "-o", OUT / "report.html"], check=True)
    tools = tools.relative_to(Path.cwd()) if tools.is_relative_to(Path.cwd()) else tools
    print(f"To see the logs:       {tools / 'tensorboard'} --logdir {OUT / 'logs'}")
    print(f"To read it all again:  {tools / 'raydata-stats'} diagnose {OUT / 'stats'}")


if __name__ == "__main__":
    main()
