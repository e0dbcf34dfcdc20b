"""A loop inside `torch.compile` gets its elements, and Dynamo compiles nothing of this package."""

import subprocess
import sys

SCRIPT = """
import sys
import numpy as np
import torch
import raydata_stats as rs

options, stats = rs.Options(), rs.StatsAggregator(in_process=True)
options.placement = "local"
dataset = rs.Dataset.range(6).map(lambda x: torch.ones(2) * np.float32(x)).with_options(options)
tensors = [torch.ones(2) * x for x in range(6)]
loaders = {
    "dataset": dataset,
    "to_torch": dataset.to_torch(),
    "DataLoader": torch.utils.data.DataLoader(tensors),
    "watched DataLoader": stats.watch(torch.utils.data.DataLoader(tensors), "a"),
    "watched list": stats.watch(tensors, "b"),
}
early = {name: iter(loader) for name, loader in loaders.items()}
assert "torch._dynamo" not in sys.modules
compiled = set()

def backend(graph, _):
    compiled.add(graph.code)
    return graph.forward

def step(iterator):
    return next(iterator).sin().asin().sum() * 0 + next(iterator).sum()

def epoch(loader):
    total = torch.zeros(())
    for batch in loader:
        total = total + batch.sum()
    return total

for name, loader in loaders.items():
    torch.compiler.reset()
    steps = [torch.compile(step, backend=backend)(early[name]).item() for _ in range(3)]
    epochs = [torch.compile(epoch, backend=backend)(each).item() for each in (loader, loader, iter(loader))]
    assert (steps, epochs) == ([2, 6, 10], [30] * 3), (name, steps, epochs)
assert [stats.snapshot(tag).runs[0].consumer.delivered for tag in "ab"] == [24, 24]
assert any("asin" in code for code in compiled) and not any("ones" in code for code in compiled), compiled
"""


def test_next_and_for_inside_torch_compile(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "raydata_stats.cli", "run", script], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr[-3000:]
