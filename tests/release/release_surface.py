"""The public surface as plain data: signatures, options, errors, results and the command line."""

import inspect
import json
import pkgutil
import shutil
import tomllib
from pathlib import Path

import click
from click.testing import CliRunner
from release_elements import SAMPLES

import raydata_stats as rs

_PROTOCOLS = {"__iter__", "__next__", "__len__", "__bool__", "__enter__", "__exit__"}
_NOT_CONSTRUCTED = (rs.Dataset, rs.Iterator)
_TEXT = {"compression_type": None, "encoding": "utf-8", "skip_rows": 0}
READING = {
    "TextLineDataset": ("txt", _TEXT | {"encoding": None}),
    "JsonLinesDataset": ("jsonl", _TEXT | {"columns": None}),
    "CsvDataset": (
        "csv",
        _TEXT | {"delimiter": ",", "columns": None, "column_names": None, "column_types": None},
    ),
    "ParquetDataset": ("parquet", {"columns": None}),
}
"""Each reader's kind of file, and the defaults of the keywords that its `**reading` takes."""


def parameters(function):
    """The name, kind and default of each. One that is required has no default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def signatures():
    """By dotted name: a callable's parameters, a constant's repr, or "property"."""
    found = {}
    for name in rs.__all__:
        value = getattr(rs, name)
        if inspect.isclass(value):
            found[name] = "class" if value in _NOT_CONSTRUCTED else parameters(value)
            if value is rs.Dataset or not issubclass(value, rs.Dataset):
                found |= {f"{name}.{member}": each for member, each in _members(value)}
        elif not inspect.ismodule(value):
            found[name] = parameters(value) if callable(value) else repr(value)
    return found


def _members(kind):
    for name, member in inspect.getmembers(kind):
        if name in _PROTOCOLS:
            yield name, "protocol"
        elif not name.startswith("_") and inspect.isfunction(member):
            yield name, parameters(member)
        elif not name.startswith("_") and isinstance(member, property):
            yield name, "property"


def incompatibilities(old, new):
    """Why a call that suited the parameters `old` might fail with `new`, or mean something else."""
    if isinstance(old, str) or isinstance(new, str):
        return [] if old == new else [f"was {old}, is {new}"]
    places = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    reasons = []
    for index, (name, kind, default) in enumerate(old):
        if kind == "VAR_KEYWORD":
            continue  # what it took is in READING
        if name not in places:
            reasons.append(f"{name} is gone")
            continue
        new_index, new_kind, new_default = places[name]
        if kind == "KEYWORD_ONLY":
            moved = new_kind not in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        else:
            moved = (new_index, new_kind) != (index, kind)
        if moved:
            reasons.append(f"{name} has moved")
        if default not in (None, new_default):
            reasons.append(f"{name} defaults to {new_default}, not {default}")
    known = {name for name, _, _ in old}
    required = (name for name, kind, default in new if default is None and not kind.startswith("VAR_"))
    return reasons + [f"{name} is new and required" for name in required if name not in known]


def option_defaults(group=None, prefix=""):
    group, found = group or rs.Options(), {}
    for name in _public(group):
        value = getattr(group, name)
        if isinstance(value, bool | int | float | str | None):
            found[prefix + name] = value
        else:
            found |= option_defaults(value, f"{prefix}{name}.")
    return found


def error_bases():
    return {
        name: [base.__name__ for base in getattr(rs.errors, name).__mro__[1:-2]] for name in rs.errors.__all__
    }


def result_attributes(stats):
    """Of what an aggregator gives, which must have seen an input-bound run."""
    snapshot, diagnosis = stats.snapshot(), stats.diagnose()
    results = {
        "Snapshot": snapshot,
        "Histogram": next(iter(snapshot.histograms.values())),
        "StageStats": snapshot.stages[0],
        "Diagnosis": diagnosis,
        "Advice": diagnosis.advice[0],
        "TensorSpec": rs.TensorSpec([], int),
        "SparseTensor": rs.SparseTensor([[0]], [1], [1]),
        "FixedLenFeature": rs.FixedLenFeature([], int),
        "VarLenFeature": rs.VarLenFeature(int),
    }
    found = {name: _public(result) for name, result in results.items()}
    return {
        name: [each for each in names if each in _PROMISED.get(name, names)] for name, names in found.items()
    }


_PROMISED = {
    "Histogram": ["count", "sum", "min", "max", "mean", "non_finite", "quantile", "buckets"],
    "StageStats": [
        *("name", "label", "location", "node", "parallelism", "elements_in", "elements_out", "bytes_out"),
        *("restarts", "own_time", "work", "cpu", "starved", "blocked", "handoff", "startup"),
    ],
    "FixedLenFeature": ["shape", "dtype", "default_value"],
    "VarLenFeature": ["dtype"],
}
"""For classes that have other attributes too, for the package's own use."""


def _public(value):
    return [name for name in dir(value) if not name.startswith("_")]


def _program():
    """What the command `raydata-stats` runs."""
    project = tomllib.loads((Path(rs.__file__).parent.parent / "pyproject.toml").read_text())
    return pkgutil.resolve_name(project["project"]["scripts"]["raydata-stats"])


def commands():
    """For each command, its arguments in order, and each flag's default and whether it takes a value."""
    found, main = {}, _program()
    for name, command in {"": main, **main.commands}.items():
        found[name] = {"arguments": [p.name for p in command.params if isinstance(p, click.Argument)]}
        for option in (p for p in command.params if isinstance(p, click.Option)):
            default = option.default if isinstance(option.default, int | float | str) else None
            facts = {
                "takes_value": not option.is_flag,
                "required": option.required,
                "default": default or None,
            }
            found[name] |= dict.fromkeys(option.opts, facts)
    return found


def saved_state(folder):
    """A copy of the sample of an aggregator's state, since whoever opens one may write to it."""
    return shutil.copy(SAMPLES / "aggregator.json", folder)


def json_keys(state):
    """The type at each path of keys in what the commands print for a saved state."""
    found = {}
    for command in ("summary", "diagnose"):
        result = CliRunner().invoke(_program(), [command, str(state), "--json"], catch_exceptions=False)
        found |= _types(json.loads(result.stdout), command)
    return found


def _types(value, path):
    found = {path: "number" if type(value) in (int, float) else type(value).__name__}
    if isinstance(value, dict):
        for key, part in value.items():
            found |= _types(part, f"{path}.{key}")
    elif isinstance(value, list) and value:
        found |= _types(value[0], f"{path}[0]")
    return found
