"""Tells what kind of data set a path or a name is, and opens it."""

import fnmatch
import logging
import os
import re

import cv2
import numpy as np
from etils import epath

from cil_jax._data.sources import cifar, folders, hugging_face, tfds
from cil_jax._data.sources.catalog import TEST, TRAIN, Catalog
from cil_jax._data.sources.labels import cub_lists, exports, table_reader
from cil_jax._data.sources.packed import packed_index
from cil_jax._errors import InputError
from cil_jax._storage import fileio

_TABLE_SUFFIXES = (*table_reader.SUFFIXES, *exports.SUFFIXES, ".txt")
_CIFAR = (
    "Download cifar-%d-binary.tar.gz from https://www.cs.toronto.edu/~kriz/cifar.html and give it "
    "as --config.data.path, or {build}."
)
_HOW_TO_PROVIDE = {
    "cifar10": _CIFAR % 10,
    "cifar100": _CIFAR % 100,
    "cub200": (
        "Unpack CUB_200_2011.tgz from https://data.caltech.edu/records/65de6-vp158, and give its "
        "folder as --config.data.path."
    ),
    "imagenet_r": (
        "Unpack imagenet-r.tar from https://github.com/hendrycks/imagenet-r, and give its folder "
        "as --config.data.path."
    ),
    "imagenet2012": (
        "Download ILSVRC 2012 from image-net.org, then either pass --config.data.path=FOLDER, "
        "where FOLDER holds train/<WordNet id>/ and val/, or put ILSVRC2012_img_train.tar and "
        "ILSVRC2012_img_val.tar in {root}/downloads/manual and {build}."
    ),
    "": (
        "Pass --config.data.path=FOLDER, where FOLDER holds train/<class>/ and test/<class>/, or "
        "{build}."
    ),
}
_log = logging.getLogger(__name__)


def _digits() -> Catalog:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    files = [cv2.imencode(".bmp", image)[1].tobytes() for image in pixels]
    rows = np.arange(len(files))
    return Catalog(
        "digits",
        [str(digit) for digit in range(10)],
        [f"{label}/{row}" for row, label in enumerate(digits.target)],
        digits.target.astype(np.int32),
        np.where(rows % 3 == 0, TEST, TRAIN).astype(np.int8),
        np.array([len(file) for file in files]),
        files.__getitem__,
    )


def _warn_of_other_splits(table: epath.Path) -> None:
    """Alone, a training list has some of its own images held out, which no paper does."""
    pattern = re.sub("train", "*", table.name, count=1, flags=re.I)
    if pattern != table.name and len(fnmatch.filter(fileio.names_in(table.parent), pattern)) > 1:
        _log.warning(
            "Reading '%s' alone. To take the splits from the files beside it, give '%s', in quotes",
            table,
            table.parent / pattern,
        )


def _open_files(given: fileio.PathLike, path: epath.Path) -> Catalog:
    """One file, or those of one folder that a wildcard matches."""
    folder = path.parent
    names = [path.name] if path.exists() else []
    if not names and "*" in path.name and folder.is_dir():
        names = fnmatch.filter(fileio.names_in(folder), path.name)
    if path.exists() and path.name.lower().endswith(cifar.ARCHIVE_SUFFIXES):
        return cifar.open_cifar(path)
    if names and path.suffix in hugging_face.SUFFIXES and path.name != "metadata.parquet":
        return hugging_face.open_files(folder, names)
    if names and path.suffix.lower() in _TABLE_SUFFIXES:
        catalog = folders.open_tables(folder, names)
        if path.exists() and (catalog.splits == TRAIN).all():
            _warn_of_other_splits(path)
        return catalog
    problem = "is a file, and not a table" if names else "doesn't exist"
    raise InputError(
        f"The data '{given}' {problem}. Give a folder of class folders, one with train/ and "
        "val/, a CSV table of paths and labels, a packed set or a TFDS directory."
    )


def open_data(path: fileio.PathLike, name: str = "") -> Catalog:
    """Opens any layout of `docs/data.md`; without a path, the set `name`."""
    if not path:
        return _open_by_name(name)
    root = fileio.resolve(path)
    if not root.is_dir():
        return _open_files(path, root)
    if cifar.holds_cifar(root):
        return cifar.open_cifar(root)
    if with_lists := cub_lists.root_of(root):
        return folders.open_cub(with_lists)
    if (root / packed_index.INDEX).exists() or (root / packed_index.PLAN).exists():
        return packed_index.open_packed(root)
    prepared = tfds.find_prepared(root, name)
    return tfds.open_tfds(prepared) if prepared else folders.open_folder(root)


def _open_by_name(name: str) -> Catalog:
    if name == "digits":
        return _digits()
    if not name:
        raise InputError("data.path is ''. Pass --config.data.path=FOLDER with your class folders.")
    root = fileio.resolve(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    prepared = tfds.find_prepared(root / name, "") if (root / name).exists() else None
    if prepared is None:
        build = tfds.how_to_build(name)
        advice = _HOW_TO_PROVIDE.get(name, _HOW_TO_PROVIDE[""]).format(root=root, build=build)
        raise InputError(
            f"The data set {name!r} is not in '{root}'. {advice} To try cil-jax with no "
            "download, use --config=quickstart."
        )
    return tfds.open_tfds(prepared)
