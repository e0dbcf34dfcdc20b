"""What a trainer is doing with a loader. Beyond `state_dict`, `load_state_dict` and `set_epoch`, no trainer
has a hook that a loader could use, so the rest is read from the call stack.

No trainer is imported. A private name that is missing raises, since a guess could resume in the wrong place.
`make test-trainers` checks each name here against the real trainers.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from raydata_stats.errors import FailedPreconditionError

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_EXPECTED = {
    "lightning": [
        ("trainer.connectors.data_connector", "_check_dataloader_iterable"),
        ("loops.fetchers", "_DataFetcher.__iter__"),
        ("loops.fit_loop", "_FitLoop.setup_data"),
        ("loops.training_epoch_loop", "_TrainingEpochLoop.on_run_start"),
    ],
    "accelerate": [
        ("data_loader", f"{kind}.__iter__")
        for kind in ("DataLoaderShard", "DataLoaderDispatcher", "IterableDatasetShard")
    ],
}
"""The modules and functions whose frames `callers` looks for."""


@dataclass
class Callers:
    packages: set[str] = field(default_factory=set)
    """The packages of Lightning and Accelerate that are on the stack."""
    only_checking: bool = False
    """Lightning makes an iterator just to see that it can, and drops it."""
    fetcher: Any = None
    """Lightning's data fetcher."""
    in_lightning: bool = False
    trains: bool = False
    """The fetcher is that of Lightning's training, not of its validation."""
    trainer: Any = None
    """Lightning's trainer, while it starts an epoch."""
    stops_at_length: bool = False
    """Lightning and Hugging Face's Trainer take `len()` batches, and never ask for the end."""
    accelerate_wraps: bool = False
    """A DataLoader that Accelerate has prepared reads a batch ahead."""
    accelerate_iterates: bool = False
    """That DataLoader is being iterated, and so calls `set_epoch` with a count of its own."""
    accelerate_shards: bool = False
    """That DataLoader also deals the elements out to the ranks."""
    every_rank_reads: bool = False
    """That DataLoader shards by having each rank read everything, and keep its part."""
    skips: bool = False
    """Hugging Face's Trainer is resuming, by dropping batches from the start of an epoch."""


def callers() -> Callers:
    found, in_dataloader, skips, in_loop = Callers(), False, False, False
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        in_dataloader |= module == "torch.utils.data.dataloader"
        if module == "accelerate.data_loader":
            found.packages.add("accelerate")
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
            found.packages.update(each[:-1] for each in _LIGHTNING if module.startswith(each))
            found.only_checking |= function == "_check_dataloader_iterable"
            if module.endswith(".fetchers"):
                found.fetcher, found.stops_at_length = frame.f_locals.get("self"), True
            elif found.fetcher and module.endswith("_loop") and not in_loop:
                in_loop, found.trains = True, module.endswith((".fit_loop", ".training_epoch_loop"))
                if found.trains and function in ("setup_data", "on_run_start"):
                    found.trainer = frame.f_locals["self"].trainer
    return found


def known_callers() -> Callers:
    """Like `callers`, but raises if one of the trainers lacks a name by which its calls are recognized."""
    found = callers()
    for package in found.packages:
        for module, name in _EXPECTED["accelerate" if package == "accelerate" else "lightning"]:
            with _expecting(package):
                attrgetter(name)(sys.modules[f"{package}.{module}"])
    return found


@contextmanager
def _expecting(package: str = "Lightning") -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise FailedPreconditionError(
            f"to_torch() cannot follow this version of {package} ({type(error).__name__}: {error}), so a "
            "resumed run could repeat or lose data. Use Lightning 2.6 or Accelerate 1.16, or upgrade "
            "raydata_stats. To train without resuming, give the trainer the dataset itself"
        ) from error


@_expecting()
def holds_a_batch(fetcher: Any) -> bool:
    """Lightning reads a loader without a length one batch ahead, unless the step itself takes the batches."""
    if fetcher.length is not None or type(fetcher).__name__ == "_DataLoaderIterDataFetcher":
        return False
    return {0: False, 1: True}[fetcher.prefetch_batches]


@_expecting()
def is_fetching_its_last(fetcher: Any) -> bool:
    """Lightning's last batch may come before the loader's last batch, as with `limit_train_batches`."""
    return fetcher.length is not None and fetcher.fetched + 1 >= fetcher.length


def _still_to_restore(trainer: Any) -> Any:
    """The fit loop's part of the checkpoint, if `estimated_stepping_batches` has started iterating early."""
    loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops")
    return loops and loops["fit_loop"]


@_expecting()
def epochs_done(trainer: Any) -> int:
    """From a checkpoint between two epochs, Lightning restores this count and no loader's state."""
    saved = _still_to_restore(trainer)  # `trainer.current_epoch` lags behind this count after a resume
    progress = saved["epoch_progress"] if saved else trainer.fit_loop.epoch_progress.state_dict()
    return int(progress["current"]["processed"])


@_expecting()
def overlooked_state(trainer: Any, loader: Any) -> Any:
    """The state that Lightning would have loaded by now, had it restored its loop first."""
    if not (saved := _still_to_restore(trainer)):
        return None
    if saved["epoch_progress"]["current"]["ready"] == epochs_done(trainer) and trainer.max_steps == -1:
        return None
    loaders = [
        each for each in trainer.fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")
    ]
    states = zip(loaders, saved["state_dict"].get("combined_loader", ()), strict=False)
    return next((state for each, state in states if vars(each) is vars(loader)), None)


@_expecting()
def set_batches_done(trainer: Any, count: int) -> None:
    """On another number of ranks, Lightning's own count of this epoch's steps would end the epoch too early.

    Lightning has no hook for this. On the same number of ranks, nothing is written.
    """
    saved, tracker = _still_to_restore(trainer), trainer.fit_loop.epoch_loop.batch_progress.current
    progress = saved["epoch_loop.batch_progress"]["current"] if saved else tracker.state_dict()
    if not (change := count - progress["ready"]):
        return
    if unknown := progress.keys() ^ {"ready", "started", "processed", "completed"}:
        raise KeyError(unknown)
    progress.update({name: max(done + change, 0) for name, done in progress.items()})
    if not saved:
        tracker.load_state_dict(progress)
