"""`check`: reads every image of a data set, and finds what would spoil a run."""

import dataclasses

import numpy as np
from tqdm import tqdm

from cil_jax._data.identity import matching
from cil_jax._data.images.decoding import NEARLY_BLACK, BrokenImage, Encoded
from cil_jax._data.sources.catalog import SPLIT_NAMES, TRAIN, Catalog
from cil_jax._devices.threads import thread_map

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


def _fingerprint(catalog: Catalog, row: int, dark: list[int]) -> bytes | str:
    """Or why the file has none."""
    try:
        image = Encoded(catalog.read(row))
        pixels = image.whole(None)
    except (BrokenImage, OSError) as error:
        return str(error)
    if pixels.max() <= NEARLY_BLACK:
        dark.append(row)
    return matching.of_image(image)


def check(catalog: Catalog) -> Findings:
    count = len(catalog.names)
    found = list[bytes | str]()
    dark = list[int]()
    with tqdm(total=count, unit="image", disable=None, leave=False) as bar:
        for start in range(0, count, _CHUNK):
            rows = range(start, min(count, start + _CHUNK))
            found += thread_map(lambda row: _fingerprint(catalog, row, dark), rows)
            bar.update(len(rows))
    whole = matching.stacked([one if isinstance(one, bytes) else None for one in found])
    counts = np.zeros((len(catalog.classes), len(SPLIT_NAMES)), int)
    for row, one in enumerate(found):
        if isinstance(one, bytes):
            counts[catalog.labels[row], catalog.splits[row]] += 1
    given = np.unique(catalog.splits)
    classes = list(zip(catalog.classes, counts))

    def leaks(rows: list[int]) -> bool:
        # With one split, a part is held out later, and either copy may land in it.
        places = {(catalog.splits[row], catalog.labels[row]) for row in rows}
        return len(places) > 1 or len(given) == 1

    return Findings(
        broken=[f"{name}: {d}" for name, d in zip(catalog.names, found) if isinstance(d, str)],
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
            for rows in filter(leaks, matching.groups_of_copies(whole))
        ],
        dark=[catalog.names[row] for row in sorted(dark)],
    )
