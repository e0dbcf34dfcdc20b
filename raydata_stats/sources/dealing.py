"""Dealing files out to ranks afresh in each pass."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from raydata_stats.engine.node import Shard
from raydata_stats.errors import DataLossError
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Format
from raydata_stats.formats.parquet import ParquetFormat
from raydata_stats.operators.seekable_rng import SeekableRng
from raydata_stats.sources.parts import Part, share_by_count, share_by_size

_MOST_FOOTERS = 1024  # that every rank reads. So many files are even enough when dealt whole
_MOST_IN_A_FILE = 64  # more row groups are dealt in runs, since each part opens its file again
_THREADS = 16


@dataclass(frozen=True)
class Dealing:
    seed: int | None
    row_groups: tuple[Part, ...] | None
    """What is dealt, if not whole files."""

    def share(self, files: int, shard: Shard, entropy: tuple[int, ...]) -> list[Part]:
        """What a shard reads in the pass that has this entropy."""
        units = list(map(Part, range(files))) if self.row_groups is None else self.row_groups
        order = [units[index] for index in SeekableRng(entropy).permutation(0, len(units)).tolist()]
        return (share_by_count if self.row_groups is None else share_by_size)(order, shard)


def row_groups_of(
    format: Format, paths: Sequence[str], storage_options: Mapping[str, Any] | None
) -> tuple[Part, ...] | None:
    """None unless these are Parquet files, and few enough."""
    if not isinstance(format, ParquetFormat) or len(paths) > _MOST_FOOTERS:
        return None

    def parts(index: int) -> list[Part]:
        try:
            sizes = format.group_sizes(File(paths[index], storage_options))
        except DataLossError:  # one rank is to read the file, and get this error in its place
            sizes = [1]
        bounds = [0, *accumulate(filter(None, sizes))]
        cuts = sorted({*bounds[:: max(-((1 - len(bounds)) // _MOST_IN_A_FILE), 1)], bounds[-1]})
        return [Part(index, (range(*each),)) for each in pairwise(cuts)]

    with ThreadPoolExecutor(_THREADS) as pool:
        return tuple(part for of_file in pool.map(parts, range(len(paths))) for part in of_file)
