"""`padded_batch`."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.operators.batch import Batch
from raydata_stats.operators.padding import Padder, padded_spec
from raydata_stats.operators.stacking import batched_spec


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PaddedBatch(Batch):
    padded_shapes: Any
    padding_values: Any

    @property
    def identity(self) -> str:
        return f"PaddedBatch({self.batch_size}, drop_remainder={self.drop_remainder})"

    @property
    def stacks(self) -> bool:
        return False

    def spec(self) -> Any:
        spec = self.inputs[0].spec()
        padded = None if spec is None else padded_spec(spec, self.padded_shapes)
        return batched_spec(padded, self.batch_size if self.drop_remainder else None)

    def collate(self, elements: list[Any]) -> Any:
        return Padder().pad(elements, self.padded_shapes, self.padding_values)
