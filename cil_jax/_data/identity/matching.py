"""The one test of whether two files show the same image, which outlasts re-saving and resizing.

A fingerprint has a digest of the file, and a coarse grid of the image's brightness and colours.
Runs store fingerprints, so their layout and the way that they are taken must not change.
"""

import functools
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from cil_jax._data.identity import duplicates
from cil_jax._data.images.decoding import Encoded

_SIDE = 12
_COLOUR_SIDE = 3
_STEPS_IN_A_DEVIATION = 24
FINGERPRINT = np.dtype(
    [
        ("digest", np.uint8, duplicates.DIGEST_BYTES),  # Zeros for a broken file.
        ("shape", "<u2", 2),  # Height and width. Zeros where only the digest is known.
        ("contrast", "<f2"),  # The standard deviation of the grid's brightness, in levels.
        ("pattern", np.int8, _SIDE**2),  # That brightness, standardised.
        ("colours", np.uint8, 3 * _COLOUR_SIDE**2),
    ]
)
_LEAST_DECODED = (64, 64)
_LONGEST_SIDE = 384  # A longer one is first shrunk in integers, since floats take more memory.
# OpenBLAS spreads more multiplications over threads, which would contend with those that decode.
_LARGEST_PRODUCT = 1 << 18
# As in JPEG, which keeps this better than the colours.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LEAST_CONTRAST = 0.05

# How far the patterns of two copies may differ, as a root mean square in standard deviations.
# Resizing moves edges by a part of a pixel, so it gets more room than saving again does.
_ROOM_FOR_SAVING = 0.025
_ROOM_FOR_RESIZING = 0.05
_ROOM_FOR_ONE_PIXEL = 2.0  # Divided by the shorter side of the smaller copy.
_ROOM_IN_LEVELS = 0.6  # What compression does to an image of any contrast.
_MOST_ROOM = 0.35
_ROOM_IN_ONE_CELL = 4  # Times the room of the whole, so that a local difference is noticed.
_ROOM_FOR_COLOURS = 8  # Levels.


@functools.lru_cache(maxsize=1024)
def _averaging(pixels: int, extent: float) -> np.ndarray:
    """Triangular weights [cells, pixels], for a side whose image ends at `extent` pixels."""
    positions = (np.arange(pixels) + 0.5) * (_SIDE / extent)
    reach = max(1, _SIDE / extent)
    weights = (reach - np.abs(positions - np.arange(0.5, _SIDE)[:, None])).clip(0)
    weights *= (extent - np.arange(pixels)).clip(0, 1)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _grid(pixels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Float32 [side, side, 3]. A JPEG that was decoded small ends in part of a pixel."""
    reduction = next(n for n in (1, 2, 4, 8) if -(-max(shape) // n) == max(pixels.shape[:2]))
    shares = [whole / reduction / side for whole, side in zip(shape, pixels.shape)]
    if max(pixels.shape) > _LONGEST_SIDE:
        height, width = (min(side, _LONGEST_SIDE) for side in pixels.shape[:2])
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    down, across = (_averaging(side, side * share) for side, share in zip(pixels.shape, shares))
    flat = pixels.reshape(len(pixels), -1).astype(np.float32)
    step = _LARGEST_PRODUCT // down.size
    strips = [down @ flat[:, first : first + step] for first in range(0, flat.shape[1], step)]
    return across @ np.concatenate(strips, 1).reshape(_SIDE, -1, 3)


def _fingerprint(content: bytes, pixels: np.ndarray, shape: Sequence[int]) -> bytes:
    grid = _grid(pixels, shape)
    brightness = grid.reshape(-1, 3) @ _LUMA
    brightness -= brightness.sum() / _SIDE**2
    contrast = max(float(brightness @ brightness / _SIDE**2) ** 0.5, _LEAST_CONTRAST)
    pattern = np.rint(brightness * (_STEPS_IN_A_DEVIATION / contrast))
    colours = cv2.resize(grid, (_COLOUR_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    fields = (
        duplicates.digest_of(content),
        np.array([min(side, 2**16 - 1) for side in shape], "<u2").tobytes(),
        np.array(contrast, "<f2").tobytes(),
        np.minimum(np.maximum(pattern, -127), 127).astype(np.int8).tobytes(),
        np.rint(colours).astype(np.uint8).tobytes(),
    )
    return b"".join(fields)


def of_image(image: Encoded) -> bytes:
    """A function of the file alone. It shares the decoding of any but a large JPEG."""
    return _fingerprint(image.content, image.whole(_LEAST_DECODED), image.shape)


def of_pixels(pixels: np.ndarray) -> bytes:
    return _fingerprint(pixels.tobytes(), pixels, pixels.shape[:2])


def stacked(fingerprints: Sequence[bytes | None]) -> np.ndarray:
    """Uint8 [images, bytes], as a run stores them. None stands for a broken file."""
    joined = b"".join(one or bytes(FINGERPRINT.itemsize) for one in fingerprints)
    return np.frombuffer(joined, np.uint8).reshape(-1, FINGERPRINT.itemsize)


def of_files(read: Callable[[int], bytes], rows: Sequence[int]) -> np.ndarray:
    return stacked(duplicates.from_each(read, rows, lambda content: of_image(Encoded(content))))


def of_digests(digests: np.ndarray) -> np.ndarray:
    """Fingerprints that match only the very same file."""
    return np.pad(digests, ((0, 0), (0, FINGERPRINT.itemsize - duplicates.DIGEST_BYTES)))


def digests_in(fingerprints: np.ndarray) -> np.ndarray:
    return fingerprints[..., : duplicates.DIGEST_BYTES]


def _records(fingerprints: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(fingerprints).view(FINGERPRINT)[:, 0]


def _room(one: np.void, others: np.ndarray) -> np.ndarray:
    resized = (others["shape"] != one["shape"]).any(1)
    smaller = np.minimum(others["shape"].min(1), one["shape"].min())
    room = np.where(resized, _ROOM_FOR_RESIZING + _ROOM_FOR_ONE_PIXEL / smaller, _ROOM_FOR_SAVING)
    return np.minimum(room + _ROOM_IN_LEVELS / float(one["contrast"]), _MOST_ROOM)


def _look_alike(one: np.void, others: np.ndarray) -> np.ndarray:
    gaps = (others["pattern"] - one["pattern"].astype(np.float32)) / _STEPS_IN_A_DEVIATION
    room = _room(one, others)
    tints = np.abs(others["colours"] - one["colours"].astype(np.int16)).max(1)
    return (
        (np.sqrt((gaps**2).mean(1)) <= room)
        & (np.abs(gaps).max(1) <= _ROOM_IN_ONE_CELL * room)
        & (tints <= _ROOM_FOR_COLOURS)
    )


def _coarse(records: np.ndarray) -> np.ndarray:
    """Points [images, 16] that are never further apart than their patterns' root mean square."""
    blocks = records["pattern"].reshape(-1, 4, _SIDE // 4, 4, _SIDE // 4)
    return blocks.mean((2, 4), dtype=np.float32).reshape(-1, 16) / (4 * _STEPS_IN_A_DEVIATION)


def matches(sought: np.ndarray, held: np.ndarray) -> list[list[int]]:
    """For each fingerprint of `sought`, the rows of `held` that are of the same image."""
    from scipy.spatial import KDTree

    by_digest: dict[bytes, list[int]] = {}
    for row, digest in enumerate(digests_in(held)):
        by_digest.setdefault(digest.tobytes(), []).append(row)
    by_digest.pop(bytes(duplicates.DIGEST_BYTES), None)
    found = [list(by_digest.get(digest.tobytes(), ())) for digest in digests_in(sought)]
    ours = _records(sought)
    theirs = _records(held)
    seen = np.flatnonzero(theirs["shape"].all(1))
    if not len(seen):
        return found
    tree = KDTree(_coarse(theirs)[seen])
    points = _coarse(ours)
    smallest = theirs[seen[[theirs["shape"][seen].min(1).argmin()]]]
    smallest["shape"][0] = smallest["shape"].min(), 2**16 - 1  # The copy that gets the most room.
    for row in np.flatnonzero(ours["shape"].all(1)).tolist():
        near = seen[tree.query_ball_point(points[row], _room(ours[row], smallest)[0])]
        if len(near):
            found[row] = sorted({*found[row], *near[_look_alike(ours[row], theirs[near])].tolist()})
    return found


def groups_of_copies(fingerprints: np.ndarray) -> list[list[int]]:
    """The rows of each image that is there more than once."""
    from scipy.cluster.hierarchy import DisjointSet

    # Many copies of one file would otherwise be compared in every pair.
    distinct, which = np.unique(fingerprints, axis=0, return_inverse=True)
    images = DisjointSet(range(len(distinct)))
    for row, others in enumerate(matches(distinct, distinct)):
        for other in others:
            images.merge(row, other)
    groups: dict[int, list[int]] = {}
    for row in np.flatnonzero(digests_in(fingerprints).any(1)).tolist():
        groups.setdefault(images[int(which[row])], []).append(row)
    return [rows for rows in groups.values() if len(rows) > 1]
