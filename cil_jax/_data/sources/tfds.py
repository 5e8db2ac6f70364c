"""Indexes data sets that TFDS prepared as ArrayRecord, without TensorFlow or the network."""

import dataclasses
import io
import logging
from contextlib import suppress
from typing import Any

import numpy as np
from etils import epath

from cil_jax._data.sources.catalog import DEV, TEST, TRAIN, Catalog, class_name
from cil_jax._data.sources.packed.records import RecordFiles
from cil_jax._errors import InputError
from cil_jax._math import randomness
from cil_jax._storage import fileio

_SPLITS = {"train": TRAIN, "validation": DEV, "val": DEV, "test": TEST}
_log = logging.getLogger(__name__)


def how_to_build(name: str) -> str:
    return (
        f"run `tfds build {name} --file_format=array_record` once, after `pip install tensorflow "
        "apache-beam mlcroissant`"
    )


def find_prepared(root: epath.Path, name: str) -> epath.Path | None:
    """The newest version's folder, given it, its data set's folder, or TFDS's data directory."""
    if (root / "dataset_info.json").exists():
        return None if (root / "state.json").exists() else root  # The first is Hugging Face's.
    for folder in (root / name, root) if name else (root,):
        versions = [path.parent for path in folder.glob("*.*.*/dataset_info.json")]
        versions = [path for path in versions if path.name.replace(".", "").isdigit()]
        if versions:
            return max(versions, key=lambda path: tuple(map(int, path.name.split("."))))
    return None


def _features(record: bytes) -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature


@dataclasses.dataclass(frozen=True)
class TfdsImages:
    records: RecordFiles
    rows: np.ndarray

    def __call__(self, row: int) -> bytes:
        return _features(self.records(self.rows[row]))["image"].bytes_list.value[0]


def _scan(folder: epath.Path, records: RecordFiles) -> np.ndarray:
    """[records, 2] of label and size. It reads every image's bytes, so it is cached."""
    stamps = [(path, (s := epath.Path(path).stat()).length, s.mtime) for path in records.paths]
    name = f"tfds-{randomness.derive(stamps):x}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(fileio.cache_folder("indexes") / name, allow_pickle=False)
    _log.info("Indexing the labels of '%s', once", folder)
    scanned = np.array(
        [(_features(record)["label"].int64_list.value[0], len(record)) for record in records]
    )
    np.save(content := io.BytesIO(), scanned)
    with suppress(OSError):
        fileio.write_whole(fileio.cache_folder("indexes") / name, content.getvalue())
    return scanned


def open_tfds(folder: epath.Path) -> Catalog:
    import tensorflow_datasets as tfds

    info = tfds.builder_from_directory(folder).info
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(
            f"'{folder}' is not stored as ArrayRecord, so reading it needs TensorFlow. Move it "
            f"away, and {how_to_build(info.name)}."
        )
    if not {"image", "label"} <= set(info.features.keys()):
        raise InputError(f"'{folder}' lacks the features 'image' and 'label'. Give an image set.")
    used = [name for name in _SPLITS if name in info.splits]
    if info.name == "imagenet2012" and "test" in used:
        used.remove("test")  # It has no labels; this saves scanning it.
    splits = [info.splits[name] for name in used]
    records = RecordFiles(
        [str(folder / name) for split in splits for name in split.filenames],
        [count for split in splits for count in split.shard_lengths],
        fetches=fileio.is_remote(folder),
    )
    labels, sizes = _scan(folder, records).T
    declared = [class_name(name) for name in info.features["label"].names]
    classes = sorted(declared)
    relabel = np.array([classes.index(name) for name in declared], np.int32)
    names = [f"{split.name}/{i}" for split in splits for i in range(split.num_examples)]
    split_of = np.repeat([_SPLITS[name] for name in used], [s.num_examples for s in splits])
    rows = np.flatnonzero(labels >= 0)
    return Catalog(
        str(folder),
        classes,
        [names[row] for row in rows],
        relabel[labels[rows]],
        split_of[rows].astype(np.int8),
        sizes[rows],
        TfdsImages(records, rows),
    )
