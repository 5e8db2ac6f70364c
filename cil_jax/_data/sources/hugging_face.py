"""Reads image sets as the `datasets` library stores them: in Parquet files, or in Arrow files."""

import functools
import logging
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from cil_jax._data.sources import split_names
from cil_jax._data.sources.catalog import TRAIN, Catalog, class_name
from cil_jax._data.sources.retrying import read_file
from cil_jax._errors import InputError, some_of
from cil_jax._math import randomness
from cil_jax._storage import bounded_reading, fileio

SUFFIXES = (".parquet", ".arrow")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category")
_ROWS_AT_ONCE = 256
_FOOTER_BYTES = 1 << 16
_log = logging.getLogger(__name__)


def _unpacked(path: epath.Path) -> str:
    """A local Arrow file of the same rows, since Parquet can't give one row without its group."""
    import pyarrow.parquet

    if path.suffix == ".arrow" and not fileio.is_remote(path):
        return str(path)
    folder = fileio.cache_folder("parquet")
    status = path.stat()
    with path.open("rb") as file:
        file.seek(max(0, status.length - _FOOTER_BYTES))
        version = randomness.derive(status.length, status.mtime, file.read().hex())
        origin = f"{randomness.derive(str(path)):x}"
        copy = folder / f"{origin}-{version:x}.arrow"
        if copy.exists():
            return str(copy)
        for outdated in set(folder.glob(f"{origin}-*.arrow")) - {copy}:
            outdated.unlink(missing_ok=True)
        file.seek(0)
        if path.suffix == ".arrow":
            batches = pyarrow.ipc.open_stream(file)
            schema = batches.schema
        else:
            parquet = pyarrow.parquet.ParquetFile(file)
            batches, schema = parquet.iter_batches(_ROWS_AT_ONCE), parquet.schema_arrow
        _image_column(path, schema)
        _log.info("Unpacking '%s' into '%s', once", path, folder)
        with fileio.replacing(copy) as partial, pyarrow.ipc.new_stream(partial, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    return str(copy)


def _mapped(file: str) -> Any:
    """The file's table, which takes no memory of its own."""
    import pyarrow

    return pyarrow.ipc.open_stream(pyarrow.memory_map(file)).read_all()


def _image_column(path: epath.Path, schema: Any) -> str:
    def holds_images(kind: Any) -> bool:
        return {kind.field(i).name for i in range(kind.num_fields)} == {"bytes", "path"}

    found = [field.name for field in schema if holds_images(field.type)]
    if len(found) == 1 or "image" in found:
        return "image" if "image" in found else found[0]
    raise InputError(
        f"'{path}' has the columns {some_of(schema.names)}, and not just one of images. Give a "
        "data set with one `Image` feature, or name the one to read 'image'."
    )


def _labels(path: epath.Path, table: Any) -> list[str]:
    """Each row's class, or "" if it has none, as in a test split whose labels are secret."""
    stored = (table.schema.metadata or {}).get(b"huggingface", b"{}")
    features = bounded_reading.parse_json(stored).get("info", {}).get("features", {})
    named = [name for name in table.column_names if "names" in dict(features.get(name) or {})]
    columns = [name for name in _LABEL_COLUMNS if name in table.column_names][:1] or named
    if len(columns) != 1:
        raise InputError(
            f"'{path}' has the columns {some_of(table.column_names)}, and it is unclear which one "
            "holds the labels. Name that one 'label'."
        )
    values = table[columns[0]].to_pylist()
    if not set(map(type, values)) <= {int, str, type(None)}:
        raise InputError(f"In '{path}', {columns[0]!r} is not one name or whole number a row.")
    names = features[columns[0]]["names"] if columns[0] in named else None
    return [
        "" if value in (None, -1) else class_name(str(names[value] if names else value).strip())
        for value in values
    ]


class ArrowImages:
    """Random access to the images of Arrow files. A worker process maps them again."""

    def __init__(self, root: str, columns: Sequence[tuple[str, str]], places: np.ndarray) -> None:
        self._root = root
        self._columns = columns  # Each file, and its column of images.
        self._places = places  # [images, 2]: the file, and the row in it.

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ArrowImages, (self._root, self._columns, self._places)

    @functools.cached_property
    def _images(self) -> list[Any]:
        return [_mapped(file)[column] for file, column in self._columns]

    def __call__(self, row: int) -> bytes:
        file, place = self._places[row].tolist()
        image = self._images[file][place].as_py() or {}
        if image.get("bytes") is None and image.get("path"):
            return read_file(posixpath.join(self._root, image["path"]))
        return image.get("bytes") or b""


def _sizes(root: epath.Path, path: epath.Path, images: Any) -> list[int]:
    """`to_parquet` stores only the path of an image that came from a file."""
    import pyarrow.compute

    lengths = pyarrow.compute.binary_length(pyarrow.compute.struct_field(images, "bytes"))
    sizes = lengths.to_pylist()
    for row, name in enumerate(pyarrow.compute.struct_field(images, "path").to_pylist()):
        if sizes[row] is None and name:
            if not (root / name).exists():
                raise InputError(
                    f"'{path}' holds only the path of {name!r}, which doesn't exist. Restore the "
                    "images, or store them in the data set with `save_to_disk`."
                )
            sizes[row] = (root / name).stat().length
    return [size or 0 for size in sizes]


def _splits(root: epath.Path, files: Sequence[str]) -> list[int]:
    splits = [split_names.split_named_by(name) for name in files]
    if len(set(splits)) == 1:
        splits = [TRAIN] * len(files)
    if unknown := [name for name, split in zip(files, splits) if split is None]:
        raise InputError(
            f"In '{root}', the split of {some_of(unknown, 3)} is unclear. Put train, validation "
            "or test in each file's name, or move the others out."
        )
    folders: dict[int | None, str] = {}
    for name, split in zip(files, splits):
        if (other := folders.setdefault(split, posixpath.dirname(name))) != posixpath.dirname(name):
            raise InputError(
                f"'{root}' has several versions of its data, in {other!r} and "
                f"{posixpath.dirname(name)!r}. Give the folder of one."
            )
    return [split or TRAIN for split in splits]


def open_files(root: epath.Path, files: Sequence[str]) -> Catalog:
    """Indexes the labelled rows of `files`, whose paths from `root` name their splits."""
    import pyarrow

    columns = []
    rows = []
    for index, (name, split) in enumerate(zip(files, _splits(root, files))):
        path = root / name
        try:
            table = _mapped(local := _unpacked(path))
            columns.append((local, _image_column(path, table.schema)))
            labels = _labels(path, table)
            sizes = _sizes(root, path, table[columns[-1][1]])
        except InputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            if getattr(error, "errno", None):  # The storage failed, and the file may be sound.
                raise
            raise InputError(
                f"'{path}' is not a whole file of a data set ({error}). Download it again; in a "
                "Git clone, run `git lfs pull`."
            ) from error
        if unlabelled := labels.count(""):
            _log.warning("Leaving out %d row(s) of '%s' that have no label", unlabelled, path)
        rows += [
            (f"{name}/{row}", label, split, size, (index, row))
            for row, (label, size) in enumerate(zip(labels, sizes))
            if label
        ]
    if not rows:
        raise InputError(f"In '{root}', {some_of(files, 3)} gives no image a label.")
    names, of_rows, splits, lengths, places = zip(*rows)
    classes, numbers = np.unique(of_rows, return_inverse=True)
    return Catalog(
        str(root),
        classes.tolist(),
        list(names),
        numbers.astype(np.int32),
        np.array(splits, np.int8),
        np.array(lengths, np.int64),
        ArrowImages(str(root), columns, np.array(places)),
    )
