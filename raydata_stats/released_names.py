"""Keeps importable the names that release 0.1 pickled, at the places where they were then.

A pickle refers to a class or function by its module and name, and two kinds outlive an upgrade:

- A cache file holds users' elements. Those may hold, or have methods that use, anything public.
- An aggregator that release 0.1 created runs a class that was pickled then. Ray unpickles it in every process
  that looks it up, and in the actor when it restarts. The class calls the objects below as release 0.1
  did, so their methods keep their names and arguments.

Names that have not moved, such as `engine.pickling.known_class` and `tensors.SparseTensor`, must be added
here if they ever do. Nothing is imported until a pickle asks for it. No code in the package uses an old name.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "raydata_stats"


def _moved(module: str, *names: str) -> dict[str, str]:
    return {name: f"{module}.{name}" for name in names}


# For each module of the release, where its names are now.
_NAMES = {
    "aggregator": _moved("api.aggregator", "StatsAggregator", "list_aggregators"),
    "dataset": _moved("api.dataset", "Dataset"),
    "diagnosis.advice": _moved("report.advice", "Advice"),
    "diagnosis.result": _moved("report.diagnosis", "Diagnosis"),
    "export": {},
    "export.events": _moved("report.events", "EventWriter"),
    "iterator": _moved("api.iterator", "Iterator"),
    "readers": _moved(
        "api.readers",
        "CsvDataset",
        "JsonLinesDataset",
        "ParquetDataset",
        "TextLineDataset",
        "TFRecordDataset",
        "make_batched_features_dataset",
    ),
    "sources.example": _moved("formats.example.parsing", "parse_single_example"),
    "sources.example_proto": _moved("formats.example.codec", "encode_example"),
    "sources.features": _moved("formats.example.features", "FixedLenFeature", "VarLenFeature"),
    "sources.tfrecord": _moved("formats.tfrecord", "TFRecordWriter"),
    "stats.book": {"Book": "aggregation.state.AggregatorState"},
    "stats.protocol": _moved("aggregation.protocol", "Report"),
    "stats.reading": {"Reading": "aggregation.encoded_snapshot.EncodedSnapshot"},
    "stats.store": {"Store": "aggregation.state_file.StateFile"},
    "stats.telemetry": {"Sample": "stats.telemetry.TimelinePoint"},
    "transformations": _moved(
        "api.transformations",
        "assert_next",
        "bytes_produced_stats",
        "latency_stats",
        "map_and_batch",
        "optimize",
        "parse_example_dataset",
        "set_stats_aggregator",
    ),
}


def module_getattr(module: str) -> Callable[[str], object]:
    """The `__getattr__` for a module that has lost names."""
    places = _NAMES[module.removeprefix(f"{_PACKAGE}.")]

    def find(name: str) -> object:
        if name not in places:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        new_module, _, new_name = places[name].rpartition(".")
        return getattr(import_module(f"{_PACKAGE}.{new_module}"), new_name)

    return find


class _Importer:
    """Makes the modules that are gone. Python asks it last, once it has found no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != _PACKAGE or module not in _NAMES:
            return None
        return ModuleSpec(name, self, is_package=not _NAMES[module])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = module_getattr(module.__name__)


def install() -> None:
    sys.meta_path.append(_Importer())
