"""How much more memory this process and its actors may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By the controllers in a line of /proc/self/cgroup, which version 2 leaves empty: the files of the limit and
# of the use, and the entry of memory.stat for cached files, which count as used until the room is needed.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_memory(root: Path = Path("/")) -> int:
    """In bytes. The limit of a container or of a Slurm job counts."""
    machine = psutil.virtual_memory()
    rooms = [machine.available]
    for folder, (limit_file, use_file, cached) in _control_groups(root):
        with suppress(OSError, ValueError, KeyError):  # a group without a limit has no file, or says "max"
            if (limit := int((folder / limit_file).read_text())) < machine.total:
                entries = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(limit - int((folder / use_file).read_text()) + int(entries[cached]))
    return int(max(min(rooms), 1))


def _control_groups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's, and those that they lie in. A container may show its own as the outermost."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _NAMES:
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controllers / group, _NAMES[controllers]
