"""Keeping every rank's state in a trainer's checkpoint, which would hold only one rank's."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from raydata_stats.driver import checkpoint
from raydata_stats.engine.node import Shard
from raydata_stats.trainers.torch_tensors import torch

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_DISTRIBUTED = "torch.distributed.checkpoint.state_dict_saver"
_ACCELERATE = "accelerate.checkpointing"


def _frames() -> Iterator[tuple[str, str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__") or "", frame.f_code.co_name, frame


def for_saving(state: dict[str, str], rank: Shard | None, shards: int) -> dict[str, str]:
    """What `state_dict` is to return for this rank's state. `shards` is how many ranks share the data.

    Gathering hangs unless every rank does it. Lightning's save ends in a barrier, so all ranks call it, but
    for one that saves as it fails. `torch.distributed.checkpoint` is collective too, though a rank may have
    no loader unless each has a shard. Scripts often call Accelerate's `save_state` on rank 0 alone, so there
    each rank writes a file, as Accelerate does for random generators.
    """
    frames = list(_frames())
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    for module, function, frame in frames:
        if module == _ACCELERATE and function == "save_custom_state" and rank is not None and rank[0] > 1:
            _file(frame, rank).write_text(json.dumps(state), encoding="utf-8")
            break
        if is_distributed and module in _LIGHTNING and function == "save_checkpoint":
            is_failing = any(name == "on_exception" for _, name, _ in frames)
            return state if is_failing else _gathered(state, None)
        if is_distributed and module == _DISTRIBUTED and function in ("save", "async_save"):
            given = frame.f_locals
            is_alone = given.get("no_dist") or not given.get("use_collectives", True)
            if (
                not is_alone
                and torch.distributed.get_world_size(group := given.get("process_group")) == shards
            ):
                return _gathered(state, group)
    return state


def for_loading(state: Any, rank: Shard | None) -> Any:
    """With the other ranks' states, if Accelerate is loading and they were saved at the same step."""
    frame = next((each for *name, each in _frames() if name == [_ACCELERATE, "load_custom_state"]), None)
    if frame is None or not isinstance(state, Mapping):
        return state
    saved = checkpoint.parsed(state)[0]
    ranks = [(saved.rank[0], index) for index in range(saved.rank[0])]
    found = {}
    for each in ranks:
        if (file := _file(frame, each)).exists():
            own = json.loads(file.read_text(encoding="utf-8"))
            if checkpoint.parsed(own)[0].moment == saved.moment:  # else an earlier save has left it
                found[each] = own
    if len(found) == len(ranks):
        return list(found.values())
    return found.get(rank, state) if rank else state


def _file(frame: FrameType, rank: Shard) -> Path:
    """Accelerate counts the files whose names start with `custom_checkpoint`."""
    return Path(
        frame.f_locals["path"], f"raydata_stats_{frame.f_locals['index']}.{rank[1]}-of-{rank[0]}.json"
    )


def _gathered(state: dict[str, str], group: Any) -> dict[str, str]:
    if (count := torch.distributed.get_world_size(group)) == 1:
        return state
    states: list[Any] = [None] * count
    torch.distributed.all_gather_object(states, state, group)
    return checkpoint.as_text(states)
