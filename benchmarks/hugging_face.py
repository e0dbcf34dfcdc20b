"""Times a shuffled Hugging Face `datasets.Dataset` in `from_source`, against a DataLoader."""

import tempfile
from functools import partial
from statistics import median
from typing import Any

import click
import datasets
import numpy as np
import torch

import raydata_stats as rs
from benchmarks import ours
from benchmarks.figures import machine, spread, target
from benchmarks.rounds import ROUNDS, drain, heading, in_turns, mean_pass, ratios

BATCH = 64


def sources(folder: str) -> dict[str, Any]:
    """Memory-mapped, as `load_dataset` gives them."""
    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    columns = {
        "text and a label": {"text": [f"row {n} " * 20 for n in range(100_000)], "label": range(100_000)},
        "128 token ids": {
            "input_ids": rng.integers(30_000, size=(20_000, 128)).tolist(),
            "label": range(20_000),
        },
    }
    for name, content in columns.items():
        datasets.Dataset.from_dict(content).save_to_disk(f"{folder}/{name}")
    return {name: datasets.load_from_disk(f"{folder}/{name}") for name in columns}


@click.command(help=__doc__)
@click.option("-r", "--rounds", type=click.IntRange(1), default=ROUNDS, show_default=True)
def main(rounds: int) -> None:
    print(f"{machine()}\n{heading(rounds)}")
    with tempfile.TemporaryDirectory() as folder:
        for name, source in sources(folder).items():
            batches = rs.Dataset.from_source(source, shuffle=True).batch(BATCH)
            loaders = {each: ours.finished(batches, each).to_torch() for each in ours.PLACEMENTS}
            loaders["DataLoader"] = torch.utils.data.DataLoader(source, BATCH, shuffle=True)
            for loader in loaders.values():
                drain(loader)
            turns = {each: partial(mean_pass, partial(iter, loader)) for each, loader in loaders.items()}
            rates = {
                each: [len(source) / p.seconds for p in passes]
                for each, passes in in_turns(turns, rounds).items()
            }
            print(f"\n{name}: the DataLoader gives {spread(rates['DataLoader'])} rows a second")
            for placement in ours.PLACEMENTS:
                found = ratios(rates[placement], rates["DataLoader"])
                target(f"{placement}, at least 0.9x", spread(found), median(found) >= 0.9)


if __name__ == "__main__":
    main()
