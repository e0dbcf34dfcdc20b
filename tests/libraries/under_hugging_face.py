import itertools
import warnings

import accelerate
import torch
import transformers
from loaders import (
    BATCH,
    EPOCHS,
    RANK,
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

import raydata_stats as rs


class Model(torch.nn.Linear):
    def forward(self, x):
        self.seen.append(numbers(x))
        return {"loss": super().forward(x).mean()}


def train(folder, resume=False, dataset=None, loader=None, **more):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader(super().get_train_dataloader) if loader else super().get_train_dataloader()

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        save_steps=SAVED_AT,
        save_strategy="no" if resume else "steps",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **more,
    )
    model = Model(1, 1)
    model.seen = []
    Trainer(model, arguments, train_dataset=dataset).train(resume and f"{folder}/checkpoint-{SAVED_AT}")
    return model.seen


def under_trainer():
    cases = {
        "train_dataset": lambda: {"dataset": elements().to_torch()},
        "not dispatched": lambda: {
            "dataset": elements().to_torch(),
            "accelerator_config": {"dispatch_batches": False},
        },
        "endless": lambda: {
            "dataset": elements(sized=False).repeat().to_torch(),
            "max_steps": EPOCHS * STEPS,
        },
        "get_train_dataloader": lambda: {"loader": lambda _: batches()},
        "ours watched": lambda: {"loader": lambda _: stats.watch(batches(), "ours")},
        "theirs": lambda: {"dataset": Rows()},
        "theirs watched": lambda: {"dataset": Rows(), "loader": lambda make: stats.watch(make(), "theirs")},
    }
    results = {
        name: [train(name, resume, **case()) for resume in (False, True)] for name, case in cases.items()
    }
    train("theirs", True, **cases["theirs watched"](), max_steps=2 * STEPS)
    results["measured after resuming"] = measured("theirs")
    with warnings.catch_warnings(record=True, action="always") as caught:
        train("endless", True, dataset=elements(sized=False).to_torch(), max_steps=EPOCHS * STEPS)
    results["warnings"] = [str(each.message) for each in caught]
    return results


def under_accelerate():
    def epochs(loader, first=0):
        for epoch in range(first, EPOCHS):
            loader.set_epoch(epoch)
            yield from (numbers(batch["x"]) for batch in loader)

    def registered():
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.register_for_checkpointing(loader := accelerator.prepare(batches()))
        return accelerator, loader

    accelerator, loader = registered()
    first = list(itertools.islice(running := epochs(loader), SAVED_AT))
    accelerator.save_state("accelerate")
    accelerator.wait_for_everyone()
    results = {"accelerate": [first + list(running)]}
    accelerator, loader = registered()
    accelerator.load_state("accelerate")
    results["accelerate"].append(list(epochs(loader, 1)))

    def prepared(loader):
        return list(epochs(accelerator.prepare(loader)))

    results["prepared"] = prepared(torch.utils.data.DataLoader(inner := elements().to_torch(), BATCH))
    later = accelerator.prepare(torch.utils.data.DataLoader(ours := elements().to_torch(), BATCH))
    ours.set_epoch(1)
    results["prepared from epoch 1"] = [numbers(batch["x"]) for _ in range(2) for batch in later]
    for name, watch in (
        ("plain", lambda loader: loader),
        ("watched", lambda loader: stats.watch(loader, "prepared")),
    ):
        torch.manual_seed(0)
        results[f"prepared {name}"] = prepared(
            watch(torch.utils.data.DataLoader(Rows(), BATCH, shuffle=True))
        )
    results["measured after prepare"], results["refusals"] = measured("prepared"), []
    sharded = accelerator.prepare(
        torch.utils.data.DataLoader(elements(shard=(RANKS, RANK)).to_torch(), BATCH)
    )
    for refused in inner.state_dict, lambda: RANKS > 1 and next(iter(sharded)):
        try:
            refused()
        except rs.errors.FailedPreconditionError as error:
            results["refusals"].append(str(error))
    return results


save(under_trainer() | under_accelerate())
