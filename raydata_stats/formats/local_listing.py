"""Listing the files of a folder or a glob on this machine."""

import glob
import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

from raydata_stats.errors import NotFoundError
from raydata_stats.formats import table_folders
from raydata_stats.formats.file_names import Entry, data_files, is_hidden, path_parts
from raydata_stats.locations import shown


class LocalListing:
    """A pattern on this machine. Its root is the deepest directory that exists as written.

    It globs as a shell does, but finds a file only once, however many links lead to the file's folder.
    """

    def __init__(self, pattern: str) -> None:
        self._root, self._parts = pattern, list[str]()
        while not os.path.isdir(self._root):
            self._root, part = os.path.split(self._root)
            if not part:  # a drive that is not there
                raise NotFoundError(f"{shown(pattern)} does not exist")
            self._parts.insert(0, part)
        self._real = cache(lambda below: os.path.realpath(self.path(below)))

    def kind(self) -> str | None:
        return None if self._parts else "directory"

    def path(self, below: str) -> str:
        return os.path.join(self._root, *below.split("/"))

    def size(self, below: str) -> int:
        return os.path.getsize(self.path(below))

    def glob(self) -> list[Entry]:
        *parents, last = [*self._parts, "*"] if self._parts[-1] == "**" else self._parts
        folders = [""]
        for part in parents:
            if part == "**":
                folders = [folder for folder, _ in self._tree(folders, lambda name: "/." in f"/{name}")]
            else:
                folders = [f"{entry.below}/" for entry in self._matching(folders, part) if entry.is_folder]
        by_real_path = {
            self._real(folder): folder for folder in sorted(folders, key=self._rank, reverse=True)
        }
        return self._matching(by_real_path.values(), last)

    def walk(self, *folders: str) -> list[str]:
        """The files below these folders, but for links to others of them."""
        starts = [folder and f"{folder}/" for folder in folders]
        files = {
            folder + entry.name: entry.is_symlink()
            for folder, entries in self._tree(starts, is_hidden, strict=True)
            for entry in entries
        }
        if not any(files.values()):
            return list(files)
        parts = (name.rpartition("/") for name in data_files(files) if not files[name])
        plain = {os.path.join(self._real(folder), name) for folder, _, name in parts}
        return [name for name, is_link in files.items() if not is_link or self._real(name) not in plain]

    def refuse_tables(self, paths: list[str]) -> None:
        one_of_each = {os.path.dirname(path): path for path in paths if path.endswith(".parquet")}
        behind_links = [
            os.path.join(os.path.realpath(folder), os.path.basename(path))
            for folder, path in one_of_each.items()
        ]
        for folder, marker in table_folders.suspects([*paths, *behind_links]):
            if glob.glob(marker, root_dir=folder):
                raise table_folders.refusal(folder, marker)

    def _matching(self, folders: Iterable[str], part: str) -> list[Entry]:
        names = [folder + name for folder in folders for name in glob.glob(part, root_dir=self.path(folder))]
        return [Entry(name, os.path.isdir(self.path(name))) for name in names]

    def _rank(self, folder: str) -> tuple[bool, str]:
        """Of several names for one folder, the name without links comes first."""
        return self._real(folder) != os.path.join(self._real(""), *path_parts(folder)), folder

    def _tree(
        self, starts: list[str], is_skipped: Callable[[str], bool], strict: bool = False
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        """Each folder from `starts` down, once, with its files. Unless `strict`, unreadable ones are left."""
        waiting, seen = [self._rank(folder) for folder in starts], set[str]()
        heapq.heapify(waiting)
        while waiting:
            _, folder = heapq.heappop(waiting)
            real = os.path.join(self._real(folder), "")
            leads_up = folder and os.path.join(self._real(""), "").startswith(real)
            if real in seen or leads_up:
                continue
            seen.add(real)
            with suppress(*([] if strict else [OSError])), os.scandir(self.path(folder)) as listing:
                files = []
                for entry in listing:
                    if not os.path.isdir(entry.path) if entry.is_symlink() else not entry.is_dir():
                        files.append(entry)
                    elif not is_skipped(f"{entry.name}/"):
                        heapq.heappush(waiting, self._rank(f"{folder}{entry.name}/"))
                yield folder, files
