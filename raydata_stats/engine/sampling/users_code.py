"""Telling the user's code from a library's, even where the user's project is installed like a library."""

import functools
import os
import sys
import sysconfig
from types import FrameType, FunctionType

PACKAGE = "raydata_stats."
_STANDARD = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib")})
_WELL_KNOWN = frozenset(
    """
    PIL _pytest accelerate albumentations av cv2 datasets debugpy decord deepspeed fsspec grain h5py imageio
    ipykernel jax keras kornia librosa lightning litdata monai nibabel numpy pandas polars pyarrow pytest
    pytorch_lightning ray raydata_stats scipy skimage sklearn soundfile streaming tensorflow timm tokenizers
    torch torch_geometric torchaudio torchcodec torchdata torchvision transformers webdataset xarray zarr
    """.split()  # noqa: SIM905
).union(sys.stdlib_module_names)
"""These packages stay libraries even when they define the dataset, the mapped function or the script."""

adopted: set[str] = set()
"""The packages that define a dataset or a mapped function. Even if installed, they may be the user's."""


def adopt(module: str) -> None:
    """`module` defines a dataset or a mapped function."""
    if not is_well_known(module):
        adopted.add(module.partition(".")[0])


def is_well_known(module: str) -> bool:
    return module.partition(".")[0] in _WELL_KNOWN


def among(frames: list[FrameType]) -> list[FrameType]:
    """The `frames` that run the user's code. Both lists have the outermost first.

    An adopted package that calls the script back is serving as a library, and counts as such from there on.
    """
    found, entered, called_back = [], False, False
    for frame in frames:
        module = module_of(frame)
        if _is_of_script(module, path_of(frame)):
            found.append(frame)
            called_back = entered
        elif adopted and not called_back and module.partition(".")[0] in adopted:
            found.append(frame)
            entered = True
    return found


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def path_of(frame: FrameType) -> str:
    """cloudpickle drops the file's name from a function that it sends by value, but keeps the module's."""
    path = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__") or path) if path == "<dynamic-code>" else path


@functools.lru_cache(maxsize=4096)
def _is_of_script(module: str, path: str) -> bool:
    """Whether the code is not installed, or is installed together with the script."""
    if module.startswith(PACKAGE) or path.startswith(("<frozen", "<@")) or path.endswith(".pyx"):
        return False
    if package := _installed_package(path):
        return package in _script_packages()
    return not path.startswith(_STANDARD)


def _installed_package(path: str) -> str:
    """The top-level package or module that holds `path`, if that is in site-packages."""
    parts = path.split(os.sep)
    after = [at + 1 for at, part in enumerate(parts[:-1]) if part in ("site-packages", "dist-packages")]
    return parts[after[-1]].removesuffix(".py") if after else ""


def _script_packages() -> set[str]:
    """The package of a `python -m` module, or of the function that an installed command calls."""
    main = getattr(sys.modules.get("__main__"), "__dict__", {}).copy()
    path = str(main.get("__file__", ""))
    packages = {_installed_package(path)}
    if os.path.dirname(path) == sysconfig.get_path("scripts"):
        functions = [each for each in main.values() if type(each) is FunctionType]
        packages |= {str(each.__module__).partition(".")[0] for each in functions}
    return packages - _WELL_KNOWN
