"""`check`: reads every image of a data set, and finds what would spoil a run."""

import collections
import dataclasses
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from cil_jax._data.catalog import SPLIT_NAMES, TRAIN, Catalog
from cil_jax._data.decoding import NEARLY_BLACK, BrokenImage, decode

TINY = 10  # Training images.
_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class Findings:
    """Each list holds lines for a person to read. The first two stop or weaken training."""

    broken: list[str]
    empty: list[str]
    tiny: list[str]
    missing: list[str]
    duplicates: list[str]
    dark: list[str]


def _digest(catalog: Catalog, row: int, dark: list[int]) -> bytes | str:
    """Of the pixels, so that a copy with other metadata counts; or why there are none."""
    try:
        pixels = decode(catalog.read(row))
    except (BrokenImage, OSError) as error:
        return str(error)
    if pixels.max() <= NEARLY_BLACK:
        dark.append(row)
    return hashlib.blake2b(repr(pixels.shape).encode() + pixels.tobytes(), digest_size=16).digest()


def check(catalog: Catalog) -> Findings:
    count = len(catalog.names)
    digests = list[bytes | str]()
    dark = list[int]()
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, 32)) as pool,
        tqdm(total=count, unit="image", disable=None, leave=False) as bar,
    ):
        for start in range(0, count, _CHUNK):
            rows = range(start, min(count, start + _CHUNK))
            digests += pool.map(lambda row: _digest(catalog, row, dark), rows)
            bar.update(len(rows))
    copies = collections.defaultdict(list)
    counts = np.zeros((len(catalog.classes), len(SPLIT_NAMES)), int)
    for row, digest in enumerate(digests):
        if isinstance(digest, bytes):
            copies[digest].append(row)
            counts[catalog.labels[row], catalog.splits[row]] += 1
    given = np.unique(catalog.splits)
    classes = list(zip(catalog.classes, counts))

    def leaks(rows: list[int]) -> bool:
        # With one split, a part is held out later, and either copy may land in it.
        places = {(catalog.splits[row], catalog.labels[row]) for row in rows}
        return len(rows) > 1 and (len(places) > 1 or len(given) == 1)

    return Findings(
        broken=[f"{name}: {d}" for name, d in zip(catalog.names, digests) if isinstance(d, str)],
        empty=[name for name, each in classes if not each[given[0]]],
        tiny=[f"{name}: {each[TRAIN]}" for name, each in classes if 0 < each[TRAIN] < TINY],
        missing=[
            f"{name}: none in {SPLIT_NAMES[split]}"
            for name, each in classes
            for split in given
            if each.any() and not each[split]
        ],
        duplicates=[
            " = ".join(catalog.names[row] for row in rows)
            for rows in filter(leaks, copies.values())
        ],
        dark=[catalog.names[row] for row in sorted(dark)],
    )
