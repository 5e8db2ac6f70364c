"""Indexes image folders as people have them."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from etils import epath

from cil_jax._data.catalog import DEV, TEST, TRAIN, Catalog, class_name
from cil_jax._data.decoding import BrokenImage
from cil_jax._data.label_files import labels_of_flat_folder
from cil_jax._errors import InputError, some_of
from cil_jax._math import randomness
from cil_jax._storage import fileio

_EXTENSIONS = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|hei[cf]|hif|avif|bmp|gif|tiff?|p[pg]m)$", re.I
)
_SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.S)
_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "system volume information"}
_SPLITS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), DEV
)
_CACHED_FROM = 20_000  # Files. A smaller set is listed afresh, which also notices edited files.
Listing = tuple[dict[str, int], dict[str, int]]  # File sizes and folder times, by relative path.
_log = logging.getLogger(__name__)


def _entries(folder: str) -> Iterator[tuple[str, bool, int]]:
    """(name, is a folder, size) of each visible entry."""
    if fileio.is_remote(folder):
        for path in epath.Path(folder).iterdir():
            status = path.stat()
            yield path.name, status.is_directory, status.length
        return
    try:
        for entry in os.scandir(folder):
            # A dangling link stays in the list, to be reported as a broken image.
            exists = not entry.is_symlink() or os.path.exists(entry.path)
            yield entry.name, entry.is_dir(), entry.stat().st_size if exists else 0
    except OSError as error:
        raise InputError(f"Can't list '{folder}' ({error.strerror}). Fix or move it.") from error


def _is_image(path: str) -> bool:
    if _EXTENSIONS.search(path):
        return True
    with suppress(OSError), epath.Path(path).open("rb") as file:
        return _SIGNATURES.match(file.read(16)) is not None
    return False


def list_images(root: str) -> Listing:
    """Walks a folder, through links, leaving out dot-files, system clutter and non-images."""
    files = {}
    folders = {}
    local = not fileio.is_remote(root)

    def walk(relative: str, ancestors: frozenset[str]) -> None:
        folder = f"{root}/{relative}"
        real = os.path.realpath(folder) if local else folder
        if real in ancestors:
            return
        folders[relative] = os.stat(folder).st_mtime_ns if local else 0
        for name, is_folder, size in sorted(_entries(folder)):
            if name.startswith(".") or name.lower() in _CLUTTER:
                continue
            if is_folder:
                walk(f"{relative}{name}/", ancestors | {real})
            elif _is_image(folder + name):
                files[relative + name] = size

    walk("", frozenset())
    return files, folders


def _cached_listing(root: str) -> Listing:
    if fileio.is_remote(root):  # An object store has no folder times to check a cache against.
        return list_images(root)
    name = f"folder-{randomness.derive(root):x}.json"
    with suppress(OSError, ValueError):
        files, folders = json.loads((fileio.cache_folder("indexes") / name).read_bytes())
        if all(os.stat(f"{root}/{folder}").st_mtime_ns == t for folder, t in folders.items()):
            return files, folders
    listing = list_images(root)
    if len(listing[0]) >= _CACHED_FROM:
        with suppress(OSError):
            fileio.write_whole(fileio.cache_folder("indexes") / name, json.dumps(listing))
    return listing


@dataclasses.dataclass(frozen=True)
class FileReader:
    prefix: str
    names: list[str]
    dangling: frozenset[str]  # With the empty files, which are broken too.

    def __call__(self, row: int) -> bytes:
        path = self.prefix + self.names[row]
        if fileio.is_remote(path):
            return epath.Path(path).read_bytes()
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            # An image that was there when the folder was listed is storage's fault, if it is gone.
            if isinstance(error, PermissionError) or self.names[row] in self.dangling:
                raise BrokenImage(error.strerror) from error
            raise


def open_folder(root: epath.Path) -> Catalog:
    """Indexes `train/<class>/` with `val/` or `test/`, or a plain folder of class folders."""
    files, folders = _cached_listing(str(root))
    tops = [folder[:-1] for folder in folders if folder.count("/") == 1]
    split_of = {top: _SPLITS[top.lower()] for top in tops if top.lower() in _SPLITS}
    # "train" can be a class too: it is a split only when it holds folders and no images.
    loose = {name.rpartition("/")[0] for name in files}
    has_splits = any(s == TRAIN and top not in loose for top, s in split_of.items()) or any(
        split == TRAIN and len(tops) == len(split_of) > 1 for split in split_of.values()
    )
    if not has_splits and len(tops) == len(split_of) and not loose & split_of.keys():
        has_splits = bool(tops)
    prefixes = {f"{top}/": split for top, split in split_of.items()} if has_splits else {"": TRAIN}
    _account_for_outsiders(root, files, prefixes)
    classes = set[str]()
    rows = []
    for prefix, split in prefixes.items():
        inside = [name for name in files if name.startswith(prefix)]
        depth = prefix.count("/")
        nested = {name: name.split("/")[depth] for name in inside if name.count("/") > depth}
        if inside and not nested and split == DEV:
            nested = labels_of_flat_folder(root, inside, _training_classes(folders, prefixes))
        elif len(inside) > len(nested) and (nested or split != TEST):  # ImageNet's test/ is flat.
            raise InputError(
                f"'{root}' has images outside any class folder: "
                f"{some_of([name for name in inside if name not in nested], 3)}. Move each into "
                "a folder named for its class."
            )
        rows += [(name, class_name(label), split) for name, label in nested.items()]
        classes |= _classes_under(folders, prefix)
    if not rows:
        raise InputError(
            f"'{root}' holds no images. Give a folder of class folders, or one with "
            "train/<class>/ and val/<class>/."
        )
    ordered = sorted(classes | {label for _, label, _ in rows})
    index = {name: i for i, name in enumerate(ordered)}
    names = [row[0] for row in rows]
    labels = np.array([index[row[1]] for row in rows], np.int32)
    splits = np.array([row[2] for row in rows], np.int8)
    sizes = np.array([files[name] for name in names], np.int64)
    read = FileReader(f"{root}/", names, frozenset(name for name in names if not files[name]))
    return Catalog(str(root), ordered, names, labels, splits, sizes, read)


def _account_for_outsiders(root: epath.Path, files: Iterable[str], splits: dict[str, int]) -> None:
    """Names the images beside the splits. Beside `train/` alone, they are probably classes."""
    prefixes = tuple(splits)
    places = sorted({name.partition("/")[0] for name in files if not name.startswith(prefixes)})
    if places and set(splits.values()) == {TRAIN}:
        raise InputError(
            f"'{root}' has images in {some_of(places)}, beside the split {prefixes[0]!r}. Move "
            "every class folder into the split. If it is itself a class, do the same with it."
        )
    if places:
        _log.warning("Leaving out the images beside the splits of '%s': %s", root, some_of(places))


def _classes_under(folders: dict[str, int], prefix: str) -> set[str]:
    below = (folder[len(prefix) :] for folder in folders if folder.startswith(prefix))
    return {class_name(folder[:-1]) for folder in below if folder.count("/") == 1}


def _training_classes(folders: dict[str, int], prefixes: dict[str, int]) -> list[str]:
    training = [prefix for prefix, split in prefixes.items() if split == TRAIN]
    return sorted(name for prefix in training for name in _classes_under(folders, prefix))
