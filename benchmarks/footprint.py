"""The processes and memory that a small map-style dataset takes on one machine, against a DataLoader.

python -m benchmarks.footprint
"""

import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import torch

from benchmarks.figures import machine

SYSTEMS = ("dataloader", "actors", "fused", "fused-threads", "local")


class Images(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 6400

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(np.full((3, 64, 64), index, np.float32)), index % 10


def loader_of(system: str) -> object:
    if system == "dataloader":
        return torch.utils.data.DataLoader(Images(), 32, shuffle=True, num_workers=2)
    import raydata_stats as rs

    options = rs.Options()
    options.placement, _, workers = system.partition("-")
    dataset = rs.Dataset.from_source(
        Images(), shuffle=True, num_parallel_calls=2, workers=workers or "actors"
    )
    return dataset.batch(32).prefetch(2).with_options(options).to_torch()


def measure(system: str) -> None:
    """Halfway through the second epoch. Memory is PSS, so a page that processes share counts once."""
    loader, sizes = loader_of(system), []
    for epoch in range(2):
        for step, _ in enumerate(loader):
            for process in [me := psutil.Process(), *me.children(True)] if (epoch, step) == (1, 100) else ():
                with suppress(psutil.Error):
                    sizes.append(process.memory_full_info().pss)
    print(f"{system:14} {len(sizes):2} processes, {sum(sizes) / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    print(machine(), flush=True)
    for system in SYSTEMS:
        subprocess.run(
            [sys.executable, "-c", f"from benchmarks.footprint import measure; measure({system!r})"],
            env=os.environ | {"RAY_ADDRESS": "local"},
            check=True,
        )
