"""On two ranks it takes some batches and saves. On any other number it loads, and takes the rest."""

import accelerate
import torch.distributed.checkpoint as dcp
from loaders import BATCH, RANKS, batches, elements, numbers, save


def make_loader(accelerator=None, loader=None):
    loader = elements().shuffle(9).batch(BATCH).to_torch() if loader is None else loader
    if accelerator:
        accelerator.register_for_checkpointing(loader)
    return loader


def rows(batches):
    return [x for batch in batches for x in numbers(batch["x"])]


accelerator, results = accelerate.Accelerator(cpu=True), {}
loaders = {"accelerate": make_loader(accelerator), "distributed": make_loader()}
if RANKS == 2:
    iterators = {way: iter(loader) for way, loader in loaders.items()}
    results = {way: rows([next(each), next(each)]) for way, each in iterators.items()}
    accelerator.save_state("accelerate")
    dcp.save({"loader": loaders["distributed"]}, checkpoint_id="distributed")

    # A later save by rank 0 alone neither hangs, nor is mixed up with what the earlier one has left.
    accelerator = accelerate.Accelerator(cpu=True)
    loader = make_loader(accelerator, batches(sized=False))
    next(iterator := iter(loader))
    accelerator.save_state("alone")
    next(iterator)
    if accelerator.is_main_process:
        accelerator.save_state("alone")
    accelerator.wait_for_everyone()
    results["unbroken"] = rows(iterator)
    accelerator.load_state("alone")
    results["on rank 0 alone"] = rows(loader)
else:
    accelerator.load_state("accelerate")
    dcp.load({"loader": loaders["distributed"]}, checkpoint_id="distributed")
    results = {way: rows(loader) for way, loader in loaders.items()}
save(results)
