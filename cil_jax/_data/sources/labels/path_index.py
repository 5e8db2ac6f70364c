"""Finds the file that a cell of a table means."""

import collections
import os
import posixpath
import re
import stat
import urllib.parse
from contextlib import suppress

from etils import epath

from cil_jax._data.sources import listing
from cil_jax._data.sources.catalog import class_name
from cil_jax._storage import fileio

_ABSOLUTE = re.compile(r"([a-z][a-z0-9]*:)?/", re.I)  # Also with a drive, or as a URL.
_LOCAL_FILES = "/data/local-files/?d="  # How Label Studio names the files of its own disk.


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
        self._indexes: dict[tuple[int, bool], dict[str, list[str]]] = {}

    def _pictures(self) -> dict[str, int]:
        if self._listed is None:
            self._listed = listing.walk(str(self.root)).pictures
            self.sizes |= self._listed
        return self._listed

    def _by_ending(self, parts: int, has_extension: bool) -> dict[str, list[str]]:
        """The pictures by the last `parts` of their folded paths, or by the whole for 0."""
        if (parts, has_extension) not in self._indexes:
            index = collections.defaultdict(list)
            for name in self._pictures():
                path = folded(name) if has_extension else listing.PICTURE_NAME.sub("", folded(name))
                if path.count("/") + 1 >= parts:
                    index["/".join(path.split("/")[-parts:])].append(name)
            self._indexes[parts, has_extension] = dict(index)
        return self._indexes[parts, has_extension]

    def exactly(self, cell: str, folder: str) -> list[str]:
        """The file at this path from `folder`, or else from the root, if there is one."""
        path = cell.replace("\\", "/").removeprefix(self._prefix)
        for start in (folder, ""):
            name = posixpath.normpath(posixpath.join(start, path))
            if name in self.sizes or (self._is_remote and name in self._pictures()):
                return [name]
            with suppress(OSError, ValueError):
                status = os.stat(posixpath.join(self._prefix, name))
                if not stat.S_ISDIR(status.st_mode):
                    self.sizes[name] = status.st_size
                    return [name]
        return []

    def _fitting(self, cell: str) -> list[str]:
        wanted = folded(cell)
        parts = wanted.split("/")
        has_extension = listing.PICTURE_NAME.search(cell) is not None
        if parts[-1] not in self._by_ending(1, has_extension):
            return []
        found = list(self._by_ending(len(parts), has_extension).get(wanted, []))
        # What may precede a name: any folder of another machine, or else the root's own.
        for start in range(1, len(parts)):
            if _ABSOLUTE.match(wanted) or parts[start - 1] == folded(self.root.name):
                found += self._by_ending(0, has_extension).get("/".join(parts[start:]), [])
        return found

    def loosely(self, cell: str, folder: str) -> list[str]:
        """The files that it may mean, if it lacks its folders or extension, or they have moved."""
        if found := self.exactly(cell, folder):
            return found
        found = self._fitting(cell)
        if not found and ("%" in cell or _LOCAL_FILES in cell):
            found = self._fitting(urllib.parse.unquote(cell.replace(_LOCAL_FILES, "/")))
        return [name for name in found if name.startswith(folder)] or found
