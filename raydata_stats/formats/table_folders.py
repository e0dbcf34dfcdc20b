"""Recognizing the folder of a Delta, Hudi or Iceberg table.

Such a folder keeps the Parquet files of deleted and replaced rows. Only the table's log says which are live.
"""

import os
import re

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.locations import is_url, shown

_DELTA, _HUDI, _ICEBERG = "_delta_log", ".hoodie", "metadata/*.metadata.json*"
_IN_A_LOG = re.compile(r"(.*?)(?:^|/)(?:(_delta_log|\.hoodie)/|metadata/[^/]*\.metadata\.json)")
_LIVE_FILES = {
    _DELTA: ("a Delta", "deltalake.DeltaTable(folder).file_uris()"),
    _HUDI: ("a Hudi", "spark.read.format('hudi').load(folder).inputFiles()"),
    _ICEBERG: ("an Iceberg", "[task.file.file_path for task in table.scan().plan_files()] from pyiceberg"),
}


def suspects(paths: list[str]) -> list[tuple[str, str]]:
    """Each folder above these files that may be a table's, with a glob for its log, shallowest first."""
    folders, found = set[str](), set[tuple[str, str]]()
    for path in paths:
        if not path.endswith(".parquet") or _DELTA in path:  # The log's own checkpoints may be read.
            continue
        while (folder := os.path.dirname(path)) not in folders and is_url(folder) == is_url(path):
            folders.add(path := folder)
            parent, name = os.path.split(folder)
            if "=" not in name:
                found |= {(folder, _DELTA), (folder, _HUDI)}
            if name == "data" and is_url(parent) == is_url(folder):
                found.add((parent, _ICEBERG))
    return sorted(found, key=lambda suspect: (suspect[0].count("/"), suspect))


def split(path: str) -> tuple[str, str] | None:
    """If the file is part of a table's log: the table's folder, and the glob for that log."""
    return (found[1], found[2] or _ICEBERG) if (found := _IN_A_LOG.match(path)) else None


def refusal(folder: str, marker: str) -> InvalidArgumentError:
    kind, live_files = _LIVE_FILES[marker]
    return InvalidArgumentError(
        f"{shown(folder)} is {kind} table, whose folder also holds rows that were deleted or replaced. "
        f"Pass a list of its live files, such as {live_files}. If the table records deletions beside its "
        "files (deletion vectors, delete files or merge-on-read logs), compact it first"
    )
