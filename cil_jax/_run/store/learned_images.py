"""Every image that a run has learned, holds out or was told to forget, by its fingerprint."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cil_jax._data.identity import duplicates, matching
from cil_jax._data.images.cropping import canvas_of, centre_view
from cil_jax._data.images.decoding import Encoded
from cil_jax._data.images.transform import Transform
from cil_jax._engine.task import Updates
from cil_jax._math.trees import Tree
from cil_jax._run.store import migrations, stored_images
from cil_jax._run.store.run_folder import FinishedRun
from cil_jax._run.task_data import LEARNED

FORGOTTEN = -1  # In place of a label.
ID_DIGITS = 16
_JOINED = f"{LEARNED}/joined"  # The entries of all the tasks before an `edit` or a `compact`.


@dataclasses.dataclass(frozen=True)
class Learned:
    """Each array has a row for each image."""

    fingerprints: np.ndarray
    labels: np.ndarray
    ids: np.ndarray  # As in the entries that hold its pixels or its scores.
    trained: np.ndarray  # Whether the weights have seen it.
    held_out: np.ndarray  # Whether the run keeps it to tune or to test on.
    of_view: np.ndarray  # Whether the fingerprint is of the stored pixels, and not of the file.

    def __getitem__(self, rows: np.ndarray) -> "Learned":
        return Learned(**{name: column[rows] for name, column in vars(self).items()})

    def __add__(self, other: "Learned") -> "Learned":
        return _joined([vars(self), vars(other)])

    @property
    def names(self) -> list[str]:
        """The ids that a user sees: the first digits of each file's SHA-256."""
        digests = matching.digests_in(self.fingerprints)
        return [digest.tobytes().hex()[:ID_DIGITS] for digest in digests]

    def rows_like(
        self,
        fingerprints: np.ndarray,
        read: Callable[[int], bytes],
        rows: Sequence[int],
        transform: Transform,
    ) -> list[list[int]]:
        """The rows here that are copies of each of some files, whose `fingerprints` are given."""
        found = matching.matches(fingerprints, self.fingerprints)
        if not self.of_view.any():
            return found

        def of_views(content: bytes) -> list[bytes]:
            image = Encoded(content)
            views = centre_view(transform, image), canvas_of(transform, image)[0]
            return list(map(matching.of_pixels, views))

        stored = np.flatnonzero(self.of_view)
        pairs = duplicates.from_each(read, rows, of_views)
        for side in range(2):
            views = matching.stacked([pair[side] if pair else None for pair in pairs])
            for own, more in zip(found, matching.matches(views, self.fingerprints[stored])):
                own[:] = sorted({*own, *stored[more].tolist()})
        return found

    def as_entries(self, tasks: int) -> Updates:
        """What stands for the entries of a run's first so many tasks."""
        return {_JOINED: vars(self) | {"task_count": np.array(tasks, np.int32)}}


def described(fingerprints: np.ndarray, **columns: np.ndarray | int) -> Learned:
    """A column is one value for all the images, or one for each. The others are zeros."""
    return _joined([{"fingerprints": fingerprints, **columns}])


def _joined(entries: Sequence[Mapping[str, Tree]]) -> Learned:
    entries = [{"fingerprints": matching.stacked([])}, *entries]
    kinds = {"labels": np.int32, "ids": np.int64, "trained": bool, "held_out": bool}

    def column(name: str, kind: type) -> np.ndarray:
        parts = (np.broadcast_to(e.get(name, 0), len(e["fingerprints"])) for e in entries)
        return np.concatenate([part.astype(kind) for part in parts])

    return Learned(
        fingerprints=np.concatenate([entry["fingerprints"] for entry in entries]),
        **{name: column(name, kind) for name, kind in (kinds | {"of_view": bool}).items()},
    )


def entry_names(state: Mapping[str, Tree]) -> list[str]:
    return sorted(name for name in state if name.startswith(f"{LEARNED}/"))


def learned_by(run: FinishedRun) -> Learned:
    entries = {name: run.state[name] for name in entry_names(run.state)}
    known = _joined(list(entries.values()))
    first = int(entries[_JOINED]["task_count"]) if _JOINED in entries else 0
    if all(f"{LEARNED}/{task}" in entries for task in range(first, len(run.manifest.tasks))):
        return known
    blocks = stored_images.blocks(run)
    return known + _joined(migrations.images_without_fingerprints(run.state, blocks, vars(known)))
