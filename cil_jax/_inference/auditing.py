"""`audit`: the images whose labels the other images contradict.

A model agrees with whatever it was trained on, so its own answers can't judge a label. Each image
is instead classified by its features, from the labels of all the others.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cil_jax._data import examples, memory
from cil_jax._data.identity import matching
from cil_jax._data.sources.catalog import Catalog
from cil_jax._data.sources.folders import FileReader
from cil_jax._data.sources.opening import open_data
from cil_jax._engine.method import PHOTOS
from cil_jax._errors import InputError
from cil_jax._inference import inputs
from cil_jax._inference.predictor import Predictor
from cil_jax._math import leave_one_out
from cil_jax._run.store import learned_images
from cil_jax._run.store.record import Json
from cil_jax._run.task_data import KEPT
from cil_jax._storage import fileio

# The most of a run's own images that serve as evidence. The classes share them, but each has two.
_MOST_STORED = 10_000
_MOST_EMBEDDED = 2000
_log = logging.getLogger(__name__)


class Suspect(NamedTuple):
    name: str  # As in its catalog.
    id: str
    label: str
    suggested: str
    lead: float


def _features(
    predictor: Predictor, catalog: Catalog, rows: np.ndarray, fingerprints: np.ndarray
) -> dict[int, np.ndarray]:
    """Those of each readable row. The ones that the run stores are not computed again."""
    found = {}
    if predictor.method.relearns and "features" in (stored := predictor.run.state[PHOTOS]):
        known = dict(zip(map(bytes, stored["digests"]), stored["features"]))
        digests = map(bytes, matching.digests_in(fingerprints[rows]))
        found = {row: known[key] for row, key in zip(rows.tolist(), digests) if key in known}
    unseen = [row for row in rows.tolist() if row not in found]
    for views, read in inputs.catalog_views(predictor.transform, catalog, unseen, {}):
        found.update(zip(read, predictor.features(views)))
    return found


def _witnesses(
    predictor: Predictor, catalog: Catalog, rows: np.ndarray, fingerprints: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The features and labels of images that the run holds, less the copies of `rows`."""
    run = predictor.run
    learned = predictor.learned
    alike = learned.rows_like(fingerprints[rows], catalog.read, rows.tolist(), predictor.transform)
    copies = learned[np.array([row for found in alike for row in found], int)]
    if predictor.method.relearns and "features" in (stored := run.state[PHOTOS]):
        digests = set(map(bytes, matching.digests_in(copies.fingerprints)))
        others = np.array([bytes(digest) not in digests for digest in stored["digests"]], bool)
        each = max(2, _MOST_STORED // len(predictor.classes))
        chosen = np.flatnonzero(others)[examples.rank_in_class(stored["labels"][others]) < each]
        return stored["features"][chosen], stored["labels"][chosen]
    last = len(run.manifest.tasks) - 1
    shelves = (memory.recall(run.state, last, shelf) for shelf in KEPT.values())
    held = sum(shelves, examples.Examples())
    held = held[~np.isin(held.ids, copies.ids)]
    held = held.first_of_each_class(max(2, _MOST_EMBEDDED // len(predictor.classes)))
    views = examples.column(held, "pixels") if len(held) else np.zeros(0)
    return predictor.features(views), held.labels


def _first_copies(fingerprints: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each image, the first with its label that is a copy of it, which may be itself."""
    firsts = np.arange(len(labels))
    for group in matching.groups_of_copies(fingerprints):
        first_with: dict[int, int] = {}
        firsts[group] = [first_with.setdefault(labels[row], row) for row in group]
    return firsts


def suspects_in(
    predictor: Predictor, catalog: Catalog, rows: np.ndarray, fingerprints: np.ndarray
) -> list[Suspect] | None:
    """Those of `rows` that another class fits better, the most suspect first.

    Args:
        predictor: The run whose features are used, and whose images count as evidence too.
        catalog: The images. Their classes may be new to the run.
        rows: Those to judge.
        fingerprints: Of all the catalog's images.

    Returns:
        None if nothing can be judged, which takes two classes, one of them with two images.
    """
    features = _features(predictor, catalog, rows, fingerprints)
    if not features:
        return None
    rows = np.array(sorted(features))
    held_features, held_labels = _witnesses(predictor, catalog, rows, fingerprints)
    names: Sequence[str] = [catalog.classes[label] for label in catalog.labels[rows]]
    names = [*names, *(predictor.run.manifest.classes[label] for label in held_labels)]
    classes, labels = np.unique(np.array(names, object), return_inverse=True)
    # Copies would vouch for each other, so one stands for them all.
    firsts = _first_copies(fingerprints[rows], labels[: len(rows)])
    distinct, place = np.unique(firsts, return_inverse=True)
    labels = np.concatenate([labels[distinct], labels[len(rows) :]])
    has_company = np.bincount(labels)[labels[place]] > 1
    if len(classes) < 2 or not has_company.any():
        return None
    given = np.stack([features[row] for row in rows[distinct].tolist()])
    found = leave_one_out.rivals(np.concatenate([given, held_features]), labels)
    leads = np.where(has_company, found.leads[place], 0)
    ids = learned_images.described(fingerprints[rows]).names
    suggested = classes[found.labels[place]]
    return [
        Suspect(catalog.names[rows[i]], ids[i], names[i], suggested[i], float(leads[i]))
        for i in np.argsort(-leads, kind="stable")
        if leads[i] > 0
    ]


def audit(predictor: Predictor, data: fileio.PathLike) -> list[Json]:
    catalog = open_data(data)
    rows = np.arange(len(catalog.names))
    found = suspects_in(predictor, catalog, rows, matching.of_files(catalog.read, rows.tolist()))
    if found is None:
        raise InputError(
            f"No label in '{data}' can be judged. That takes two classes, in it or in the run, and "
            "two readable images of a class."
        )
    _log.info("%d of %d images fit another class better than their own", len(found), len(rows))

    def path_of(name: str) -> str:
        """A record of a packed set has only its name."""
        is_file = isinstance(catalog.read, FileReader)
        return str(fileio.resolve(catalog.path) / name) if is_file else name

    return [
        {
            "path": path_of(one.name),
            "label": one.label,
            "suggested": one.suggested,
            "lead": one.lead,
            "id": one.id,
        }
        for one in found
    ]
