"""Indexes image files as people have them: in class folders, or listed in a table."""

import dataclasses
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from etils import epath

from cil_jax._data.images.decoding import BrokenImage
from cil_jax._data.sources import hugging_face, listing
from cil_jax._data.sources.catalog import DEV, TEST, TRAIN, Catalog, class_name
from cil_jax._data.sources.labels import cub_lists, exports, flat_labels, table_reader, table_sets
from cil_jax._data.sources.labels.image_tables import read_table
from cil_jax._data.sources.labels.path_index import Locator
from cil_jax._data.sources.listing import Listing
from cil_jax._data.sources.retrying import read_file
from cil_jax._data.sources.split_names import SPLITS, are_splits, split_named_by
from cil_jax._errors import InputError, some_of
from cil_jax._storage import fileio

_NO_CLASS = re.compile(r"(jpeg)?(images?|imgs?|photos|pictures|pics|files|data)", re.I)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # As in an `imagefolder`.
_Row = tuple[str, str, int]  # A picture's name, class and split.
_log = logging.getLogger(__name__)


def list_images(root: str) -> Listing:
    """Walks a folder, and says how many files it passes over."""
    found = listing.walk(root)
    listing.report_passed_over(root, found.others)
    return found


def files_at(given: str) -> list[str]:
    """The file that a user named, or the pictures in the folder."""
    path = fileio.resolve(given)
    if not given or not path.exists():
        raise InputError(f"{given!r} doesn't exist. Give an image file, or a folder of them.")
    if not path.is_dir():
        return [given]
    names = list_images(str(path)).pictures
    if not names:
        raise InputError(f"{given!r} holds no images. Give an image file, or a folder of them.")
    return [os.path.join(given, name) for name in names]


def read_picture(path: fileio.PathLike) -> bytes:
    """The bytes of a file that a user named, or BrokenImage. It never waits on a named pipe."""
    try:
        return read_file(str(fileio.resolve(path)))
    except OSError as error:
        raise BrokenImage(error.strerror or str(error)) from error


@dataclasses.dataclass(frozen=True)
class FileReader:
    prefix: str
    names: list[str]
    dangling: frozenset[str]  # With the empty files, which are broken too.

    def __call__(self, row: int) -> bytes:
        name = self.names[row]
        try:
            return read_file(name if name[0] == "/" else self.prefix + name)
        except OSError as error:
            # An image that was there when the folder was listed is storage's fault, if it is gone.
            lasting = isinstance(error, PermissionError) or name in self.dangling
            if lasting and not fileio.is_remote(self.prefix):
                raise BrokenImage(error.strerror) from error
            raise


def _catalog(
    root: epath.Path, rows: Sequence[_Row], files: Mapping[str, int], classes: Iterable[str] = ()
) -> Catalog:
    ordered = sorted({*classes, *(label for _, label, _ in rows)})
    index = {name: i for i, name in enumerate(ordered)}
    names = [row[0] for row in rows]
    labels = np.array([index[row[1]] for row in rows], np.int32)
    splits = np.array([row[2] for row in rows], np.int8)
    sizes = np.array([files[name] for name in names], np.int64)
    read = FileReader(f"{root}/", names, frozenset(name for name in names if not files[name]))
    return Catalog(str(root), ordered, names, labels, splits, sizes, read)


def open_tables(root: epath.Path, names: Sequence[str]) -> Catalog:
    """Indexes the pictures that some tables in `root` list. Several are the splits."""
    locator = Locator(root)
    rows = table_sets.labelled_files(root, {name: read_table(locator, name) for name in names})
    return _catalog(root, rows, locator.sizes)


def open_cub(root: epath.Path) -> Catalog:
    rows = cub_lists.labelled_files(root)
    listed = listing.walk(str(root / cub_lists.IMAGES)).pictures
    sizes = {f"{cub_lists.IMAGES}/{name}": size for name, size in listed.items()}
    if missing := [name for name, _, _ in rows if name not in sizes]:
        raise InputError(
            f"In '{root}', {len(missing)} listed picture(s) don't exist: {some_of(missing, 3)}. "
            "Unpack the archive again."
        )
    _log.info("The classes and splits are those of the lists in '%s'", root)
    return _catalog(root, rows, sizes)


@dataclasses.dataclass(frozen=True)
class _Part:
    """One split's folder, or the root if there are no splits."""

    prefix: str
    split: int
    pictures: list[str]
    classes: set[str]  # With the empty ones.
    by_folder: dict[str, str]  # The class of each picture that has a class folder.

    @property
    def is_flat(self) -> bool:
        return bool(self.pictures) and not self.by_folder

    @property
    def only_holds_pictures(self) -> bool:
        """Whether its folders have only such names as `images` and `train_set`."""
        names = set(self.by_folder.values())
        return are_splits([name for name in names if not _NO_CLASS.fullmatch(name)])


def _subfolders(found: Listing, prefix: str) -> list[str]:
    below = (folder[len(prefix) : -1] for folder in found.folders if folder.startswith(prefix))
    return [name for name in below if name and "/" not in name]


def _name_splits(names: Iterable[str]) -> bool:
    """Whether some of them name a training split, and some another."""
    splits = set(map(split_named_by, names)) - {None}
    return TRAIN in splits and len(splits) > 1


def _renamed_splits(found: Listing, prefix: str, loose: set[str]) -> dict[str, int]:
    """Such as `training_set` and `test_set`, which are splits only if they hold class folders."""
    tops = _subfolders(found, prefix)
    named = {top: split for top in tops if (split := split_named_by(top)) is not None}
    if not _name_splits(named) or len(set(named.values())) < len(named):
        return {}
    if any(split == TRAIN and prefix + top in loose for top, split in named.items()):
        return {}
    classes, *others = (sorted(_subfolders(found, f"{prefix}{top}/")) for top in named)
    have_the_same_classes = len(named) == len(tops) and len(classes) > 1
    have_the_same_classes &= all(other == classes for other in others)
    if not are_splits(named) and not have_the_same_classes:
        return {}
    prefixes = {}
    for top, split in named.items():  # Unpacking an archive often leaves `train/train/`.
        is_doubled = _subfolders(found, f"{prefix}{top}/") == [top] and prefix + top not in loose
        prefixes[prefix + f"{top}/" * (1 + is_doubled)] = split
    return prefixes


def _split_prefixes(found: Listing) -> dict[str, int]:
    tops = _subfolders(found, "")
    loose = {name.rpartition("/")[0] for name in found.pictures}
    # The Hugging Face hub keeps an `imagefolder` under `data/`.
    is_nested = len(tops) == 1 and _NO_CLASS.fullmatch(tops[0]) and not loose & {"", tops[0]}
    if renamed := _renamed_splits(found, f"{tops[0]}/" if is_nested else "", loose):
        return renamed
    split_of = {top: SPLITS[top.lower()] for top in tops if top.lower() in SPLITS}
    # "train" can be a class too: it is a split only when it holds folders and no images.
    has_splits = any(s == TRAIN and top not in loose for top, s in split_of.items()) or any(
        split == TRAIN and len(tops) == len(split_of) > 1 for split in split_of.values()
    )
    if not has_splits and len(tops) == len(split_of) and not loose & split_of.keys():
        has_splits = bool(tops)
    return {f"{top}/": split for top, split in split_of.items()} if has_splits else {"": TRAIN}


def _part(found: Listing, prefix: str, split: int) -> _Part:
    inside = [name for name in found.pictures if name.startswith(prefix)]
    depth = prefix.count("/")
    by_folder = {n: class_name(n.split("/")[depth]) for n in inside if n.count("/") > depth}
    classes = set(map(class_name, _subfolders(found, prefix)))
    return _Part(prefix, split, inside, classes, by_folder)


def _training_classes(parts: Sequence[_Part]) -> list[str]:
    return sorted({name for part in parts if part.split == TRAIN for name in part.classes})


def _parts(found: Listing) -> list[_Part]:
    parts = [_part(found, prefix, split) for prefix, split in _split_prefixes(found).items()]
    known = set(_training_classes(parts))
    return [
        # As Tiny ImageNet's val/images is.
        dataclasses.replace(part, classes=set(), by_folder={})
        if known and part.by_folder and part.only_holds_pictures and not part.classes & known
        else part
        for part in parts
    ]


def _may_be_table(name: str, classes: set[str]) -> bool:
    """Beside class folders, text and JSON files are usually about something else."""
    file = posixpath.basename(name.lower())
    if "submission" in name.lower():  # Kaggle's sample gives every test picture one label.
        return False
    if file in _METADATA:
        return name.count("/") <= 2
    if name.count("/") > 1:
        return False
    if file.endswith(exports.SUFFIXES):
        return len(classes) < 2 and class_name(posixpath.dirname(name)) not in classes
    if file.endswith(".txt"):
        return not classes and split_named_by(file) is not None
    return file.endswith(table_reader.SUFFIXES)


def _from_tables(root: epath.Path, found: Listing, parts: Sequence[_Part]) -> Catalog | None:
    named = [part for part in parts if not part.only_holds_pictures]
    by_folder = {name: label for part in named for name, label in part.by_folder.items()}
    taken = [path for part in parts if by_folder for path in _label_files(root, found, part)]
    classes = set(by_folder.values())
    names = [n for n in found.others if _may_be_table(n, classes) and root / n not in taken]
    if not names:
        return None
    locator = Locator(root, found.pictures)
    ruling = table_sets.ruling_tables(locator, names, by_folder)
    if not ruling:
        return None
    rows = table_sets.labelled_files(root, ruling)
    _log.info("The labels of '%s' are those in %s", root, some_of(ruling))
    listing.report_passed_over(root, (name for name in found.others if name not in ruling))
    if left := sorted(found.pictures.keys() - {name for name, _, _ in rows}):
        _log.warning("Leaving out %d picture(s) with no label: %s", len(left), some_of(left, 3))
    return _catalog(root, rows, locator.sizes)


def _label_files(root: epath.Path, found: Listing, part: _Part) -> list[epath.Path]:
    if part.is_flat and part.split == DEV:
        return flat_labels.label_files(root, part.prefix[:-1], found.others)
    return []


def _labels(root: epath.Path, found: Listing, part: _Part, classes: list[str]) -> dict[str, str]:
    if part.is_flat and part.split == DEV:
        files = _label_files(root, found, part)
        return flat_labels.labels_of_flat_folder(root / part.prefix, files, part.pictures, classes)
    if part.is_flat and part.split == TEST:  # As ImageNet's is.
        _log.warning("Leaving out '%s', which has no class folders", root / part.prefix)
    elif loose := [name for name in part.pictures if name not in part.by_folder]:
        raise InputError(
            f"'{root}' has images outside any class folder: {some_of(loose, 3)}. Move each into "
            "a folder named for its class, or add a CSV table of paths and labels."
        )
    return part.by_folder


def open_folder(root: epath.Path) -> Catalog:
    """Indexes class folders, `train/<class>/` with `val/` or `test/`, or a table's pictures."""
    found = listing.walk(str(root))
    stored = [name for name in found.others if name.endswith(hugging_face.SUFFIXES)]
    # `datasets` caches its own work beside a saved set's files.
    stored = [name for name in stored if not posixpath.basename(name).startswith("cache-")]
    stored = [name for name in stored if posixpath.basename(name) not in _METADATA]
    if stored and all("/" not in name for name in found.pictures):  # Its card may have a picture.
        return hugging_face.open_files(root, stored)
    parts = _parts(found)
    if from_tables := _from_tables(root, found, parts):
        return from_tables
    _refuse_splits_as_classes(root, found, parts[0])
    read = [path for part in parts for path in _label_files(root, found, part)]
    used = {str(path).removeprefix(f"{root}/") for path in read}
    listing.report_passed_over(root, (name for name in found.others if name not in used))
    _account_for_outsiders(root, found.pictures, parts)
    rows = [
        (name, label, part.split)
        for part in parts
        for name, label in _labels(root, found, part, _training_classes(parts)).items()
    ]
    if not rows:
        raise InputError(
            f"'{root}' holds no images. Give a folder of class folders, one with "
            "train/<class>/ and val/<class>/, or a CSV table of paths and labels."
        )
    _warn_if_too_high(root, parts[0])
    return _catalog(root, rows, found.pictures, (name for part in parts for name in part.classes))


def _account_for_outsiders(root: epath.Path, files: Iterable[str], parts: Sequence[_Part]) -> None:
    """Names the images beside the splits. Beside `train/` alone, they are probably classes."""
    prefixes = tuple(part.prefix for part in parts)
    places = sorted({name.partition("/")[0] for name in files if not name.startswith(prefixes)})
    if places and {part.split for part in parts} == {TRAIN}:
        raise InputError(
            f"'{root}' has images in {some_of(places)}, beside the split {prefixes[0]!r}. Move "
            "every class folder into the split. If it is itself a class, do the same with it."
        )
    if places:
        _log.warning("Leaving out the images beside the splits of '%s': %s", root, some_of(places))


def _refuse_splits_as_classes(root: epath.Path, found: Listing, part: _Part) -> None:
    names = set(part.by_folder.values())
    if _name_splits(names) and are_splits(names):
        raise InputError(
            f"In '{root / part.prefix}', {some_of(sorted(names))} are splits, and no classes. Sort "
            "their pictures into class folders, or add a CSV table of paths and labels."
        )
    if len(names) == 1:
        inner = part.prefix + min(part.by_folder).removeprefix(part.prefix).partition("/")[0]
        loose = {name.rpartition("/")[0] for name in found.pictures}
        if _renamed_splits(found, f"{inner}/", loose):
            raise InputError(f"'{root}' has its splits one level down. Give '{root / inner}'.")


def _warn_if_too_high(root: epath.Path, part: _Part) -> None:
    """Not refused, since a month may bring one class, whose folder may have others in it."""
    names = set(part.by_folder.values())
    if len(names) != 1:
        return
    folders = {posixpath.dirname(name) for name in part.by_folder}
    shared = posixpath.commonpath(list(folders))
    if len(folders) > 1:
        inner = sorted({posixpath.relpath(folder, shared).split("/")[0] for folder in folders})
        hint = f"If {some_of(inner, 4)} are the classes or the splits, give '{root / shared}'"
    elif part.only_holds_pictures:
        hint = "Sort its pictures into class folders, or add a CSV table of paths and labels"
    else:
        return
    _log.warning("'%s' has only the one class %s. %s", root / part.prefix, some_of(names), hint)
