"""Finds the photos of a data set that are the same, or nearly so."""

import collections
import hashlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import cv2
import numpy as np

from cil_jax._data.images.decoding import BrokenImage, decode
from cil_jax._data.sources.catalog import Catalog, rows_by_class
from cil_jax._data.sources.retrying import RetryingReader
from cil_jax._devices.threads import thread_map

DIGEST_BYTES = 16
MOST_COMPARED = 20_000  # Photos. A larger set isn't read twice; `cil-jax check` is for those.
_THUMBNAIL = 12
_LEAST_CORRELATION = 0.85
Found = TypeVar("Found")


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def from_each(
    read: Callable[[int], bytes], rows: Sequence[int], use: Callable[[bytes], Found]
) -> list[Found | None]:
    """What `use` makes of each row's content; None for a broken file."""

    def one(row: int) -> Found | None:
        try:
            return use(RetryingReader(read)(int(row)))
        except BrokenImage:
            return None

    return thread_map(one, rows)


def digests(catalog: Catalog, rows: Sequence[int]) -> list[bytes | None]:
    """None for a file that is empty or can't be read."""
    found = from_each(catalog.read, rows, digest_of)
    return [digest if catalog.sizes[row] else None for row, digest in zip(rows, found)]


def under_two_labels(catalog: Catalog, rows: Sequence[int]) -> list[list[str]]:
    """The names of each photo that has copies in several classes."""
    counts = collections.Counter(catalog.sizes[rows].tolist())
    suspects = [row for row in rows if counts[catalog.sizes[row]] > 1]
    copies = collections.defaultdict(list)
    for row, digest in zip(suspects, digests(catalog, suspects)):
        if digest:
            copies[digest].append(row)
    disputed = (same for same in copies.values() if len(set(catalog.labels[same])) > 1)
    return [[catalog.names[row] for row in same] for same in disputed]


def _pattern(content: bytes) -> np.ndarray:
    """A unit vector that outlasts resizing, saving again, another exposure and a slight shift."""
    pixels = decode(content, (8 * _THUMBNAIL,) * 2)
    small = cv2.resize(pixels, (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    pattern = (small - small.mean((0, 1))).ravel()
    return pattern / max(np.linalg.norm(pattern), 1)


def near_copies(catalog: Catalog) -> np.ndarray:
    """A number for each photo, which the re-saves and the burst that it belongs to share."""
    from scipy.sparse.csgraph import connected_components

    found = from_each(catalog.read, range(len(catalog.names)), _pattern)
    nothing = np.zeros(3 * _THUMBNAIL**2, np.float32)
    patterns = np.array([nothing if pattern is None else pattern for pattern in found])
    groups = np.zeros(len(patterns), int)
    for rows in filter(len, rows_by_class(catalog.labels, len(catalog.classes))):
        alike = patterns[rows] @ patterns[rows].T > _LEAST_CORRELATION
        groups[rows] = groups.max() + 1 + connected_components(alike, directed=False)[1]
    return groups
