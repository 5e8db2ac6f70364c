"""Finds the file that a cell of a table means."""

import collections
import functools
import os
import posixpath
import re
import stat
from contextlib import suppress

from etils import epath

from cil_jax._data.sources import listing
from cil_jax._data.sources.catalog import class_name
from cil_jax._storage import fileio

_ABSOLUTE = re.compile(r"([a-z]:)?/", re.I)


def folded(path: str) -> str:
    """One spelling for Windows' slashes, any letter case and either form of an accent."""
    return class_name(posixpath.normpath(path.replace("\\", "/"))).casefold()


def stem(path: str) -> str:
    return listing.PICTURE_NAME.sub("", posixpath.basename(folded(path)))


class Locator:
    """Names are relative to `root`. It is listed only if a path is not there as it is written."""

    def __init__(self, root: epath.Path, listed: dict[str, int] | None = None) -> None:
        self.root = root
        self.sizes = dict(listed or {})  # Of every file found so far.
        self._listed = listed
        self._prefix = f"{root}/"
        self._is_remote = fileio.is_remote(root)

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        if self._listed is None:
            self._listed = listing.walk(str(self.root)).pictures
            self.sizes |= self._listed
        names = collections.defaultdict(list)
        for name in self._listed:
            names[stem(name)].append(name)
        return dict(names)

    def exactly(self, cell: str, folder: str) -> list[str]:
        """The file at this path from `folder`, or else from the root, if there is one."""
        path = cell.replace("\\", "/").removeprefix(self._prefix)
        for start in (folder, ""):
            name = posixpath.normpath(posixpath.join(start, path))
            if name in self.sizes or (self._is_remote and name in self._namesakes(name)):
                return [name]
            with suppress(OSError, ValueError):
                status = os.stat(posixpath.join(self._prefix, name))
                if not stat.S_ISDIR(status.st_mode):
                    self.sizes[name] = status.st_size
                    return [name]
        return []

    def _namesakes(self, cell: str) -> list[str]:
        return self._by_stem.get(stem(cell), [])

    def loosely(self, cell: str, folder: str) -> list[str]:
        """The files that it may mean, if it lacks its folders or extension, or they have moved."""
        if found := self.exactly(cell, folder):
            return found
        wanted = folded(cell)
        # What may precede a name: any folder of another machine, or else the root's own.
        above = "" if _ABSOLUTE.match(wanted) else f"/{folded(self.root.name)}"

        def fits(name: str) -> bool:
            path = folded(name)
            path = path if listing.PICTURE_NAME.search(cell) else listing.PICTURE_NAME.sub("", path)
            return f"/{path}".endswith(f"/{wanted}") or f"/{wanted}".endswith(f"{above}/{path}")

        found = list(filter(fits, self._namesakes(cell)))
        return [name for name in found if name.startswith(folder)] or found
