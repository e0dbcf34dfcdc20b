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
    fit_loop: Any = None
    """Lightning's, while it sets up its data."""
    stops_at_length: bool = False
    """Lightning and Hugging Face's Trainer take `len()` batches, and never ask for the end."""
    accelerate_wraps: bool = False
    """A DataLoader that Accelerate has prepared reads a batch ahead."""
    accelerate_shards: bool = False
    """That DataLoader also deals the elements out to the ranks."""
    every_rank_reads: bool = False
    """It does so by having each rank read everything, and keep its part."""
    skips: bool = False
    """Hugging Face's Trainer is resuming, by dropping batches from the start of an epoch."""


def callers() -> Callers:
    found, in_dataloader, skips = Callers(), False, False
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        in_dataloader |= module == "torch.utils.data.dataloader"
        if module == "accelerate.data_loader":
            kind = type(owner := frame.f_locals.get("self")).__name__
            found.accelerate_wraps |= kind in ("DataLoaderShard", "DataLoaderDispatcher")
            found.accelerate_shards |= kind in ("IterableDatasetShard", "DataLoaderDispatcher")
            found.every_rank_reads |= kind == "IterableDatasetShard"
            skips |= bool(getattr(owner, "__dict__", {}).get("skip_batches"))
        elif module == "transformers.trainer":
            found.stops_at_length, found.skips = True, skips
        elif module.startswith(_LIGHTNING) and not in_dataloader:
            found.only_checking |= function == "_check_dataloader_iterable"
            if module.endswith(".fetchers"):
                found.fetcher, found.stops_at_length = frame.f_locals.get("self"), True
            elif module.endswith(".fit_loop") and function == "setup_data":
                found.fit_loop = frame.f_locals.get("self")
    return found


def holds_a_batch(fetcher: Any) -> bool:
    """Lightning reads a loader without a length one batch ahead, to know the last."""
    return fetcher.length is None and bool(getattr(fetcher, "prefetch_batches", 0))


def is_fetching_its_last(fetcher: Any) -> bool:
    """That may be before the loader's last, as with `limit_train_batches`."""
    return fetcher.length is not None and fetcher.fetched + 1 >= fetcher.length


def epochs_done(fit_loop: Any) -> int:
    """From a checkpoint between two epochs, Lightning restores this and no loader's state."""
    return int(fit_loop.epoch_progress.current.processed)


def set_batches_done(fit_loop: Any, count: int) -> None:
    """On another number of ranks, Lightning's own count of this epoch's steps would end it too early."""
    progress = fit_loop.epoch_loop.batch_progress.current
    change = count - progress.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, max(getattr(progress, name) + change, 0))
