"""Indexes the pictures under a folder, whatever its layout, as one class with no name."""

import logging

import numpy as np

from cil_jax._data.sources import folders, listing
from cil_jax._data.sources.catalog import TRAIN, Catalog
from cil_jax._data.sources.split_names import SPLITS
from cil_jax._errors import InputError
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def open_unlabelled(path: fileio.PathLike) -> Catalog:
    """Pictures under `test/` or `val/` keep that split."""
    root = fileio.resolve(path)
    if not path or not root.is_dir():
        raise InputError(f"'{path}' is not a folder. Give a folder of photos.")
    found = listing.walk(str(root))
    listing.report_passed_over(root, found.others)
    names = list(found.pictures)
    tops = (name.partition("/")[0].lower() for name in names)
    splits = np.array([SPLITS.get(top, TRAIN) for top in tops], np.int8)
    if TRAIN not in splits:
        raise InputError(f"'{path}' holds no images to learn from. Give a folder of photos.")
    if held_out := int((splits != TRAIN).sum()):
        _log.warning("Leaving out the %d images of the held-out splits of '%s'", held_out, root)
    sizes = np.array(list(found.pictures.values()), np.int64)
    empty = frozenset(name for name in names if not found.pictures[name])
    read = folders.FileReader(f"{root}/", names, empty)
    return Catalog(
        str(root), ["images"], names, np.zeros(len(names), np.int32), splits, sizes, read
    )
