"""Lists the pictures under a folder, on a disk or in a bucket, and the files that aren't any."""

import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from etils import epath

from cil_jax._errors import InputError, some_of
from cil_jax._storage import fileio

PICTURE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|hei[cf]|hif|avif|bmp|gif|tiff?|p[pg]m)$", re.I
)
_SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.S)
_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "system volume information"}
_CLUTTER |= {"thumbs.db", "desktop.ini"}
_log = logging.getLogger(__name__)


class Listing(NamedTuple):
    """Paths are relative, and a folder's ends in a slash."""

    pictures: dict[str, int]  # With their sizes.
    folders: list[str]
    others: list[str]


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int  # 0 for a pipe, a device or a dangling link.


def entries(folder: str) -> Iterator[Entry]:
    """What a folder holds, less dot-files and the clutter of operating systems."""
    found = _in_bucket(epath.Path(folder)) if fileio.is_remote(folder) else _on_disk(folder)
    return (one for one in found if one.name[0] != "." and one.name.lower() not in _CLUTTER)


def _in_bucket(folder: epath.Path) -> Iterator[Entry]:
    for name in fileio.names_in(folder):
        status = (folder / name).stat()
        yield Entry(name, status.is_directory, status.length)


def _on_disk(folder: str) -> Iterator[Entry]:
    try:
        for entry in os.scandir(folder):
            # A dangling link stays in the list, to be reported as a broken image.
            if entry.is_symlink() and not os.path.exists(entry.path):
                yield Entry(entry.name, False, 0)
            else:
                size = entry.stat().st_size if entry.is_file() else 0
                yield Entry(entry.name, entry.is_dir(), size)
    except OSError as error:
        shown = folder if len(folder) < 300 else f"{folder[:200]}..."
        raise InputError(f"Can't list '{shown}' ({error.strerror}). Fix or move it.") from error


def _starts_as_picture(path: str) -> bool:
    with suppress(OSError), epath.Path(path).open("rb") as file:
        return _SIGNATURES.match(file.read(16)) is not None
    return False


def walk(root: str) -> Listing:
    """Follows links, but not in circles. It doesn't recurse, so any depth will do.

    Nothing is cached: a folder's time can't vouch for its files, since `rsync` and `tar` set it.
    """
    found = Listing({}, [], [])
    local = not fileio.is_remote(root)
    # Each open folder's relative path and remaining entries, under its real path.
    inside: dict[str, tuple[str, Iterator[Entry]]] = {}

    def enter(relative: str, real: str) -> None:
        folder = f"{root}/{relative}"
        if local and os.path.islink(folder[:-1]):
            real = os.path.realpath(folder)
        if real not in inside:
            inside[real] = relative, iter(sorted(entries(folder)))
            found.folders.append(relative)

    enter("", os.path.realpath(root) if local else root)
    while inside:
        real, (relative, remaining) = next(reversed(inside.items()))
        for name, is_folder, size in remaining:
            path = relative + name
            if is_folder:
                enter(f"{path}/", f"{real}/{name}")
                break
            # Opening a pipe would wait for ever, and a pipe has no size.
            if PICTURE_NAME.search(name) or (size and _starts_as_picture(f"{root}/{path}")):
                found.pictures[path] = size
            else:
                found.others.append(path)
        else:
            del inside[real]
    return found


def report_passed_over(root: fileio.PathLike, names: Iterable[str]) -> None:
    types = Counter(posixpath.splitext(name)[1].lower() or "no extension" for name in names)
    if types:
        _log.warning(
            "Passed over %d file(s) in '%s' for their type: %s",
            types.total(),
            root,
            some_of(f"{kind} ({count})" for kind, count in types.most_common()),
        )
