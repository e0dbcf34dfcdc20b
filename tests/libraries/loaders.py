"""What the trainers' scripts have in common. Each row holds its own number, so a batch says which it has."""

import json
import os
from pathlib import Path

import numpy as np
import torch

import raydata_stats as rs

ROWS, BATCH, EPOCHS = 48, 4, 3
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS = ROWS // BATCH // RANKS
SAVED_AT = STEPS + 2

stats = rs.StatsAggregator(in_process=True)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return {"x": np.float32([index])}


def elements(placement="local", sized=True, shard="auto"):
    options = rs.Options()
    options.placement = placement
    dataset = rs.Dataset.from_source(Rows(), shuffle=True, seed=0, shard=shard).with_options(options)
    return dataset if sized else dataset.filter(lambda row: True).shuffle(5, seed=1)


def batches(*arguments, **more):
    return elements(*arguments, **more).batch(BATCH).prefetch(2).to_torch()


def numbers(x):
    return x.flatten().int().tolist()


def measured(tag):
    """The batches of all passes over the latest loader, and the stages that were seen."""
    (run,) = stats.snapshot(tag).runs
    return {
        "delivered": run.consumer.delivered,
        "rank": run.rank,
        "stages": [stage.label for stage in run.stages],
    }


def save(results):
    Path(f"{RANK}.json").write_text(json.dumps(results))
