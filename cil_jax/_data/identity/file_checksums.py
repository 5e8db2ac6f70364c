"""Notices that a data set's files changed, when their names and sizes didn't."""

import hashlib
import zlib
from typing import NamedTuple

import numpy as np

from cil_jax._data.examples import THUMBNAIL_BYTES
from cil_jax._data.images.decoding import BrokenImage
from cil_jax._data.sources.catalog import Catalog, rows_by_class
from cil_jax._data.sources.packed.records import RecordFiles
from cil_jax._data.sources.retrying import RetryingReader
from cil_jax._data.sources.tfds import TfdsImages
from cil_jax._devices.threads import WAITING_THREADS, thread_map
from cil_jax._math import randomness
from cil_jax._storage import fileio


class _Budget(NamedTuple):
    files: int
    bytes: int


# Stored digests depend on these numbers.
_EVERY_START = _Budget(20_000, 1 << 30)
_ONE_BASE = _Budget(200_000, 2 << 30)  # A fraction of one epoch, in any set that exceeds it.


def checksum(catalog: Catalog, row: int) -> int:
    """A file that may not be read counts as an empty one."""
    try:
        return zlib.crc32(RetryingReader(catalog.read)(row))
    except BrokenImage:
        return 0


def _compared(catalog: Catalog, rows: np.ndarray, budget: _Budget) -> np.ndarray:
    """All the rows that the budget allows, first those whose sizes tell least."""
    _, which, counts = np.unique(catalog.sizes[rows], return_inverse=True, return_counts=True)
    rows = rows[np.lexsort((catalog.ids[rows], -counts[which]))[: budget.files]]
    return rows[np.cumsum(catalog.sizes[rows]) <= budget.bytes]


def _stored_checksums(catalog: Catalog) -> np.ndarray | None:
    return catalog.read.checksums if isinstance(catalog.read, RecordFiles) else None


def _marks(catalog: Catalog, rows: np.ndarray) -> np.ndarray:
    """A number for each row that depends on its name and its bytes."""
    if (stored := _stored_checksums(catalog)) is not None:
        return randomness.mix(catalog.ids[rows], stored[rows])
    order = np.argsort(rows)  # That of the storage.
    checksums = np.empty(len(rows), np.int64)

    def read(share: np.ndarray) -> None:
        checksums[share] = [checksum(catalog, row) for row in rows[share].tolist()]

    waits = fileio.is_remote(catalog.path) or catalog.sizes.mean() > THUMBNAIL_BYTES
    threads = WAITING_THREADS if waits else 1
    thread_map(read, np.array_split(order, threads), threads)
    return randomness.mix(catalog.ids[rows], checksums)


def _digest(marks: np.ndarray) -> str:
    return hashlib.sha256(np.sort(marks).tobytes()).hexdigest()


def digests(catalog: Catalog) -> dict[str, str]:
    """For each class. Empty for TFDS, and for a set that was packed without checksums."""
    is_slow_to_sample = isinstance(catalog.read, TfdsImages | RecordFiles)
    if is_slow_to_sample and _stored_checksums(catalog) is None:
        return {}
    rows = _compared(catalog, np.arange(len(catalog.names)), _EVERY_START)
    marks = _marks(catalog, rows)
    by_class = rows_by_class(catalog.labels[rows], len(catalog.classes))
    return {
        name: f"contents {_digest(marks[own])[:8]}" for name, own in zip(catalog.classes, by_class)
    }


def digest_of_base(catalog: Catalog, rows: np.ndarray) -> str:
    """Of the bytes of a base's training images. It is the same in any container, at any path."""
    return _digest(_marks(catalog, _compared(catalog, rows, _ONE_BASE)))[:12]
