"""Trains on two Ray Train workers, stops inside an epoch, and resumes the model and the data on one.

It needs PyTorch and the `examples` extra. On several machines, give a --storage that all of them can reach.
"""

import argparse
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.train.torch
import torch
from sklearn.datasets import load_digits

import raydata_stats as rs

WORKERS = 2, 1  # before and after the stop
BATCH_SIZE = 32
STEPS = 100  # on each rank, where a pass on two is about 28
FIRST_STOP = 40


def normalize(pixels: np.ndarray, label: int) -> tuple[np.ndarray, int]:
    rs.increment_counter("digits", str(label))
    return pixels.astype(np.float32) / 16, label


def make_dataset(digits: list[tuple[np.ndarray, int]], ranks: int, rank: int) -> rs.Dataset:
    """Shards differ in length, so `repeat` and `take` give every rank the same number of batches."""
    options = rs.Options()
    options.placement = "fused"  # one actor for each rank
    return (
        rs.Dataset.from_source(digits, shuffle=True, seed=0, shard=(ranks, rank))
        .map(normalize)
        .repeat()
        .batch(BATCH_SIZE)
        .take(STEPS)
        .prefetch(2)
        .apply(rs.latency_stats("wait"))
        .with_options(options)
    )


def train(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    dataset = make_dataset(config["digits"], context.get_world_size(), rank)

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    parallel_model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    first_step = 0

    with iter(dataset.to_torch(ray.train.torch.get_device())) as batches:
        config["stats"].subscribe(batches, tag="train")  # the rank is Ray Train's
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                every_rank = [torch.load(path) for path in sorted(Path(folder).glob("rank_*.pt"))]
            saved = every_rank[0]
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            batches.load_state_dict([each["batches"] for each in every_rank])
            first_step = saved["step"]

        for step, (pixels, labels) in enumerate(batches, first_step + 1):
            loss = torch.nn.functional.cross_entropy(parallel_model(pixels), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == config["stop"]:
                break

    parts = {"model": model, "optimizer": optimizer, "batches": batches}
    with tempfile.TemporaryDirectory() as folder:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "step": step}, Path(folder, f"rank_{rank}.pt"))
        metrics = {"first_step": first_step, "step": step, "loss": loss.item()}
        ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))


def describe(snapshot: Any) -> str:
    waits = snapshot.histograms["train_wait"]
    digits = sum(snapshot.counters["/tensorflow/train_digits"].values())
    return f"{waits.count} batches, {digits:.0f} digits, median wait {waits.quantile(0.5):.0f} µs"


def main(storage: str) -> None:
    ray.init()
    stats = rs.StatsAggregator()
    pixels, labels = load_digits(return_X_y=True)
    config = {"stats": stats, "digits": list(zip(pixels, labels.tolist(), strict=True))}
    run = ray.train.RunConfig(name=f"digits-{uuid.uuid4().hex[:8]}", storage_path=storage)

    # A second run of the same name starts from the first's checkpoint.
    for workers, stop in zip(WORKERS, (FIRST_STOP, None), strict=True):
        result = ray.train.torch.TorchTrainer(
            train,
            train_loop_config={**config, "stop": stop},
            scaling_config=ray.train.ScalingConfig(num_workers=workers),
            run_config=run,
        ).fit()
        print("From step {first_step} to {step}: loss {loss:.3f}".format_map(result.metrics or {}))

    for rank in range(max(WORKERS)):
        print(f"Rank {rank}: {describe(stats.snapshot(rank=rank))}")
    print(f"Merged: {describe(stats.snapshot())}")
    print(stats.diagnose())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", help="a folder or URL for checkpoints; a temporary folder by default")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().storage or scratch)
