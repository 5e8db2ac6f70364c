"""Which of a run's images `edit` forgets or relabels: every copy of those that the user names."""

import dataclasses
import logging
import re

import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.sources import folders
from cil_jax._engine.method import Method
from cil_jax._errors import InputError, some_of
from cil_jax._run.operations.edit_request import Corrections
from cil_jax._run.store import learned_images
from cil_jax._run.store.learned_images import FORGOTTEN, Learned
from cil_jax._run.store.run_folder import FinishedRun
from cil_jax._storage import fileio

_ID = re.compile(f"[0-9a-f]{{{learned_images.ID_DIGITS}}}")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Moves:
    images: Learned
    labels: np.ndarray  # Each image's new one, or FORGOTTEN.
    named: np.ndarray  # The fingerprints of the files that were given to be forgotten.

    def _moved(self, keys: list[object], of: list[object], labels: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(self.labels != self.images.labels)
        new = {keys[row]: self.labels[row] for row in rows}
        return np.array([new.get(key, label) for key, label in zip(of, labels)], labels.dtype)

    def labels_by_id(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._moved(self.images.ids.tolist(), ids.tolist(), labels)

    def labels_by_digest(self, digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
        own = matching.digests_in(self.images.fingerprints)
        return self._moved(list(map(bytes, own)), list(map(bytes, digests)), labels)

    def remaining(self, renumbered: np.ndarray, weights_remember: bool) -> Learned:
        """The new run's images. `renumbered` has each label's new one, or FORGOTTEN if it goes.

        A forgotten image leaves its fingerprint alone, by which later additions leave it out.
        """
        images = self.images
        forgotten = self.labels == FORGOTTEN
        labels = renumbered[self.labels]
        stays = dataclasses.replace(images, labels=labels)[~forgotten & (labels != FORGOTTEN)]
        barred = learned_images.described(
            images.fingerprints[forgotten],
            labels=FORGOTTEN,
            trained=images.trained[forgotten] & weights_remember,
            of_view=images.of_view[forgotten],
        )
        return stays + barred + learned_images.described(self.named, labels=FORGOTTEN)


def _by_id(images: Learned, typed: str) -> list[int]:
    rows = [row for row, name in enumerate(images.names) if name == typed]
    if not (images.labels[rows] != FORGOTTEN).any():
        raise InputError(
            f"The run has no photo with the id {typed!r}, and there is no such file. "
            "`cil-jax info RUN --photos` lists the ids."
        )
    return rows


def _by_file(
    parent: FinishedRun, method: Method, images: Learned, path: str
) -> tuple[dict[str, list[int]], np.ndarray]:
    """Each file's rows, and the fingerprints of those that can be read."""
    files = folders.files_at(path)

    def read(row: int) -> bytes:
        return folders.read_picture(files[row])

    every = range(len(files))
    fingerprints = matching.of_files(read, every)
    found = images.rows_like(fingerprints, read, every, parent.manifest.settings.transform)
    held = np.array([(images.labels[rows] != FORGOTTEN).any() for rows in found], bool)
    absent = some_of(file for file, is_held in zip(files, held) if not is_held)
    if not held.any() or (method.relearns and not held.all()):
        raise InputError(
            f"The run holds no copy of {absent}, so nothing was written. A copy may be saved again "
            "or resized, but not cropped or turned. `cil-jax info RUN --photos` lists ids, which "
            "serve in place of a path."
        )
    if absent:
        _log.warning("The run holds no copy of these: %s", absent)
    return dict(zip(files, found)), fingerprints[matching.digests_in(fingerprints).any(1)]


def moves_for(parent: FinishedRun, method: Method, corrections: Corrections) -> Moves:
    images = learned_images.learned_by(parent)
    label_of = parent.manifest.label_of
    wanted = [(path, FORGOTTEN) for path in corrections.forget]
    wanted += [(path, label_of[name]) for path, name in corrections.relabel.items()]
    fates: dict[int, int] = {}
    named = [matching.stacked([])]
    for typed, label in wanted:
        if _ID.fullmatch(typed) and not fileio.resolve(typed).exists():
            found = {typed: _by_id(images, typed)}
        else:
            found, fingerprints = _by_file(parent, method, images, typed)
            named += [fingerprints] if label == FORGOTTEN else []
        # A copy of a copy may be too far from the file that was given.
        source_of = {row: source for source, rows in found.items() for row in rows}
        further = matching.matches(images.fingerprints[list(source_of)], images.fingerprints)
        for source, rows in zip(source_of.values(), further):
            if any(fates.setdefault(row, label) != label for row in rows):
                raise InputError(
                    f"The flags give the photo {source!r} two fates. Forget it, or give it one "
                    "class."
                )
    labels = images.labels.copy()
    labels[list(fates)] = list(fates.values())
    labels[images.labels == FORGOTTEN] = FORGOTTEN
    return Moves(images, labels, np.concatenate(named))
