"""Refusing a shard after a function that orders or chooses the elements by numbers that have no seed.

A draw does not show whether it decides the order or only a value, so the function's code is read. Any draw
of a predicate counts. In a generator, or a function that makes datasets, only a shuffle counts that is sure
to run. A shuffle in a loop does not count, since it may be of one element's parts.
"""

import dis
import functools
import inspect
import random
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.driver.script_seed import seeded_libraries
from raydata_stats.engine.checksums.functions import is_users
from raydata_stats.engine.global_rng import global_generators, imported_torch
from raydata_stats.engine.node import Node
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.filter import Filter
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.shard import UNSEEDED_SHARD, Shard
from raydata_stats.operators.take_while import TakeWhile
from raydata_stats.sources.generator import FromGenerator

_SHUFFLES = frozenset({"permutation", "randperm", "sample", "shuffle"})
_TORCH_DRAWS = ("rand", "randint", "randn", "randperm")
_MAKERS = (random.Random, np.random.default_rng, np.random.RandomState)
_FLAGS = (bool, int, float, type(None))
_NEW = "new"  # in place of a library's name, for a `_NewGenerator`
_UNKNOWN = object()
_DEEPEST = 2  # calls


class _NewGenerator(NamedTuple):
    """A generator that the function makes without a seed, or one of its methods."""

    method: str = ""


def check_draws(node: Node, on_actors: bool) -> None:
    """Actors seed all their generators from any that the script has seeded."""
    shards = [each for each in node.walk() if isinstance(each, Shard) and not each.does_nothing]
    for each in (each for shard in shards for each in shard.walk()):
        if isinstance(each, FromGenerator):
            drawn = set(_draws(each.generator, each.args, False))
        elif isinstance(each, Filter | TakeWhile | Interleave):
            drawn = set(_draws(each.function, (), not isinstance(each, Interleave)))
        else:
            continue
        seeded = seeded_libraries() | ({"random"} if _mentions_seed() else set()) if drawn else set()
        if unseeded := drawn - ({*global_generators()} if seeded and on_actors else seeded):
            generator = "a generator that" if _NEW in unseeded else f"{min(unseeded)}'s generator, which"
            raise InvalidArgumentError(
                f"{each.detail} at {each.location} orders or chooses by {generator} {UNSEEDED_SHARD}"
            )


def _mentions_seed() -> bool:
    """The state of `random` cannot show that it was seeded. The script's code shows that it may have been."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if is_users(sys.modules.get(frame.f_globals.get("__name__", ""), sys)):
            held = [each for each in list(frame.f_globals.values()) if type(each) is types.FunctionType]
            if any(map(_seeds, [frame.f_code, *(each.__code__ for each in held)])):
                return True
    return False


def _seeds(code: types.CodeType) -> bool:
    return any("seed" in name.lower() or name in ("setstate", "set_state") for name in code.co_names)


def _draws(function: Any, arguments: Sequence[Any], chooses: bool, depth: int = 0) -> Iterator[str]:
    """The library of each draw that counts, in `function` and in the user's functions that it calls."""
    keywords = {}
    if isinstance(function, functools.partial):
        function, arguments, keywords = function.func, (*function.args, *arguments), function.keywords
    if isinstance(function, types.MethodType):
        function, arguments = function.__func__, (function.__self__, *arguments)
    if (
        type(function) is not types.FunctionType
        or not is_users(function)
        or _seeds(code := function.__code__)
    ):
        return
    libraries, torch = {id(each): name for name, each in global_generators().items()}, imported_torch()
    variables = dict(function.__globals__)
    with suppress(ValueError):  # a variable is not set
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        variables.update(zip(code.co_freevars, cells, strict=True))
    variables |= dict.fromkeys(code.co_varnames + code.co_cellvars, _UNKNOWN)
    names = code.co_varnames[: code.co_argcount]
    defaults = (function.__defaults__ or ()) if not depth else ()  # a call may pass others
    variables |= dict(zip(names[::-1], defaults[::-1], strict=False))
    variables |= dict(zip(names, arguments, strict=False)) | keywords
    for value in _loaded(code, variables, chooses):
        if type(value) is _NewGenerator:
            if value.method in _SHUFFLES or (chooses and value.method):
                yield _NEW
        elif isinstance(value, types.FunctionType | types.MethodType | types.BuiltinFunctionType):
            library = libraries.get(id(getattr(value, "__self__", None)))
            if torch and any(value is getattr(torch, name) for name in _TORCH_DRAWS):
                library = None if ("generator",) in code.co_consts else "torch"
            if library and (chooses or value.__name__ in _SHUFFLES):
                yield library
            elif depth < _DEEPEST:
                yield from _draws(value, (), chooses, depth + 1)


def _loaded(code: types.CodeType, variables: dict[str, Any], branches: bool) -> Iterator[Any]:
    """Each value that the code loads by name.

    A test of a known flag is followed. Other branches and loops are passed over, unless `branches` is true.
    """
    ignored = ("COPY", "EXTENDED_ARG", "PRECALL", "PUSH_NULL", "TO_BOOL")
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ignored]
    value: Any = _UNKNOWN
    resume_at, is_known = 0, True
    for each in instructions:
        name, before, value = each.opname, value, _UNKNOWN
        may_run = each.offset >= resume_at or not is_known
        if name in ("RETURN_VALUE", "RETURN_CONST") and may_run and not branches:
            return  # the rest is not sure to run
        if each.offset < resume_at:
            continue
        if name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            is_new = type(before) is _NewGenerator
            value = (
                _NewGenerator(each.argval)
                if is_new
                else inspect.getattr_static(before, each.argval, _UNKNOWN)
            )
            continue
        yield before
        # Since Python 3.13 one instruction may store or load two variables.
        named = each.argval if type(each.argval) is tuple and "FAST" in name else (each.argval,)
        if name.startswith(("STORE_FAST", "STORE_DEREF")):
            variables[named[0]] = before
        if name == "CALL" and not each.arg and any(before is maker for maker in _MAKERS):
            value = _NewGenerator()
        elif name in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in name:
            value = variables.get(named[-1], _UNKNOWN)
        elif name == "IMPORT_NAME":
            value = sys.modules.get(each.argval, _UNKNOWN)
        elif each.opcode in dis.hasjrel and each.argval > each.offset:
            is_known = type(before) in _FLAGS and ("IF_TRUE" in name or "IF_FALSE" in name)
            if ("IF_TRUE" in name) == bool(before) if is_known else not branches:
                resume_at = each.argval
