"""`raydata-stats run` puts this folder on PYTHONPATH, so every Python that the script starts runs this first.

It imports nothing until PyTorch's DataLoader has been imported, and never lets a failure reach the script.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_AFTER = "torch.utils.data"


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != _AFTER:
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        if (spec := find_spec(name)) and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_hook(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                _hook()

            loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def _hook() -> None:
    try:
        import_module("raydata_stats.watching.dataloader_hook").install()
    except Exception as error:  # such as in another environment
        print(f"raydata-stats cannot measure the DataLoaders of {sys.executable}: {error}", file=sys.stderr)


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
