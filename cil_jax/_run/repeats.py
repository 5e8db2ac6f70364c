"""Keeps held-out photos out of training, when the folder given to `add` still holds them."""

import hashlib
import logging

import numpy as np

from cil_jax._data import examples, memory
from cil_jax._data.catalog import TRAIN, Catalog
from cil_jax._errors import some_of
from cil_jax._run.curriculum import KEPT, splits_of
from cil_jax._run.folder import FinishedRun, Manifest

UNUSED = -1
_CHUNK = 512  # Images decoded at a time.
_log = logging.getLogger(__name__)


def _digests(pictures: np.ndarray) -> list[bytes]:
    return [hashlib.blake2b(pixels.tobytes(), digest_size=16).digest() for pixels in pictures]


def splits_for(parent: FinishedRun, manifest: Manifest, catalog: Catalog) -> np.ndarray:
    """Each image's split, with the run's own held-out photos left out, under whatever name.

    A class folder that has any of them has grown since, and may have photos that were trained
    on. So it gives no further held-out photos, unless the folder has its own splits.
    """
    splits = splits_of(manifest, catalog)
    known = np.flatnonzero(np.isin(catalog.classes, parent.manifest.shown)[catalog.labels])
    if not len(known):
        return splits
    last = len(parent.manifest.tasks) - 1
    held: set[bytes] = set()
    for shelf in KEPT.values():
        if len(kept := memory.recall(parent.state, last, shelf)):
            held.update(_digests(examples.column(kept, "pixels")))
    source = examples.Source(catalog, 1.0, warns=False)
    repeated = np.zeros(len(splits), bool)
    for start in range(0, len(known) if held else 0, _CHUNK):
        rows = known[start : start + _CHUNK]
        views = source.load(rows, parent.manifest.settings.transform, False)
        repeated[rows] = views.readable & [mark in held for mark in _digests(views.pixels)]
    if repeated.any():
        grown = np.unique(catalog.labels[repeated])
        splits[np.isin(catalog.labels, grown) & (catalog.splits == TRAIN)] = TRAIN
        splits[repeated] = UNUSED
        _log.warning(
            "%d photos are among those that the run holds out, and stay held out. They are of %s",
            repeated.sum(),
            some_of(catalog.classes[label] for label in grown),
        )
    return splits
