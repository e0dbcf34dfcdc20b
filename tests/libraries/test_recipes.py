"""The manual's recipes and the example, and data that other libraries made."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import placed

import raydata_stats as rs

ROOT = Path(__file__).parent.parent.parent


def run(environment, folder, *command):
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_each_recipe_runs_by_itself(environment, tmp_path):
    common, *recipes = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.DOTALL)
    checks = {
        "load_state_dict": "assert list(resumed) == [] and len(list(resumed)) == 8",
        "lightning": "assert stats.snapshot().runs[0].consumer.delivered == 16",
        "transformers": "assert stats.snapshot().runs[0].consumer.delivered == 16",
        "accelerate": "assert list(loader) == []",
        "keras": "assert len(model.history.history['loss']) == 2 and model.optimizer.iterations == 16",
        "jax": "assert loss < 0.1 and stats.snapshot().runs[0].consumer.device == 'tracked'",
    }
    scripts = [f"{common}\n{recipe}\n{checks[name]}" for name, recipe in zip(checks, recipes, strict=True)]
    (tmp_path / "page.py").write_text(
        f"for script in {scripts!r}:\n    exec(script, {{'__name__': '__main__'}})"
    )
    assert "Epoch 2/2" in run(environment, tmp_path, "page.py")


def test_the_example_fine_tunes_and_resumes(environment, tmp_path):
    printed = run(environment, tmp_path, ROOT / "examples/fine_tune.py", "--tiny", "--steps", "24")
    first, last = map(float, re.findall(r"Mean loss: (\S+)", printed))
    assert last < first and "From step 12, on 3 ranks" in printed and "Pack(" in printed


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_that_webdataset_wrote(tmp_path, suffix):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / f"s-%02d.{suffix}"), maxcount=4, verbose=0) as writer:
        for n in range(10):
            image = np.full((8, 8, 3), n, np.uint8)
            writer.write({"__key__": f"a/{n}", "png": image, "seg.png": image, "cls": n, "json": {"n": n}})
    pattern = str(tmp_path / f"s-{{00..02}}.{suffix}")
    theirs = [
        {key: value for key, value in sample.items() if key not in ("__url__", "__local_path__")}
        for sample in webdataset.WebDataset(pattern, shardshuffle=False)
    ]
    assert list(placed(rs.TarDataset(pattern))) == theirs and json.loads(theirs[9]["json"]) == {"n": 9}


def test_a_hugging_face_dataset_gives_its_rows(placement):
    import datasets

    source = datasets.Dataset.from_dict({"ids": [[n] * (n % 4) for n in range(500)], "n": range(500)})
    found = list(placed(rs.Dataset.from_source(source, shuffle=True, seed=0), placement))
    assert sorted(found, key=lambda row: row["n"]) == list(source) != found
    narrowed = source.shuffle(0).with_format(None, columns=["n"])
    assert list(placed(rs.Dataset.from_source(narrowed), placement)) == list(narrowed)
    tensors = placed(rs.Dataset.from_source(source.with_format("torch")), placement)
    assert [row["ids"].tolist() for row in tensors] == list(source["ids"])


def test_torchdatas_loader_keeps_its_state_when_watched():
    from torchdata.stateful_dataloader import StatefulDataLoader

    stats, loader = rs.StatsAggregator(in_process=True), StatefulDataLoader(range(20), 4, num_workers=1)
    next(iterator := iter(stats.watch(loader)))
    resumed = stats.watch(StatefulDataLoader(range(20), 4, num_workers=1))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in iterator] == [batch.tolist() for batch in resumed]
    assert stats.diagnose().stages[0].stage == "Fetch(range)"


def test_a_jax_loop_is_judged_by_its_device():
    import jax

    step, x = jax.jit(lambda x: (x @ x @ x).sum()), np.ones((1500, 1500), np.float32)
    x = jax.device_put(x)
    step(x).block_until_ready()
    stats = rs.StatsAggregator(in_process=True)
    for tag in "untracked", "tracked":
        loader = stats.watch((time.sleep(0.01) for _ in range(15)), tag)
        for _ in loader:
            result = loader.track(step(x)) if tag == "tracked" else step(x)
        result.block_until_ready()
    assert stats.diagnose("untracked").upper_bound and "upper bound" in str(stats.diagnose("untracked"))
    assert not stats.diagnose("tracked").input_bound and not stats.diagnose("tracked").upper_bound


def test_lightning_refuses_another_pipelines_state_unless_it_is_deleted(tmp_path):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self, forgets=False):
            super().__init__()
            self.weight, self.forgets = torch.nn.Parameter(torch.zeros(())), forgets

        def training_step(self, batch):
            return -self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

        def on_load_checkpoint(self, checkpoint):
            if self.forgets:
                del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    def fit(model, rows, saved=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1
        )
        trainer = lightning.Trainer(max_steps=4, logger=False, callbacks=[saving])
        trainer.fit(model, placed(rs.Dataset.range(rows).batch(2)).to_torch(), ckpt_path=saved)

    fit(Model(), 20)
    with pytest.raises(rs.errors.Error, match="pipeline"):
        fit(Model(), 30, tmp_path / "step=2.ckpt")
    fit(model := Model(forgets=True), 30, tmp_path / "step=2.ckpt")
    assert model.weight == 4
