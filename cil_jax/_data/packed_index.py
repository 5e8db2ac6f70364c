"""The JSON files of a packed set (see `docs/formats.md`), and opening the set."""

import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from cil_jax._data.catalog import SPLIT_NAMES, Catalog
from cil_jax._data.records import RecordFiles, is_whole
from cil_jax._errors import InputError
from cil_jax._storage import fileio

Json = dict[str, Any]
FORMAT = 1
INDEX = "packed.json"
PLAN = "packing.json"
_FILE = re.compile(r"[\w-]+\.array_record")
_CURE = "Run the same `cil-jax pack` again."


def write_checked(path: epath.Path, content: Json) -> None:
    checksum = zlib.crc32(json.dumps(content).encode())
    fileio.write_whole(path, json.dumps(content | {"crc32": checksum}))


def _damaged(path: epath.Path, how: object) -> fileio.DamagedFile:
    return fileio.DamagedFile(f"'{path}' is damaged ({how}). {_CURE}")


def read_checked(path: epath.Path) -> Json:
    """Sets that were packed without checksums have neither a `crc32` nor `checksums`."""
    try:
        content = fileio.read_versioned(path, FORMAT)
    except (fileio.DamagedFile, RecursionError) as error:
        raise _damaged(path, error.__cause__ or error) from error
    has_checksums = "crc32" in content or "checksums" in content
    if has_checksums and content.pop("crc32", None) != zlib.crc32(json.dumps(content).encode()):
        raise _damaged(path, "its checksum is wrong")
    return content


def _texts(index: Json, key: str) -> list[str]:
    if not isinstance(index[key], list) or set(map(type, index[key])) != {str}:
        raise ValueError(f"its {key} are not text")
    "".join(index[key]).encode(errors="surrogateescape")
    return index[key]


def _numbers(values: list[int], what: str, count: int, below: int) -> np.ndarray:
    array = np.array(values)
    if (
        array.shape != (count,)
        or array.dtype.kind != "i"
        or array.min() < 0
        or array.max() >= below
    ):
        raise ValueError(f"its {what} are not {count} whole numbers below {below}")
    return array


def _catalog(root: epath.Path, index: Json) -> tuple[Catalog, dict[str, int]]:
    """With the number of records that each file should have."""
    names = _texts(index, "names")
    classes = _texts(index, "classes")
    files = index["files"]
    counts = _numbers(list(files.values()), "files' counts", len(files), len(names) + 1).tolist()
    if sum(counts) != len(names) or not all(map(_FILE.fullmatch, files)):
        raise ValueError("its files don't hold its names")
    if len(set(classes)) < len(classes):
        raise ValueError("it repeats a class")

    def column(key: str, below: int) -> np.ndarray:
        return _numbers(index[key], key, len(names), below)

    paths = [str(root / file) for file in files]
    checksums = column("checksums", 1 << 32) if "checksums" in index else None
    catalog = Catalog(
        str(root),
        classes,
        names,
        column("labels", len(classes)).astype(np.int32),
        column("splits", len(SPLIT_NAMES)).astype(np.int8),
        column("sizes", 1 << 40),
        RecordFiles(paths, counts, fetches=True, checksums=checksums),
        known_whole=True,
    )
    return catalog, dict(zip(paths, counts))


def open_packed(root: epath.Path) -> Catalog:
    if not (root / INDEX).exists():
        raise InputError(f"'{root}' is only partly packed. {_CURE}")
    index = read_checked(root / INDEX)
    try:
        catalog, counts = _catalog(root, index)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(root / INDEX, f"{type(error).__name__}: {error}") from error
    with ThreadPoolExecutor(32) as pool:  # In a bucket, each check is a round trip.
        for path, whole in zip(counts, pool.map(is_whole, counts, counts.values())):
            if not whole:
                raise InputError(f"'{path}' is missing or damaged. {_CURE}")
    return catalog
