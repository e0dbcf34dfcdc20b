"""Whether this process is one rank of a distributed job, and which."""

import multiprocessing
import os
import sys
import warnings
from contextlib import suppress


def default_rank() -> int | None:
    """Ray Train's world rank, else that of torchrun, `torch.distributed`, Slurm or MPI, else None."""
    if train := sys.modules.get("ray.train"):
        with suppress(RuntimeError, AttributeError, DeprecationWarning), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # outside a training worker it raises, or warns and gives None
            if (rank := train.get_context().get_world_rank()) is not None:
                return int(rank)
    if "WORLD_SIZE" in os.environ and (rank := _number("RANK")) is not None:
        return rank
    return next((rank for rank, count in _memberships() if count > 1 and rank is not None), None)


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


def _memberships() -> list[tuple[int | None, int]]:
    """The rank and the number of ranks according to each launcher, the most specific first."""
    found: list[tuple[int | None, int | None]] = [
        (_number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_SIZE")),
        (_number("PMI_RANK"), _number("PMI_SIZE")),
        (_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")),
    ]
    if distributed := sys.modules.get("torch.distributed"):
        with suppress(AttributeError):  # PyTorch was built without it, or another thread is importing it
            if distributed.is_initialized():
                found.insert(0, (distributed.get_rank(), distributed.get_world_size()))
    return [(rank, count) for rank, count in found if count]


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
