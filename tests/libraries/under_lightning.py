import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from loaders import (
    BATCH,
    EPOCHS,
    RANKS,
    SAVED_AT,
    STEPS,
    Rows,
    batches,
    elements,
    measured,
    numbers,
    save,
    stats,
)


class Model(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.layer, self.seen, self.make_loader = torch.nn.Linear(1, 1), [], make_loader

    def training_step(self, batch):
        self.seen.append(numbers(batch["x"]))
        return self.layer(batch["x"]).mean()

    def train_dataloader(self):
        return self.make_loader()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Busy(Model):
    """Does what makes Lightning, or itself, start further iterators."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_train_batch_start(self, *_):
        next(iter(self.trainer.train_dataloader))


class Validating(Model):
    def validation_step(self, batch):
        time.sleep(0.15)

    def val_dataloader(self):
        return stats.watch(torch.utils.data.DataLoader(Rows(), 2 * BATCH), "validation")


def fit(make_loader, name=None, checkpoint=None, in_hook=True, kind=Model, **arguments):
    lightning.seed_everything(0, verbose=False)
    saving = [
        ModelCheckpoint(name, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(name, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(name),
        callbacks=saving if name else [],
        **{"max_epochs": EPOCHS, **arguments},
    )
    model = kind(make_loader)
    trainer.fit(model, None if in_hook else make_loader(), ckpt_path=checkpoint)
    if "max_steps" in arguments and not checkpoint:
        trainer.save_checkpoint("stopped.ckpt")
    return model.seen


def unseeded():
    return elements().shuffle(9).batch(BATCH).to_torch()


def everything():
    results = {}
    for name, make in {
        "sized": batches,
        "unsized": lambda: batches(sized=False),
        "watched": lambda: stats.watch(batches(sized=False), "ours"),
    }.items():
        results[name] = {"unbroken": fit(make, name), "stopped": fit(make, max_steps=SAVED_AT)}
        for saved in f"{name}/step={SAVED_AT}", f"{name}/step={2 * STEPS}", f"{name}/epoch=1", "stopped":
            results[name][saved.rpartition("/")[2]] = fit(make, checkpoint=f"{saved}.ckpt")
        results[name]["continued"] = fit(
            make, checkpoint="stopped.ckpt", max_steps=2 * STEPS + 1, max_epochs=-1
        )
    for name, make in {
        "busy": batches,
        "busy unsized": lambda: stats.watch(batches(sized=False), "ours"),
    }.items():
        results[name] = [fit(make, name, kind=Busy)]
        results[name] += [
            fit(make, None, f"{name}/{at}.ckpt", kind=Busy) for at in (f"step={SAVED_AT}", "epoch=1")
        ]
    one = batches()
    results["reloaded"] = fit(lambda: one, reload_dataloaders_every_n_epochs=1)
    fit(lambda: stats.watch(batches(), "validated"), kind=Validating, val_check_interval=3, max_epochs=1)
    results["stepping"] = {
        tag: stats.snapshot(tag).runs[0].consumer.stepping for tag in ("validated", "validation")
    }
    results["unseeded"] = [fit(unseeded, "unseeded", max_epochs=1)]
    results["unseeded"].append(fit(unseeded, checkpoint="unseeded/step=2.ckpt", max_epochs=1))
    results["on actors"] = fit(lambda: batches("fused"), checkpoint=f"sized/step={SAVED_AT}.ckpt")
    results["limited"] = [fit(batches, "limited", limit_train_batches=2)]
    results["limited"].append(fit(batches, checkpoint="limited/epoch=0.ckpt", limit_train_batches=2))
    calls = []
    fit(lambda: elements().map(lambda row: calls.append(row) or row).cache().batch(BATCH).to_torch())
    results["calls before a cache"] = len(calls)

    def plain(workers=0):
        return torch.utils.data.DataLoader(Rows(), BATCH, shuffle=True, num_workers=workers)

    results["DataLoader"] = fit(plain)
    for tag, in_hook, workers in ("in the hook", True, 0), ("given to fit", False, 1):
        seen = fit(lambda: stats.watch(plain(workers), tag), in_hook=in_hook)  # noqa: B023
        results[tag] = {"seen": seen, **measured(tag)}
    return results


if sys.argv[2:]:
    save(fit(unseeded, checkpoint=sys.argv[1], max_epochs=1))
else:
    save(fit(batches, checkpoint=sys.argv[1]) if sys.argv[1:] else everything())
