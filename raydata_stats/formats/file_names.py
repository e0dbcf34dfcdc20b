"""Which names in a folder are data, and what the listings of local and remote folders share."""

import glob
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from raydata_stats.locations import shown, split_url

# What Spark, Hadoop and their kin leave beside the data, and what a writer did not finish.
MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_[^/.]*|\.[^/]*\.crc|[^/]*_\$folder\$)$"
    r"|(^|/)_(temporary|delta_log|spark_metadata)/|\.partial$"
)
# What a folder does not stand for, besides the markers.
_HIDDEN = re.compile(
    r"(^|/)(\.|_+(success|metadata|manifest|schema|logs|te?mp|(\w+_)?staging|checkpoints?|pycache__)(\.|/|$))",
    re.IGNORECASE,
)
_UNDERSCORED = re.compile(r"(^|/)_[^/=]*(/|$)")


class Entry(NamedTuple):
    below: str
    is_folder: bool


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.search(name) or MARKER.search(name))


def data_files(names: Iterable[str]) -> list[str]:
    """The files that a folder stands for.

    A name that starts with `_` may be a tool's note or a random id. It is taken for a note if the folder's
    other files all have other extensions.
    """
    extensions = {name: os.path.splitext(name)[1].lower() for name in names if not is_hidden(name)}
    usual = {extension for name, extension in extensions.items() if not _UNDERSCORED.search(name)}
    return [name for name, extension in extensions.items() if extension in usual or not usual]


def is_glob(pattern: str) -> bool:
    return glob.has_magic(shown(split_url(pattern)[1]))


def path_parts(path: str) -> list[str]:
    return [name for name in path.split("/") if name]
