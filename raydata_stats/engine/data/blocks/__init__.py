"""Blocks: runs of elements, held in whatever form is cheapest to slice, reorder and send."""

from raydata_stats.engine.data.blocks.array import NUMPY, PYTHON, Array, borrowed, integers
from raydata_stats.engine.data.blocks.block import EMPTY, Block, Objects
from raydata_stats.engine.data.blocks.columns import Columns, zipped
from raydata_stats.engine.data.blocks.combining import concatenate
from raydata_stats.engine.data.blocks.packing import packed
from raydata_stats.engine.data.blocks.records import RecordBatches, Records
from raydata_stats.engine.data.blocks.sealed import Sealed
from raydata_stats.engine.data.blocks.slots import Slots

__all__ = [
    "EMPTY",
    "NUMPY",
    "PYTHON",
    "Array",
    "Block",
    "Columns",
    "Objects",
    "RecordBatches",
    "Records",
    "Sealed",
    "Slots",
    "borrowed",
    "concatenate",
    "integers",
    "packed",
    "zipped",
]
