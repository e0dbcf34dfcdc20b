"""The checksums of a function's code, and of the values that the code reads.

The user's own functions are followed wherever they are called from. A library's functions count by name. A
variable that the functions themselves change, such as a counter or a model that is loaded on first use, is
left out, and so is the time at which the script started something.
"""

import datetime
import dis
import functools
import inspect
import os
import sys
import sysconfig
import time
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from raydata_stats.engine.checksums.values import Checksummer, of_scalars

_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_CHANGING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert"),
    *("pop", "popleft", "put", "remove", "setdefault", "update", "write"),
}
_CLOCK_SLACK = 5.0  # seconds
_OWN_PACKAGE = __name__.partition(".")[0]


class Use(NamedTuple):
    """A variable with the attributes that follow it in the code, as in `self.config.size`."""

    scope: str
    """"GLOBAL", "DEREF" for a closure's variable, or "FAST" for a local variable."""
    names: tuple[str, ...]
    changes: bool
    keys: tuple[str, ...] = ()
    """The constant keys that follow those attributes, as in `config["data"]["size"]`."""
    passed_to: tuple[str, int] | None = None
    """If the whole is an argument, as in `count(calls)`: the function's name, and the argument's place."""


@functools.lru_cache(maxsize=1024)
def uses(code: types.CodeType) -> list[Use]:
    instructions = [
        each for each in dis.get_instructions(code) if each.opname not in ("COPY", "EXTENDED_ARG")
    ]
    # The target of an assignment begins where its variable does.
    targets = {_start(each) for each in instructions if each.opname in _STORES and each.positions}
    found, arguments = [], _arguments(instructions)
    for index, instruction in enumerate(instructions):
        action, scope, *_ = (*instruction.opname.split("_"), "")
        if scope not in ("GLOBAL", "DEREF", "FAST") or (scope == "FAST" and action != "LOAD"):
            continue
        # Since Python 3.13 one instruction may load two variables.
        names = [instruction.argval if isinstance(instruction.argval, str) else instruction.argval[-1]]
        changes = action != "LOAD" or _start(instruction) in targets
        for following in instructions[index + 1 : index + 9] if action == "LOAD" else ():
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                break
            if following.argval in _CHANGING_METHODS:
                changes = True
                break
            names.append(following.argval)
            if following.opname == "STORE_ATTR":
                changes = True
                break
        after = index + len(names)
        keys, passed_to = _keys(instructions[after : after + 8]), arguments.get(after - 1)
        found.append(Use(scope, tuple(names), changes, keys, passed_to))
    nested = [use for each in code.co_consts if isinstance(each, types.CodeType) for use in uses(each)]
    return found + [use for use in nested if use.scope != "FAST"]


def _arguments(instructions: list[dis.Instruction]) -> dict[int, tuple[str, int]]:
    """For plain calls of plain names, by the index of each argument's last instruction: `Use.passed_to`."""
    found: dict[int, tuple[str, int]] = {}
    for end, call in enumerate(instructions):
        index, own = end - 1 - (instructions[end - 1].opname == "PRECALL"), []
        if call.opname != "CALL" or instructions[index].opname == "KW_NAMES":
            continue
        for place in reversed(range(call.argval)):
            own.append((index, place))
            depth = 0
            while depth < 1 and index > 0:  # back over the instructions that push one argument
                depth += dis.stack_effect(instructions[index].opcode, instructions[index].arg)
                index -= 1
        callee = instructions[index - (instructions[index].opname == "PUSH_NULL")]
        if callee.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and _start(callee) == _start(call):
            found |= {last: (callee.argval, place) for last, place in own}
    return found


def _start(instruction: dis.Instruction) -> tuple[int | None, ...]:
    return (instruction.positions or ())[::2]


def _changes_argument(function: Any, place: int) -> bool:
    if not isinstance(function, types.FunctionType) or place >= function.__code__.co_argcount:
        return False
    name = function.__code__.co_varnames[place]
    return any(
        use.changes and use.scope == "FAST" and use.names[0] == name for use in uses(function.__code__)
    )


def _is_start_time(value: Any) -> bool:
    """Whether `value` was read from a clock while this process ran, and so differs in every run."""
    if isinstance(value, datetime.datetime):
        value = (value - datetime.datetime.now(value.tzinfo)).total_seconds() + time.time()
    if type(value) is not float or value < 100:
        return False
    import psutil  # late, since every actor imports this module

    age = time.time() - psutil.Process().create_time() + _CLOCK_SLACK
    # These two clocks may be near a setting such as 1000.0, but have more digits.
    clocks = [time.time, *((time.monotonic, time.perf_counter) if value != round(value, 2) else ())]
    return any(-_CLOCK_SLACK <= clock() - value <= age for clock in clocks)


def _keys(instructions: list[dis.Instruction]) -> tuple[str, ...]:
    keys = []
    for key, following in zip(instructions[::2], instructions[1::2], strict=False):
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"  # Python 3.14
        if not (is_subscript and key.opname == "LOAD_CONST" and isinstance(key.argval, str)):
            break
        keys.append(key.argval)
    return tuple(keys)


def changed_attributes(kind: type) -> set[str]:
    """The attributes that the class's methods change after `__init__`."""
    methods = [getattr(each, "fget", each) for base in kind.__mro__ for each in vars(base).values()]
    return {
        use.names[1]
        for method in methods
        if isinstance(method, types.FunctionType) and method.__name__ not in ("__init__", "__post_init__")
        for use in uses(method.__code__)
        if use.changes and len(use.names) > 1 and use.names[:1] == method.__code__.co_varnames[:1]
    }


def is_users(definition: Any) -> bool:
    if isinstance(definition, types.FunctionType):
        module, file = definition.__globals__.get("__name__", ""), definition.__code__.co_filename
    else:
        module = definition.__name__ if inspect.ismodule(definition) else definition.__module__
        file = getattr(sys.modules.get(module), "__file__", None) or ""
    if module.partition(".")[0] in (_OWN_PACKAGE, *sys.builtin_module_names):
        return False
    installed = {"site-packages", "dist-packages"}.intersection(file.split(os.sep))
    return not installed and not file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))


def _member(instance: Any, name: str) -> Any:
    """The method, property or constant of this name in the instance's class, if it is the user's."""
    owner = next((base for base in type(instance).__mro__ if name in vars(base)), None)
    if owner is None or not is_users(owner):
        return None
    found = vars(owner)[name]
    function = getattr(found, "fget", None) or getattr(found, "func", found)
    if isinstance(function, types.FunctionType):
        return types.MethodType(function, instance)
    return getattr(found, "__func__", None if hasattr(found, "__get__") else found)


class FunctionChecksummer(Checksummer):
    def __init__(self, budget: float, changed: set[tuple[int, str]]) -> None:
        """`changed` collects the variables that functions change, each as its holder's id and its name."""
        super().__init__(budget)
        self._changed = changed
        self._open: set[tuple[int, int]] = set()

    def parts(self, value: Any) -> dict[str, int]:
        """The checksum of a function's code under "", and of each variable that it reads under its name."""
        if not isinstance(value, types.FunctionType | types.MethodType | type):
            value = _member(value, "__call__") or value
        function, instance = (value.__func__, value.__self__) if inspect.ismethod(value) else (value, None)
        if not isinstance(function, types.FunctionType):
            return {"": self.of(value)}
        if (key := (id(function), id(instance))) in self._open:  # the function calls itself
            return {}
        self._open.add(key)
        read = dict(self._read(function, instance))
        own: list[Any] = [function.__qualname__]
        if is_users(function):
            own = [_code(function.__code__, function.__doc__), function.__defaults__, function.__kwdefaults__]
        if instance is not None and (not is_users(function) or "super" in function.__code__.co_names):
            read["self"] = instance
        parts = {"": self.of(own), **{name: self.of(read[name]) for name in sorted(read)}}
        self._open.remove(key)
        return parts

    def _read(self, function: types.FunctionType, instance: Any) -> Iterator[tuple[str, Any]]:
        code, reads_globals = function.__code__, is_users(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}
        for scope, (name, *attributes), changes, keys, passed_to in uses(code):
            if passed_to is not None:
                callee = closure.get(passed_to[0], function.__globals__.get(passed_to[0]))
                changes = changes or _changes_argument(callee, passed_to[1])
            if scope == "GLOBAL" and reads_globals:
                place, namespace = (id(function.__globals__), name), function.__globals__
            elif scope == "DEREF" and name in cells:
                place, namespace = (id(cells[name]), name), closure
            elif scope != "GLOBAL" and instance is not None and (name,) == code.co_varnames[:1]:
                place, namespace = (id(instance), ""), {name: instance}
            else:
                continue
            value, path = namespace.get(name), [name]
            for attribute in attributes:
                if place in self._changed or (inspect.ismodule(value) and not is_users(value)):
                    break
                held = getattr(value, "__dict__", {})
                inner = id(held if inspect.ismodule(value) else value), attribute
                if attribute in held or inner in self._changed:
                    value = held.get(attribute)
                elif changes and hasattr(value, "__dict__"):  # the attribute is set on first use
                    value = None
                elif (value_in_class := _member(value, attribute)) is not None:
                    value = value_in_class
                else:
                    break
                place = inner
                path.append(attribute)
            if changes:
                self._changed.add(place)
            elif place not in self._changed and name in namespace:
                text = ".".join(path)
                for key in keys if len(path) > len(attributes) else ():
                    if type(value) is not dict or key not in value:
                        break
                    value, text = value[key], f"{text}[{key!r}]"
                yield text, None if _is_start_time(value) else value

    def definition(self, value: Any) -> int:
        if isinstance(value, types.FunctionType | types.MethodType):
            return self.of(self.parts(value))
        if isinstance(value, types.BuiltinFunctionType):
            reads_owner = value.__name__ not in _CHANGING_METHODS
            return self.of([value.__name__, value.__self__ if reads_owner else None])
        if isinstance(value, type) and is_users(value):
            members = {
                name: getattr(member, "__func__", None) or getattr(member, "fget", member)
                for name, member in vars(value).items()
                if inspect.isfunction(member) or not name.startswith("_")
            }
            return self.of([value.__name__, value.__bases__, self.state(value, members)])
        return super().definition(value)

    def instance(self, value: Any) -> int:
        if (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:  # as by `lru_cache`
            return self.of(wrapped)
        call = _member(value, "__call__")
        if inspect.ismethod(call) and (id(call.__func__), id(value)) not in self._open:
            return self.of(call)
        return super().instance(value)

    def state(self, instance: Any, state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        kind = instance if isinstance(instance, type) else type(instance)
        changed = changed_attributes(kind) if is_users(kind) else set()
        return {
            name: value
            for name, value in state.items()
            if name not in changed and (id(instance), name) not in self._changed and not _is_start_time(value)
        }


def _code(code: types.CodeType, docstring: str | None = None) -> int:
    """Comments, docstrings, line numbers and the names of local variables do not count."""
    constants = [_code(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    instructions = code.co_code
    if sys.version_info >= (3, 14):  # A docstring moves the constants, so they count where they are used.
        listed = list(dis.get_instructions(code))
        constants = [constants[each.arg or 0] for each in listed if each.opname == "LOAD_CONST"]
        instructions = bytes(
            byte
            for each in listed
            for byte in (each.opcode, 0 if each.opname == "LOAD_CONST" else (each.arg or 0) % 256)
        )
    else:
        constants = [None if each is docstring else each for each in constants]
    return Checksummer().of(constants, of_scalars((instructions, *code.co_names)))
