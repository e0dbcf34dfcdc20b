"""One type for each CSV column, where a function makes a dataset of each file."""

import os
from dataclasses import dataclass, field

import numpy as np

from raydata_stats.engine.node import Node
from raydata_stats.formats.csv.reader import CsvFormat, sampled
from raydata_stats.locations import absolute
from raydata_stats.sources.files import Files


def listed_paths(node: Node) -> list[str]:
    """Some of the paths of a dataset such as `list_files` makes, if they are known without running it."""
    while len(node.inputs) == 1 and not node.runs_users_code:
        (node,) = node.inputs
    paths = getattr(node, "tensors", None)
    if not isinstance(paths, np.ndarray) or paths.ndim != 1:
        return []
    return [absolute(path) for path in sampled(paths) if isinstance(path, str | bytes) and path]


@dataclass
class CsvTypes:
    paths: list[str]
    _typed: dict[tuple[str, str], CsvFormat] = field(default_factory=dict)

    def give_to(self, inner: Node) -> None:
        """Has the CSV readers of an inner dataset use the types of those `paths` with their extension.

        A column that those files do not show gets its type from the first file that is read.
        """
        for node in inner.walk() if inner.inputs else (inner,):
            if isinstance(node, Files) and isinstance(format := node.format, CsvFormat) and node.paths:
                extension = _extension(node.paths[0])
                if (key := (format.identity, extension)) not in self._typed:
                    like = [path for path in self.paths if _extension(path) == extension]
                    self._typed[key] = format.typed_by(like, node.storage_options)
                format.take_types(self._typed[key])


def _extension(path: str) -> str:
    return os.path.splitext(path.partition("?")[0])[1]
