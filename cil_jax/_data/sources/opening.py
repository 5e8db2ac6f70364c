"""Tells what kind of data set a path or a name is, and opens it."""

import os

import cv2
import numpy as np

from cil_jax._data.sources import folders, tfds
from cil_jax._data.sources.catalog import TEST, TRAIN, Catalog
from cil_jax._data.sources.labels import table_reader
from cil_jax._data.sources.packed import packed_index
from cil_jax._errors import InputError
from cil_jax._storage import fileio

_HOW_TO_PROVIDE = {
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


def open_data(path: fileio.PathLike, name: str = "") -> Catalog:
    """Opens a folder, table, packed set or TFDS directory; without a path, the set `name`."""
    if not path:
        return _open_by_name(name)
    root = fileio.resolve(path)
    if not root.is_dir():
        if root.exists() and root.suffix.lower() in (*table_reader.SUFFIXES, ".txt"):
            return folders.open_table(root)
        problem = "is a file, and not a .csv one" if root.exists() else "doesn't exist"
        raise InputError(
            f"The data '{path}' {problem}. Give a folder of class folders, one with train/ and "
            "val/, a CSV table of paths and labels, a packed set or a TFDS directory."
        )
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
