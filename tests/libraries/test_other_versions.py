"""A trainer that lacks a private name is refused, rather than resumed wrongly."""

import lightning
import pytest
import torch
from lightning.pytorch.loops import fetchers
from loaders import BATCH, Rows, batches, elements

import raydata_stats as rs
from raydata_stats.trainers import callers as trainers


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch["x"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def fit(loader):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **quiet)
    trainer.fit(Model(), loader)
    return trainer.global_step


def test_a_renamed_function_is_refused_but_can_be_watched(monkeypatch):
    monkeypatch.delattr(lightning.pytorch.trainer.connectors.data_connector, "_check_dataloader_iterable")
    with pytest.raises(rs.errors.FailedPreconditionError, match="_check_dataloader_iterable"):
        fit(batches())
    stats = rs.StatsAggregator(in_process=True)
    assert fit(stats.watch(torch.utils.data.DataLoader(Rows(), BATCH))) == 12


def test_reading_further_ahead_is_refused(monkeypatch):
    monkeypatch.setattr(fetchers._PrefetchDataFetcher.__init__, "__defaults__", (2,))
    with pytest.raises(rs.errors.FailedPreconditionError, match="cannot follow this version"):
        fit(batches(sized=False))


def test_an_unknown_counter_is_not_written_around():
    trainer = lightning.Trainer(logger=False)
    counts = {"ready": 2, "started": 2, "processed": 2, "completed": 2, "fetched": 2}
    saved = {"loops": {"fit_loop": {"epoch_loop.batch_progress": {"current": counts}}}}
    trainer._checkpoint_connector._loaded_checkpoint = saved
    trainers.set_batches_done(trainer, 2)
    with pytest.raises(rs.errors.FailedPreconditionError, match="fetched"):
        trainers.set_batches_done(trainer, 1)
    assert set(counts.values()) == {2}


def test_the_dataset_itself_trains_under_any_version(monkeypatch):
    monkeypatch.delattr(lightning.pytorch.trainer.connectors.data_connector, "_check_dataloader_iterable")
    assert fit(elements().batch(BATCH).map(lambda batch: {"x": torch.tensor(batch["x"])})) == 12
