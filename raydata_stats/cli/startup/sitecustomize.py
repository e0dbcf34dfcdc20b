"""`raydata-stats run` puts this folder on PYTHONPATH, so every Python that the script starts runs this first.

It imports nothing heavy until the script has imported a loader, and never lets a failure reach the script.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

# `watching/libraries.py` knows what to do with each.
_waited_for = {
    "torch.utils.data",
    "tensorflow.python.data.ops.dataset_ops",
    "grain._src.python.dataset.dataset",
    "grain._src.python.data_loader",
    "ray.data.iterator",
    "datasets.iterable_dataset",
    "keras.src.trainers.epoch_iterator",
}


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in _waited_for:
            return None
        _waited_for.remove(name)
        if (spec := find_spec(name)) and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_hook(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                _attempt("watching.libraries", "install", module)

            loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def _attempt(module: str, function: str, argument: object, quietly: bool = False) -> None:
    try:
        getattr(import_module(f"raydata_stats.{module}"), function)(argument)
    except Exception as error:  # such as in another environment
        if not quietly:
            print(f"raydata-stats cannot measure the loaders of {sys.executable}: {error!r}", file=sys.stderr)


def _run_the_hidden_one() -> None:
    """The environment may have a `sitecustomize` of its own."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_the_hidden_one()
    # Not in the helpers that a script starts, such as a DataLoader's or Ray's workers.
    if not any(word == "-c" or f"{os.sep}ray{os.sep}" in word for word in sys.orig_argv[:3]):
        _attempt("watching.script_lines", "start", os.environ.get("RAYDATA_STATS_RUN"), quietly=True)
    if names := os.environ.get("RAYDATA_STATS_LOADERS"):
        _attempt("watching.find_function", "Finder", names.split())
