"""Notices that a data set's files changed, when their names and sizes didn't."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cil_jax._data.catalog import Catalog, rows_by_class
from cil_jax._data.decoding import BrokenImage
from cil_jax._data.folders import FileReader
from cil_jax._data.reading import PatientReader
from cil_jax._data.records import RecordFiles
from cil_jax._math import randomness

# Every start and every resume reads this much. Stored digests depend on both numbers.
_MOST_FILES = 20_000
_MOST_BYTES = 1 << 30


def checksum(catalog: Catalog, row: int) -> int:
    """A file that may not be read counts as an empty one."""
    try:
        return zlib.crc32(PatientReader(catalog.read)(row))
    except BrokenImage:
        return 0


def _compared(catalog: Catalog) -> np.ndarray:
    """All the rows of a small set. In a large one, first those whose sizes tell least."""
    _, which, counts = np.unique(catalog.sizes, return_inverse=True, return_counts=True)
    rows = np.lexsort((catalog.ids, -counts[which]))[:_MOST_FILES]
    return rows[np.cumsum(catalog.sizes[rows]) <= _MOST_BYTES]


def digests(catalog: Catalog) -> dict[str, str]:
    """For each class. Empty for TFDS, and for a set that was packed without checksums."""
    rows = _compared(catalog)
    if isinstance(catalog.read, FileReader):
        with ThreadPoolExecutor(32) as pool:  # For a bucket's round trips.
            shares = pool.map(
                lambda share: [checksum(catalog, row) for row in share], np.array_split(rows, 32)
            )
            checksums = np.array([one for share in shares for one in share], np.int64)
    elif isinstance(catalog.read, RecordFiles) and catalog.read.checksums is not None:
        checksums = catalog.read.checksums[rows]
    else:
        return {}
    marks = randomness.mix(catalog.ids[rows], checksums)
    by_class = rows_by_class(catalog.labels[rows], len(catalog.classes))
    return {
        name: f"contents {hashlib.sha256(np.sort(marks[own]).tobytes()).hexdigest()[:8]}"
        for name, own in zip(catalog.classes, by_class)
    }
