"""Reads CIFAR-10 and CIFAR-100 from their authors' binary archives, packed or unpacked."""

import gzip
import posixpath
import tarfile
import zlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from etils import epath

from cil_jax._data.images.decoding import as_raw
from cil_jax._data.sources.catalog import SPLIT_NAMES, TEST, TRAIN, Catalog
from cil_jax._data.sources.labels import table_reader
from cil_jax._errors import InputError, some_of
from cil_jax._storage import bounded_reading

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_SIDE = 32
_PIXEL_BYTES = 3 * _SIDE**2
_MAX_BYTES = 500 * bounded_reading.MEGABYTE  # Either set is 185 MB when unpacked.
_MAX_MEMBERS = 100
_CURE = "Download it again."


class _Layout(NamedTuple):
    download: str
    class_list: str
    batches: dict[str, int]  # With their splits.
    label_bytes: int  # They precede each image, and the last is its class.
    pickles: frozenset[str]  # The files by which the Python version is known.

    @property
    def files(self) -> set[str]:
        return {self.class_list, *self.batches}


_LAYOUTS = (
    _Layout(
        "cifar-100-binary.tar.gz",
        "fine_label_names.txt",
        {"train.bin": TRAIN, "test.bin": TEST},
        2,
        frozenset({"meta", "train", "test"}),
    ),
    _Layout(
        "cifar-10-binary.tar.gz",
        "batches.meta.txt",
        {f"data_batch_{n}.bin": TRAIN for n in range(1, 6)} | {"test_batch.bin": TEST},
        1,
        frozenset({"batches.meta", "test_batch"}),
    ),
)


def holds_cifar(folder: epath.Path) -> bool:
    def is_file(name: str) -> bool:
        return (folder / name).exists() and not (folder / name).is_dir()

    return any(is_file(one.class_list) or all(map(is_file, one.pickles)) for one in _LAYOUTS)


def _layout_of(path: epath.Path, names: Collection[str]) -> _Layout:
    for layout in _LAYOUTS:
        if layout.class_list in names:
            if missing := sorted(layout.files - {*names}):
                raise InputError(f"'{path}' lacks {some_of(missing)}. {_CURE}")
            return layout
        if layout.pickles <= {*names}:
            raise InputError(
                f"'{path}' is CIFAR's Python archive. Its files are pickles, which can run code, "
                f"so they are never read. Download {layout.download} from "
                "https://www.cs.toronto.edu/~kriz/cifar.html, and give that."
            )
    raise InputError(f"'{path}' is an archive, and not CIFAR's. Unpack it, and give its folder.")


def _read_archive(path: epath.Path) -> dict[str, bytes]:
    """Each file by its name, with the bytes of those that a layout reads. Nothing is written."""
    wanted = {name for layout in _LAYOUTS for name in layout.files}
    files = {}
    total = 0
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
            for count, member in enumerate(archive):
                total += member.size
                if count > _MAX_MEMBERS or total > _MAX_BYTES:
                    return {}
                name = posixpath.basename(member.name)
                content = archive.extractfile(member) if member.isfile() else None
                files[name] = content.read() if content and name in wanted else b""
            archive.fileobj.read(1 << 20)  # Gzip's checksum is after the last file.
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"'{path}' is not a whole tar archive. {_CURE}") from error
    return files


def _read_folder(folder: epath.Path) -> dict[str, bytes]:
    layout = _layout_of(folder, [path.name for path in folder.iterdir()])
    return {name: bounded_reading.read_bytes(folder / name, _MAX_BYTES) for name in layout.files}


class CifarImages:
    """The whole set, in memory. A worker process reads it again, and isn't sent it."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        files = _read_folder(path) if path.is_dir() else _read_archive(path)
        layout = _layout_of(path, files)
        self.classes = table_reader.lines_of(files[layout.class_list].decode(errors="replace"))
        size = layout.label_bytes + _PIXEL_BYTES
        if cut := [name for name in layout.batches if not files[name] or len(files[name]) % size]:
            raise InputError(f"In '{path}', {some_of(cut)} is cut short. {_CURE}")
        batches = [np.frombuffer(files[n], np.uint8).reshape(-1, size) for n in layout.batches]
        records = np.concatenate(batches)
        self.splits = np.repeat(list(layout.batches.values()), list(map(len, batches)))
        self.labels = records[:, layout.label_bytes - 1]
        self._planes = records[:, layout.label_bytes :]
        if not self.labels.max() < len(set(self.classes)) == len(self.classes):
            raise InputError(f"In '{path}', the labels don't fit {layout.class_list!r}. {_CURE}")

    def __reduce__(self) -> tuple[type, tuple[epath.Path]]:
        return CifarImages, (self._path,)

    def __call__(self, row: int) -> bytes:
        return as_raw(self._planes[row].reshape(3, _SIDE, _SIDE).transpose(1, 2, 0))


def open_cifar(path: epath.Path) -> Catalog:
    """An image's name is its split, its class and its place in the split: `test/apple/17`."""
    images = CifarImages(path)
    classes = sorted(images.classes)
    labels = np.array([classes.index(name) for name in images.classes], np.int32)[images.labels]
    places = np.arange(len(labels)) - np.searchsorted(images.splits, images.splits)
    names = [
        f"{SPLIT_NAMES[split]}/{classes[label]}/{place}"
        for split, label, place in zip(images.splits.tolist(), labels.tolist(), places.tolist())
    ]
    sizes = np.full(len(names), len(images(0)))
    return Catalog(str(path), classes, names, labels, images.splits.astype(np.int8), sizes, images)
