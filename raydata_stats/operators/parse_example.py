"""`parse_example_dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_stats.engine import recording
from raydata_stats.engine.data.blocks import Records
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.node import PlannedOp
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.example.parsing import example_spec, parse_examples
from raydata_stats.operators.map import Map


def parse_batch(features: Mapping[str, Any], records: Any) -> dict[str, Any]:
    if not isinstance(records, np.ndarray | list | Records) or getattr(records, "ndim", 1) != 1:
        found = type(records).__name__
        raise InvalidArgumentError(
            f"parse_example_dataset takes batches of records, not {found}; batch first"
        )
    parsed, feature_counts, value_counts = parse_examples(records, features)
    recording.add_to_histogram("features", feature_counts)
    recording.add_to_histogram("feature-values", value_counts)
    recording.increment_counter("examples_count", "trainer", len(records))
    recording.increment_counter("features_count", "trainer", feature_counts.sum())
    recording.increment_counter("feature_values_count", "trainer", value_counts.sum())
    return parsed


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ParseExample(Map):
    features: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return "ParseExample"

    @property
    def detail(self) -> str:
        return f"{len(self.features)} features"

    @property
    def identity(self) -> str:
        return f"ParseExample({len(self.features)} features)"

    @property
    def reports_parallel_calls(self) -> bool:
        return True

    @property
    def reports_execution_time(self) -> bool:
        return False

    @property
    def runs_users_code(self) -> bool:
        return False

    def call(self, op: PlannedOp) -> CallSpec:
        return replace(super().call(op), reads_records=True)

    def spec(self) -> Any:
        return example_spec(self.features, batched=True)
