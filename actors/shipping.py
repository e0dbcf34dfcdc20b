"""Getting users' functions into actors."""

import importlib
import io
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import ray

from raydata_stats.engine.node import Step
from raydata_stats.errors import InvalidArgumentError


class Surroundings(NamedTuple):
    """What a warm actor must know of the consumer's process as it is now, to find its modules and files."""

    path: list[str]
    directory: str

    @classmethod
    def here(cls) -> "Surroundings":
        return cls([os.path.abspath(entry) for entry in sys.path], os.getcwd())

    def adopt(self) -> None:
        added = [entry for entry in self.path if entry not in sys.path and os.path.exists(entry)]
        if added:
            sys.path += added
            importlib.invalidate_caches()
        with suppress(OSError):  # on another machine, the job's own working_dir stays
            os.chdir(self.directory)


class _Pickler(cloudpickle.Pickler):
    """Elements come back through cloudpickle, so users' classes must go out through it, not Ray's copy."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef):
            return ray.cloudpickle.loads, (ray.cloudpickle.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    if (main := sys.modules.get("__mp_main__")) and main.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(main)  # the script, in a process that multiprocessing spawned
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def shipped(value: Any, steps: list[Step]) -> bytes:
    """Pickles something made of `steps`, or says which of them is to blame."""
    try:
        return _dumps(value)
    except Exception as error:
        blamed = next((step for step in steps if not _can_pickle(step.node)), steps[-1])
        raise InvalidArgumentError(
            f"{blamed.label} cannot be pickled, so it cannot be sent to an actor: {error}. Create what it "
            "refers to inside the function, or in a class given to map, or set options.placement = 'local'."
        ) from error


def _can_pickle(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True
