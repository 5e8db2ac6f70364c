"""A data set's index: every image's name, class and split, and a way to read its bytes."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from cil_jax._math import randomness

TRAIN, DEV, TEST = range(3)
SPLIT_NAMES = ("train", "val", "test")
_MOST_HELD_OUT = 100  # For each class. More would only take images from training.


def class_name(text: str) -> str:
    """One spelling of a name, however the file system composed its accents."""
    return unicodedata.normalize("NFC", text)


def look_alikes(new: Sequence[str], known: Sequence[str]) -> list[tuple[str, str]]:
    """(new, known) names that differ only in case, character width or what parts the words."""

    def folded(name: str) -> str:
        return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())

    originals = {folded(name): name for name in known}
    return [(name, originals[folded(name)]) for name in new if folded(name) in originals]


def spelled_alike(names: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of a set's own names that are the same words, in another case or spacing.

    It is more lenient than `look_alikes`, since a set may have "1-12" and "11-2", or "A" and "a".
    """
    firsts: dict[str, str] = {}
    pairs = []
    for name in names:
        words = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold())
        if (first := firsts.setdefault(words, name)) != name and len(words) > 1:
            pairs.append((first, name))
    return pairs


@dataclasses.dataclass(frozen=True)
class Catalog:
    path: str
    classes: Sequence[str]  # Sorted; may include classes that have no image.
    names: Sequence[str]  # For a folder, paths relative to it.
    labels: np.ndarray  # Indices into `classes`.
    splits: np.ndarray  # TRAIN, DEV or TEST, as the data set itself has them.
    sizes: np.ndarray  # Bytes.
    read: Callable[[int], bytes]
    known_whole: bool = False  # Whether every picture was decoded when the set was made.

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """A number for each image that depends on its name alone, not on its neighbours."""
        return np.array([randomness.derive(class_name(name)) for name in self.names], np.int64)

    def fingerprint(self) -> dict[str, str]:
        """Describes each class's files, so that a changed data set shows where it changed."""
        marks = randomness.mix(self.ids, self.sizes, self.splits)
        described = {}
        for name, rows in zip(self.classes, rows_by_class(self.labels, len(self.classes))):
            digest = hashlib.sha256(np.sort(marks[rows]).tobytes()).hexdigest()[:8]
            described[name] = f"{len(rows)} images ({digest})"
        return described


def rows_by_class(labels: np.ndarray, classes: int) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.cumsum(np.bincount(labels, minlength=classes))[:-1])


def _whole_groups(groups: np.ndarray, count: int) -> np.ndarray:
    """About `count` positions, group by group in their order. Training keeps at least half."""
    most = max(count, len(groups) // 2)
    held: list[int] = []
    for group in dict.fromkeys(groups.tolist()):
        members = np.flatnonzero(groups == group).tolist()
        if len(held) < count and len(held) + len(members) <= most:
            held += members
    return np.array(held, int)


def assign_splits(
    catalog: Catalog, held_out_share: float, groups: np.ndarray | None = None
) -> np.ndarray:
    """Gives every image to TRAIN, DEV or TEST, whatever splits the data set came with.

    One held-out split is halved, class by class. With none, `held_out_share` of each class is
    held out first, with the images that share a number in `groups` on one side. No seed enters,
    so every run on a data set tests on the same images.
    """
    splits = catalog.splits.copy()
    given = set(np.unique(splits)) - {TRAIN}
    if len(given) == 2:
        return splits
    for rows in rows_by_class(catalog.labels, len(catalog.classes)):
        rows = rows[np.argsort(catalog.ids[rows])]
        if given:
            held = rows[splits[rows] != TRAIN]
        else:
            count = min(max(round(held_out_share * len(rows)), 2), _MOST_HELD_OUT, len(rows) - 1)
            whole = () if groups is None else _whole_groups(groups[rows], count)
            # A class that is all one burst has no honest split, and still needs its figures.
            held = rows[whole] if len(whole) else rows[:count]
        splits[held[: len(held) // 2]] = DEV
        splits[held[len(held) // 2 :]] = TEST
    return splits


def with_whole_test_set(catalog: Catalog, splits: np.ndarray, dev_share: float) -> np.ndarray:
    """Undoes the halving of `assign_splits`, and gives DEV a share of each class's TRAIN instead.

    A data set with a validation split and a test split of its own keeps both.
    """
    if {DEV, TEST} <= set(np.unique(catalog.splits)):
        return splits
    splits = np.where(splits == DEV, TEST, splits).astype(splits.dtype)
    for rows in rows_by_class(catalog.labels, len(catalog.classes)) if dev_share else []:
        rows = rows[splits[rows] == TRAIN]
        count = min(max(round(dev_share * len(rows)), 1), _MOST_HELD_OUT // 2, len(rows) - 1)
        splits[rows[np.argsort(catalog.ids[rows])][:count]] = DEV
    return splits
