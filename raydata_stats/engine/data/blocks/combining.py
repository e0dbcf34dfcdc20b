"""Joining blocks, whatever their kinds."""

from collections.abc import Sequence
from typing import Any

from raydata_stats.engine.data.blocks.block import EMPTY, Block, Objects
from raydata_stats.engine.data.blocks.columns import Columns
from raydata_stats.engine.data.blocks.sealed import Sealed


def concatenate(blocks: Sequence[Block]) -> Block:
    filled = [block for block in blocks if len(block)]
    if len(filled) < 2:
        return filled[0] if filled else EMPTY
    filled = alike(filled)
    return filled[0].joined(filled)


def alike(blocks: Sequence[Block]) -> list[Block]:
    """The blocks in one layout. Nothing that is sealed is opened, unless it has to join Python objects."""
    if len({block.layout for block in blocks}) == 1:
        return list(blocks)
    tables: list[Any] = [block for block in blocks if isinstance(block, Columns)]
    if len(tables) == len(blocks) and len({(t.kind, t.keys, len(t.columns)) for t in tables}) == 1:
        across = [alike(columns) for columns in zip(*[table.columns for table in tables], strict=True)]
        return [table.with_columns(own) for table, own in zip(tables, zip(*across, strict=True), strict=True)]
    if any(block.boxed for block in blocks):
        return [block if isinstance(block, Objects) else Objects(block.rows()) for block in blocks]
    return [block if isinstance(block, Sealed) else Sealed.of(block.picklable_rows()) for block in blocks]
