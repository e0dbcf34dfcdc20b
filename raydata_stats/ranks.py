"""Whether this process is one rank of a distributed job, and which."""

import multiprocessing
import os
import sys
import warnings
from contextlib import suppress


def default_rank() -> int | None:
    """Ray Train's world rank, else that of torchrun, `torch.distributed`, Slurm or MPI, else None."""
    if train := _in_ray_train():
        return train[1]
    if "WORLD_SIZE" in os.environ and (rank := _number("RANK")) is not None:
        return rank
    return next((rank for rank, count in _memberships() if count > 1 and rank is not None), None)


def own_shard() -> tuple[int, int] | None:
    """The number of ranks and this rank's index, for `shard="auto"`. None if only the number is known."""
    if found := _in_torch_distributed() or _in_ray_train():
        return found
    rank = _number("RANK")
    if rank is None and (local := _number("LOCAL_RANK")) is not None:  # Lightning sets no RANK
        machine, each = _number("NODE_RANK") or 0, _number("LOCAL_WORLD_SIZE")
        rank = machine * (each or 0) + local if each or not machine else None
    launchers = [(rank, count) for count in [_number("WORLD_SIZE")] if count] + _memberships()
    rank, count = next(((rank, count) for rank, count in launchers if rank is not None), (None, 1))
    if rank is None:
        return (1, 0) if all(count == 1 for _, count in launchers) else None
    return (count, rank) if rank < count else None


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def one_of_several() -> bool:
    """Whether other processes seem to run the same job. `mp.spawn` leaves no sign but a parent process."""
    return (
        any(count > 1 for _, count in _memberships())
        or (_number("WORLD_SIZE") or 0) > 1  # Lightning sets this, and no RANK
        or bool(_number("LOCAL_RANK"))
        or multiprocessing.parent_process() is not None
    )


def _in_ray_train() -> tuple[int, int] | None:
    if train := sys.modules.get("ray.train"):
        with suppress(RuntimeError, AttributeError, DeprecationWarning), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # outside a training worker Ray raises, or warns and gives None
            if (rank := train.get_context().get_world_rank()) is not None:
                return int(train.get_context().get_world_size()), int(rank)
    return None


def _in_torch_distributed() -> tuple[int, int] | None:
    if distributed := sys.modules.get("torch.distributed"):
        with suppress(AttributeError):  # PyTorch lacks `distributed`, or is still being imported
            if distributed.is_initialized():
                return distributed.get_world_size(), distributed.get_rank()
    return None


def _memberships() -> list[tuple[int | None, int]]:
    """The rank and the number of ranks according to each launcher, the most specific first."""
    # A script given to sbatch is told the job's number of tasks, but is only one process until it calls srun.
    tasks = None if os.environ.get("ENVIRONMENT") == "BATCH" else _number("SLURM_NTASKS")
    found: list[tuple[int | None, int | None]] = [
        (_number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_SIZE")),
        (_number("PMI_RANK"), _number("PMI_SIZE")),
        (_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS") or tasks),
    ]
    if distributed := _in_torch_distributed():
        found.insert(0, distributed[::-1])
    return [(rank, count) for rank, count in found if count]


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
