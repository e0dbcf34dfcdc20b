"""What a trainer is doing with a loader. None of them says, so it is read from the call stack.

No trainer is imported. `make test-trainers` checks each name here against the real ones.
"""

import sys
from dataclasses import dataclass
from typing import Any

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


@dataclass
class Callers:
    only_checking: bool = False
    """Lightning makes an iterator just to see that it can, and drops it."""
    fetcher: Any = None
    """Lightning's."""
    in_lightning: bool = False
    trains: bool = False
    """The fetcher is that of Lightning's training, not of its validation."""
    fit_loop: Any = None
    """Lightning's, while it starts an epoch."""
    stops_at_length: bool = False
    """Lightning and Hugging Face's Trainer take `len()` batches, and never ask for the end."""
    accelerate_wraps: bool = False
    """A DataLoader that Accelerate has prepared reads a batch ahead."""
    accelerate_iterates: bool = False
    """That DataLoader is being iterated, and so calls `set_epoch` with a count of its own."""
    accelerate_shards: bool = False
    """That DataLoader also deals the elements out to the ranks."""
    every_rank_reads: bool = False
    """It does so by having each rank read everything, and keep its part."""
    skips: bool = False
    """Hugging Face's Trainer is resuming, by dropping batches from the start of an epoch."""


def callers() -> Callers:
    found, in_dataloader, skips, in_loop = Callers(), False, False, False
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        in_dataloader |= module == "torch.utils.data.dataloader"
        if module == "accelerate.data_loader":
            kind = type(owner := frame.f_locals.get("self")).__name__
            found.accelerate_wraps |= kind in ("DataLoaderShard", "DataLoaderDispatcher")
            found.accelerate_shards |= kind in ("IterableDatasetShard", "DataLoaderDispatcher")
            found.accelerate_iterates |= function == "__iter__"
            found.every_rank_reads |= kind == "IterableDatasetShard"
            skips |= bool(getattr(owner, "__dict__", {}).get("skip_batches"))
        elif module == "transformers.trainer":
            found.stops_at_length, found.skips = True, skips
        elif module.startswith(_LIGHTNING) and not in_dataloader:
            found.in_lightning = True
            found.only_checking |= function == "_check_dataloader_iterable"
            if module.endswith(".fetchers"):
                found.fetcher, found.stops_at_length = frame.f_locals.get("self"), True
            elif found.fetcher and module.endswith("_loop") and not in_loop:
                in_loop, found.trains = True, module.endswith((".fit_loop", ".training_epoch_loop"))
                if found.trains and function in ("setup_data", "on_run_start"):
                    found.fit_loop = frame.f_locals["self"].trainer.fit_loop
    return found


def holds_a_batch(fetcher: Any) -> bool:
    """Lightning reads a loader without a length one batch ahead, to know the last."""
    return fetcher.length is None and bool(getattr(fetcher, "prefetch_batches", 0))


def is_fetching_its_last(fetcher: Any) -> bool:
    """That may be before the loader's last, as with `limit_train_batches`."""
    return fetcher.length is not None and fetcher.fetched + 1 >= fetcher.length


def _still_to_restore(fit_loop: Any) -> Any:
    """This loop's part of the checkpoint, if `estimated_stepping_batches` has started iterating too early."""
    return fit_loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")


def epochs_done(fit_loop: Any) -> int:
    """From a checkpoint between two epochs, Lightning restores this and no loader's state."""
    saved = _still_to_restore(fit_loop)
    progress = saved["epoch_progress"]["current"] if saved else vars(fit_loop.epoch_progress.current)
    return int(progress["processed"])


def overlooked_state(fit_loop: Any, loader: Any) -> Any:
    """The state that Lightning would have loaded by now, had it restored its loop first."""
    if not (saved := _still_to_restore(fit_loop)):
        return None
    if saved["epoch_progress"]["current"]["ready"] == epochs_done(fit_loop) and fit_loop.max_steps == -1:
        return None
    loaders = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    states = zip(loaders, saved["state_dict"].get("combined_loader", ()), strict=False)
    return next((state for each, state in states if vars(each) is vars(loader)), None)


def set_batches_done(fit_loop: Any, count: int) -> None:
    """On another number of ranks, Lightning's own count of this epoch's steps would end it too early."""
    saved, own = _still_to_restore(fit_loop), fit_loop.epoch_loop.batch_progress.current
    progress = saved["epoch_loop.batch_progress"]["current"] if saved else vars(own)
    change = count - progress["ready"]
    for name in ("ready", "started", "processed", "completed"):
        progress[name] = max(progress[name] + change, 0)
