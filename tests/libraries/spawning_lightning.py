"""A `collate_fn` that is a method takes the trainer, and so its live iterators, to each spawned worker."""

import sys

import lightning
import torch
from loaders import BATCH, Rows, batches, numbers, save, stats
from torch.utils.data import DataLoader


class Data(lightning.LightningDataModule):
    def collate(self, rows):
        return torch.utils.data.default_collate(rows)

    def train_dataloader(self):
        """Lightning holds an iterator of each of these while it validates."""
        plain = DataLoader(Rows(), BATCH, collate_fn=self.collate)
        if sys.argv[1] == "run":
            return [plain]
        return [stats.watch(plain, "theirs"), batches(), stats.watch(batches(), "ours")]

    def val_dataloader(self):
        loader = DataLoader(
            Rows(), BATCH, collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn"
        )
        return loader if sys.argv[1] == "run" else stats.watch(loader, "validation")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.validated = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        return self.layer(batch[0]["x"]).mean()

    def validation_step(self, batch):
        self.validated += numbers(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=1, num_sanity_val_steps=0, val_check_interval=8, **quiet)
    trainer.fit(model := Model(), datamodule=Data())
    save([trainer.global_step, model.validated])
