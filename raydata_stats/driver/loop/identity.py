"""Knowing a loader again in a later epoch, even if the script has built it anew."""

import linecache
import os
import re
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Site = tuple[tuple[str, str, int], ...]
"""The path, function and line of each of the user's frames, the innermost first."""

_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?=(?!=)")


@dataclass(frozen=True)
class Identity:
    holder: Callable[[], Any]
    """A weak reference to the object that the script iterates over."""
    data: Callable[[], Any]
    """A weak reference to the dataset or source that the holder reads."""
    site: Site
    settings: object
    cell: object
    """The code of the module or notebook cell that was running. A cell that runs again has new code."""

    @classmethod
    def of(cls, holder: Any, data: Any, site: Site, settings: object) -> "Identity":
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return cls(reference(holder), reference(data), site, settings, frame and frame.f_code)

    def is_same(self, later: "Identity") -> bool:
        return self.holder() is later.holder() is not None and self.settings == later.settings

    def is_built_alike(self, later: "Identity") -> bool:
        return self.cell is later.cell and (self.site, self.settings) == (later.site, later.settings)

    def described(self) -> dict[str, Any]:
        """The site, and the variables that are assigned there, as fields of `RunStats`."""
        assignments = (_ASSIGNMENT.match(linecache.getline(path, line)) for path, _, line in self.site)
        return {"site": locations(self.site), "variables": " ".join(each[1] for each in assignments if each)}


def locations(site: Site) -> list[str]:
    return [f"{os.path.basename(path)}:{line}" for path, _, line in site]


def reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:  # such as a list
        return lambda: None
