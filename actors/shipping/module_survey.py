"""Finding what a pipeline's code reads from the script's modules.

A function of an importable module is pickled as its name, and an actor imports the module afresh. The actor
would thus miss whatever the script has assigned, patched or reloaded. So the survey follows the names in the
code, from the pickled functions on, and takes the present value of each as a `Setting`.

Only the user's own modules are followed: those that lie outside the folders of installed packages. Of an
installed module only plain public values are taken, such as `PIL.ImageFile.LOAD_TRUNCATED_IMAGES`.
"""

import dis
import functools
import os
import pickle
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from raydata_stats.actors.shipping.module_settings import ModuleSettings, Path, Pickled, Setting, attributes
from raydata_stats.engine.global_rng import imported_torch

_PLAIN = frozenset({bool, int, float, str, type(None)})
_LONGEST_PLAIN = 1000

_versions: dict[str, tuple[Any, int]] = {}
"""By module: its spec, which every import and reload makes anew, and how many specs it had before."""


class _Uses(NamedTuple):
    """The names in a function's code."""

    read: frozenset[str]
    """The globals that the function reads."""
    assigned: frozenset[str]
    """The globals that the function assigns."""
    words: frozenset[str]
    """Every name and short string, any of which may name an attribute, a module or a variable."""


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> _Uses:
    inner = [_uses(each) for each in code.co_consts if isinstance(each, CodeType)]
    instructions = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    strings = [each for each in code.co_consts if isinstance(each, str) and len(each) < 100]
    own = _Uses(
        frozenset(name for action, name in instructions if action in ("LOAD_GLOBAL", "LOAD_NAME")),
        frozenset(name for action, name in instructions if action == "STORE_GLOBAL"),
        frozenset(word for name in (*code.co_names, *strings) for word in name.split(".")),
    )
    return _Uses(*(frozenset().union(*parts) for parts in zip(own, *inner, strict=True)))


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders if folder != sys.prefix)


@functools.cache
def _kind(name: str, file: str) -> str:
    """Returns "user", "installed", or "" for a module whose state is each process's own."""
    package = name.partition(".")[0]
    if package in ("ray", "raydata_stats", "__main__", "__mp_main__"):
        return ""
    if file.startswith(_installed_folders()) or f"{os.sep}site-packages{os.sep}" in file:
        return "" if package in sys.stdlib_module_names else "installed"
    return "user" if file.endswith(".py") and os.path.isabs(file) else ""


def _kind_of(name: Any) -> str:
    module = sys.modules.get(name) if isinstance(name, str) else None
    if not isinstance(module, ModuleType):
        return ""
    file = attributes(module).get("__file__")
    if file is None and hasattr(attributes(module).get("__path__"), "_path"):  # a folder with no __init__.py
        file = os.path.join(next(iter(attributes(module)["__path__"]._path), ""), "__init__.py")
    return _kind(name, file) if isinstance(file, str) else ""


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < _LONGEST_PLAIN and all(map(_is_plain, value))
    return type(value) in _PLAIN and not (type(value) is str and len(value) > _LONGEST_PLAIN)


def _is_defined_at(path: Path, value: Any) -> bool:
    name = ".".join(part for part in path[1:] if isinstance(part, str) and part not in _UNWRAPPING)
    return (getattr(value, "__module__", None), getattr(value, "__qualname__", None)) == (path[0], name)


_UNWRAPPING = ("__func__", "__wrapped__", "fget", "fset", "func")


class Survey:
    def __init__(self) -> None:
        self.words: set[str] = set()
        self._wanted: deque[Path] = deque()
        self._visited: set[Path] = set()
        self._definitions: set[int] = set()
        self._users_modules: set[str] = set()
        """The user's modules that the code has as objects, and so may read any attribute of."""
        self._installed_modules: set[str] = set()
        self._assigned: dict[str, set[str]] = {}
        self._unpicklable: set[Path] = set()
        self._settings: list[Setting] = []
        self._dumped: dict[int, tuple[Any, Pickled]] = {}
        """By id, so that an object with several names stays one object."""

    def note(self, value: Any) -> None:
        """Is shown every object that is pickled for the pipeline."""
        kind = type(value)
        if issubclass(kind, ModuleType):
            self._note_module(attributes(value).get("__name__"))
        elif issubclass(kind, (type, FunctionType)) or kind is _CACHED_FUNCTION:
            module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "<")
            if (owner := _kind_of(module)) == "installed":
                self._installed_modules.add(str(module))
            elif owner == "user" and "<" not in name:
                self._wanted.append((module, name.partition(".")[0]))
            if kind is FunctionType and owner != "installed" and not str(module).startswith("raydata_stats"):
                self.words |= _uses(value.__code__).words

    def _note_module(self, name: Any) -> None:
        if kind := _kind_of(name):
            (self._users_modules if kind == "user" else self._installed_modules).add(name)

    def finish(self, dump: Callable[[Any], Pickled]) -> ModuleSettings:
        """`dump` pickles a value, and shows its parts to `note`."""
        self._dump = dump
        users = _users_modules() if self._wanted or self._users_modules or self.words else []
        while self._wanted or self._want_named(users):
            if (path := self._wanted.popleft()) not in self._visited:
                self._visited.add(path)
                if path[1] in (members := attributes(sys.modules[path[0]])):
                    self._visit(path, members[path[1]])
        del self._dump
        # Globals that the pipeline's code assigns belong together, such as a connection and its flag.
        own_state = {
            (module, name)
            for module, names in self._assigned.items()
            if any((module, name) in self._unpicklable for name in names)
            for name in names
        }
        settings = [setting for setting in self._settings if setting.path not in own_state]
        settings.sort(key=lambda setting: not setting.globals_of)  # values may refer to functions by name
        return ModuleSettings(settings, {name: _version(name) for name in users}, self._installed_values())

    def _want_named(self, users: list[str]) -> bool:
        self._users_modules.update(name for name in users if name.rpartition(".")[2] in self.words)
        for module in self._users_modules:
            for name, value in list(attributes(sys.modules[module]).items()):
                is_wanted = (name in self.words or _is_plain(value)) and not name.startswith("__")
                if is_wanted and (module, name) not in self._visited:
                    self._wanted.append((module, name))
        return bool(self._wanted)

    def _visit(self, path: Path, value: Any) -> None:
        kind = type(value)
        if kind in (staticmethod, classmethod):
            self._visit((*path, "__func__"), value.__func__)
        elif kind in (property, functools.cached_property):
            for name in ("fget", "fset") if kind is property else ("func",):
                if isinstance(function := getattr(value, name), FunctionType):
                    self._visit_function((*path, name), function)
        elif kind is FunctionType and (_is_defined_at(path, value) or path[-1] in _UNWRAPPING):
            self._visit_function(path, value)
        elif kind is _CACHED_FUNCTION and _is_defined_at(path, value):
            self._visit((*path, "__wrapped__"), value.__wrapped__)
        elif issubclass(kind, type) and _is_defined_at(path, value):
            self._visit_class(path, value)
        elif kind is FunctionType or len(path) == 2 or not hasattr(kind, "__get__"):
            self._take(path, value)

    def _visit_class(self, path: Path, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self.note(base)
        for name, value in list(vars(kind).items()):
            is_method = isinstance(value, FunctionType | staticmethod | classmethod)
            if is_method or not (name.startswith(("__", "_abc_")) or name[0] == name[-1] == "_"):
                self._visit((*path, name), value)

    def _visit_function(self, path: Path, function: FunctionType) -> None:
        module, code = function.__globals__.get("__name__"), function.__code__
        if _kind_of(module) != "user":  # the wrapper of an installed decorator
            if isinstance(inner := vars(function).get("__wrapped__"), FunctionType):
                self._visit_function((*path, "__wrapped__"), inner)
            return
        if id(function) in self._definitions:  # the function is in its own closure
            return
        self._definitions.add(id(function))
        uses = _uses(code)
        self.words |= uses.words
        self._wanted += [(module, name) for name in uses.read | uses.assigned]
        if uses.read & {"globals", "eval"}:
            self._note_module(module)
        self._assigned.setdefault(str(module), set()).update(uses.assigned)
        self._settings.append(Setting(path, self._dump(code), str(module)))
        for name in ("__defaults__", "__kwdefaults__"):
            self._take((*path, name), getattr(function, name))
        for index, cell in enumerate(function.__closure__ or ()):
            try:
                inside = cell.cell_contents
            except ValueError:  # the cell is empty
                continue
            if isinstance(inside, FunctionType) and id(inside) == id(vars(function).get("__wrapped__")):
                self._visit_function((*path, index), inside)
            else:
                self._take((*path, index), inside)
        self._definitions.remove(id(function))

    def _take(self, path: Path, value: Any) -> None:
        try:
            if id(value) not in self._dumped:
                self._dumped[id(value)] = value, self._dump(value)
            self._settings.append(Setting(path, self._dumped[id(value)][1]))
        except Exception:  # such as a lock or a connection, of which each process needs its own
            self._unpicklable.add(path)

    def _installed_values(self) -> dict[str, bytes]:
        """Plain values of the libraries that the pipeline uses, and constants of any imported library."""
        named = set(self._installed_modules)
        for name in ("__main__", *self._users_modules, *self._assigned):
            named.update(_modules_in(name))
        named.update([inner for name in named for inner in _modules_in(name) if inner.startswith(f"{name}.")])
        found = {}
        for name in named:
            members, used = attributes(sys.modules[name]), name in self._installed_modules
            values = {key: members.get(key, ...) for key in _plain_names(name, len(members), used)}
            if values := {key: value for key, value in values.items() if _is_plain(value)}:
                found[name] = values
        if torch := imported_torch():
            found.setdefault("torch", {})["default dtype"] = str(torch.get_default_dtype())
        return {name: pickle.dumps(values) for name, values in found.items()}


_CACHED_FUNCTION = type(_uses)


def _modules_in(name: str) -> list[str]:
    """The installed modules among a module's globals."""
    members = attributes(sys.modules[name]) if name in sys.modules else {}
    return _module_names(name, len(members)) if members else []


@functools.lru_cache(maxsize=4096)
def _module_names(name: str, _size: int) -> list[str]:
    values = list(attributes(sys.modules[name]).values())
    names = [attributes(value).get("__name__", "") for value in values if issubclass(type(value), ModuleType)]
    return [each for each in names if _kind_of(each) == "installed"]


@functools.lru_cache(maxsize=4096)
def _plain_names(name: str, _size: int, any_case: bool) -> list[str]:
    """Paths are left out, since a package may lie elsewhere on another machine."""
    return [
        key
        for key, value in list(attributes(sys.modules[name]).items())
        if (any_case or key.isupper()) and not key.startswith("_") and _is_plain(value)
        if not (isinstance(value, str) and os.path.isabs(value))
    ]


_kinds: dict[str, tuple[int, str]] = {}


def _users_modules() -> list[str]:
    found = []
    for name, module in sys.modules.copy().items():
        if (known := _kinds.get(name)) is None or known[0] != id(module):
            known = _kinds[name] = id(module), _kind_of(name)
        if known[1] == "user":
            found.append(name)
    return found


def _version(name: str) -> int:
    spec = attributes(sys.modules[name]).get("__spec__")
    last, number = _versions.get(name, (spec, 0))
    _versions[name] = spec, number + (last is not spec)
    return _versions[name][1]
