"""What becomes of the images in a folder given to `add` that the run has met before."""

import dataclasses
import logging

import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.sources.catalog import TRAIN, Catalog
from cil_jax._errors import some_of
from cil_jax._run.store.learned_images import FORGOTTEN, Learned, learned_by
from cil_jax._run.store.run_folder import FinishedRun

UNUSED = -1
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Repeats:
    catalog: Catalog
    fingerprints: np.ndarray  # Of each of its files.
    learned: Learned  # By the run.
    copies: list[list[int]]  # Each file's rows of `learned`.

    def _copying(self, among: np.ndarray) -> np.ndarray:
        return np.array([among[rows].any() for rows in self.copies], bool)

    @property
    def forgotten(self) -> np.ndarray:
        return self._copying(self.learned.labels == FORGOTTEN)

    @property
    def held_out(self) -> np.ndarray:
        return self._copying(self.learned.held_out)

    def corrected(self, splits: np.ndarray) -> np.ndarray:
        """Each file's split, such that what was held out stays so, and nothing trained on is.

        A class folder that has any held-out image has grown since, and may have images that were
        trained on before runs kept fingerprints. So it gives no further held-out images, unless
        the folder has its own splits.
        """
        catalog = self.catalog
        splits = splits.copy()
        if (repeated := self.held_out).any():
            grown = np.unique(catalog.labels[repeated])
            splits[np.isin(catalog.labels, grown) & (catalog.splits == TRAIN)] = TRAIN
            _log.warning(
                "%d photos are among those that the run holds out, and stay held out. They are of "
                "%s",
                repeated.sum(),
                some_of(catalog.classes[label] for label in grown),
            )
        leaked = self._copying(self.learned.trained) & (splits != TRAIN)
        splits[leaked] = np.where(catalog.splits[leaked] == TRAIN, TRAIN, UNUSED)
        splits[repeated | self.forgotten] = UNUSED
        return splits


def repeats_in(catalog: Catalog, run: FinishedRun, task: int | None = None) -> Repeats:
    """If the run learned this catalog as `task`, the repeats are those that it met before then."""
    learned = learned_by(run)
    if task is not None:
        learned = learned[~np.isin(learned.ids, catalog.ids ^ task)]
    rows = range(len(catalog.names))
    fingerprints = matching.of_files(catalog.read, rows)
    transform = run.manifest.settings.transform
    copies = learned.rows_like(fingerprints, catalog.read, rows, transform)
    return Repeats(catalog, fingerprints, learned, copies)
