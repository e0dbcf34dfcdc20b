"""Making an actor's modules like the script's, from what `module_survey` has found.

No module is imported for this. A module that the actor imports later gets its settings then.
"""

import importlib
import importlib.machinery
import inspect
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

Path = tuple[Any, ...]
"""A module's name, then the names of attributes. A number stands for a cell of a function's closure."""

_ABSENT = object()


class Pickled(NamedTuple):
    data: bytes | np.ndarray
    """The pickle, as an array if it is large, so that the actors of a machine share one copy."""
    arrays: list[np.ndarray]
    """The large arrays that were left out of `data`."""
    digest: bytes | None
    """None for a value that is set anew for each job: one with large arrays, a generator or a mapped file."""

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.arrays)  # type: ignore[arg-type]


class Setting(NamedTuple):
    path: Path
    value: Pickled
    globals_of: str = ""
    """If set, `value` is the code of a function that has this module's globals."""


class ModuleSettings(NamedTuple):
    settings: list[Setting]
    versions: dict[str, int]
    """How often the script has reloaded each of the user's modules."""
    installed: dict[str, bytes]
    """For installed modules, a pickled dict of plain values."""


def attributes(module: Any) -> dict[str, Any]:
    """`vars`, except that it does not make a lazy module load."""
    try:
        return object.__getattribute__(module, "__dict__")
    except AttributeError:  # the object only passes for a module, as a library of cffi does
        return {}


def _find(path: Path) -> Any:
    value: Any = sys.modules[path[0]]
    try:
        for part in path[1:]:
            if isinstance(part, int):
                value = value.__closure__[part].cell_contents
            else:
                value = vars(value)[part] if isinstance(value, type | ModuleType) else getattr(value, part)
    except (AttributeError, LookupError, TypeError, ValueError):
        return _ABSENT
    return value


def _assign(path: Path, value: Any) -> None:
    owner, part = _find(path[:-1]), path[-1]
    with suppress(AttributeError, TypeError):  # the owner is absent or read-only, as an Enum is
        if isinstance(part, int):
            owner.__closure__[part].cell_contents = value
        elif value is _ABSENT:
            delattr(owner, part)
        else:
            setattr(owner, part, value)


def _define(setting: Setting) -> None:
    """Changes a function in place if it can, so that every reference to the function sees the change."""
    code, own = setting.value.load(), _find(setting.path)
    module = attributes(importlib.import_module(setting.globals_of))
    if inspect.isfunction(own) and own.__globals__ is module and own.__code__.co_freevars == code.co_freevars:
        if own.__code__ != code:
            own.__code__ = code
    else:
        cells = tuple(CellType() for _ in code.co_freevars)
        _assign(setting.path, FunctionType(code, module, closure=cells))


class Modules:
    """An actor's modules. This object is also the finder on `sys.meta_path` that notices imports."""

    def __init__(self, digest: Callable[[Any], bytes | None]) -> None:
        self._digest = digest
        self._waiting: dict[str, list[Setting]] = {}
        self._installed: dict[str, bytes] = {}
        self._versions: dict[str, int] = {}
        self._applied: dict[Path, tuple[bytes | None, Any]] = {}
        """The digest of the script's value, and the value that this actor had before."""
        self._loaded: dict[int, tuple[Pickled, Any]] = {}
        """The values of this job, by the id of their pickle, which several settings may share."""
        self._importing = threading.local()

    def adopt(self, script: ModuleSettings) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._waiting, self._installed, self._loaded = {}, {}, {}
        paths = {setting.path for setting in script.settings}
        reloaded = [name for name, now in script.versions.items() if self._versions.get(name, now) != now]
        self._restore([path for path in self._applied if path not in paths or path[0] in reloaded])
        for name in reloaded:
            if name in sys.modules:
                importlib.invalidate_caches()
                importlib.reload(sys.modules[name])
        self._versions |= script.versions
        self._installed = dict(script.installed)
        for setting in script.settings:
            self._waiting.setdefault(setting.path[0], []).append(setting)
        self._apply([name for name in (*self._installed, *self._waiting) if name in sys.modules])

    def end_job(self) -> None:
        """Lets go of the job's arrays."""
        self._waiting, self._loaded = {}, {}
        self._restore([path for path, (digest, _) in self._applied.items() if digest is None])

    def _restore(self, paths: list[Path]) -> None:
        for path in reversed(paths):
            if path[0] in sys.modules:
                _assign(path, self._applied[path][1])
            del self._applied[path]

    def _apply(self, modules: list[str]) -> None:
        for name in modules:
            if values := self._installed.pop(name, None):
                _set_plain_values(sys.modules[name], pickle.loads(values))
        settings = [setting for name in modules for setting in self._waiting.pop(name, ())]
        for setting in settings:
            if setting.globals_of:
                _define(setting)
        for setting in settings:
            if not setting.globals_of:
                self._set(setting.path, setting.value)

    def _set(self, path: Path, value: Pickled) -> None:
        """Keeps the actor's own object if it is equal to the script's, since other objects may refer to it.

        While the script's value stays the same, the actor also keeps what its functions have stored there,
        such as a model that was loaded on first use.
        """
        own = _find(path)
        before, original = self._applied.get(path, (None, own))
        if value.digest is None or before != value.digest:
            if value.digest is None or own is _ABSENT or self._digest(own) != value.digest:
                try:
                    if id(value) not in self._loaded:
                        self._loaded[id(value)] = value, value.load()
                    _assign(path, self._loaded[id(value)][1])
                except Exception as error:
                    error.add_note(f"It is the script's value of {'.'.join(map(str, path))}.")
                    raise
            self._applied[path] = value.digest, original

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._versions and name not in self._installed:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = spec and spec.loader
        if isinstance(loader, importlib.machinery.SourceFileLoader):
            loader.exec_module = lambda module: self._execute(loader, name, module)  # type: ignore[method-assign]
        return spec

    def _execute(self, loader: Any, name: str, module: ModuleType) -> None:
        """A user's module gets its settings, which may name any module, after the outermost import."""
        del loader.exec_module
        if name not in self._versions:
            loader.exec_module(module)
            return self._apply([name])
        state = vars(self._importing)
        is_outermost, imported = "names" not in state, state.setdefault("names", [])
        try:
            loader.exec_module(module)
            imported.append(name)
        finally:
            if is_outermost:
                del state["names"]
        if is_outermost:
            self._apply(imported)


def _set_plain_values(module: Any, values: dict[str, Any]) -> None:
    if dtype := values.pop("default dtype", None):  # the module is PyTorch
        module.set_default_dtype(getattr(module, dtype.removeprefix("torch.")))
    members = attributes(module)
    members.update({name: value for name, value in values.items() if name in members})
