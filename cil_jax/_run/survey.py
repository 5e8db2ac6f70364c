"""What adding a data set to a run would change, found without training."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from cil_jax._data import copies
from cil_jax._data.catalog import TRAIN, Catalog, look_alikes
from cil_jax._engine.method import Method
from cil_jax._errors import some_of
from cil_jax._run import stored_photos
from cil_jax._run.folder import FinishedRun

_log = logging.getLogger(__name__)


class Survey(TypedDict):
    new_classes: dict[str, int]  # With their numbers of photos.
    known_classes: dict[str, int]
    look_alikes: list[tuple[str, str]]  # A new name, and a known one.
    already_learned: list[str]
    other_label: list[tuple[str, str]]  # A photo, and the class that the run has it under.
    two_labels: list[list[str]]  # Copies of one photo, in several of the given classes.
    also_in_test: list[str]


def shared_with(
    catalog: Catalog, rows: Sequence[int], other: Catalog, its: Sequence[int]
) -> list[int]:
    """The `rows` whose files are also among `its` rows of the other set."""
    sizes = set(catalog.sizes[rows].tolist()) & set(other.sizes[its].tolist())
    theirs = set(copies.digests(other, [row for row in its if other.sizes[row] in sizes]))
    ours = [row for row in rows if catalog.sizes[row] in sizes]
    return [
        row for row, mark in zip(ours, copies.digests(catalog, ours)) if mark in theirs - {None}
    ]


def survey(
    parent: FinishedRun,
    method: Method,
    catalog: Catalog,
    test: Catalog | None = None,
    test_rows: Sequence[int] = (),
) -> Survey:
    manifest = parent.manifest
    rows = np.flatnonzero(catalog.splits == TRAIN).tolist()
    counts = np.bincount(catalog.labels[rows], minlength=len(catalog.classes)).tolist()
    photos = dict(zip(catalog.classes, counts))
    new = {name: count for name, count in photos.items() if name not in manifest.label_of}
    learned = []
    disputed = []
    for row, held in zip(rows, stored_photos.copies_of(parent, method, catalog.read, rows)):
        given = catalog.classes[catalog.labels[row]]
        held_as = {manifest.classes[stored.label] for stored in held}
        learned += [catalog.names[row]] if given in held_as else []
        disputed += [(catalog.names[row], name) for name in sorted(held_as - {given})]
    leaked = shared_with(catalog, rows, test, test_rows) if test else []
    return Survey(
        new_classes=new,
        known_classes={name: count for name, count in photos.items() if name not in new},
        look_alikes=look_alikes(list(new), manifest.shown),
        already_learned=learned,
        other_label=disputed,
        two_labels=copies.under_two_labels(catalog, rows),
        also_in_test=[catalog.names[row] for row in leaked],
    )


def _about_two_labels(photos: Sequence[Sequence[str]]) -> str:
    listed = some_of(" = ".join(names) for names in photos)
    return f"{len(photos)} photo(s) are in several classes, and are learned as each: {listed}"


def warn_of_two_labels(catalog: Catalog, method: Method) -> None:
    rows = np.flatnonzero(catalog.splits == TRAIN).tolist()
    compared = method.relearns or len(rows) <= copies.MOST_COMPARED
    if compared and (photos := copies.under_two_labels(catalog, rows)):
        _log.warning("%s", _about_two_labels(photos))


def concerns(found: Survey) -> Iterator[str]:
    for name, known in found["look_alikes"]:
        yield f"{name!r} is a new class, apart from the known {known!r}"
    if disputed := found["other_label"]:
        listed = some_of(f"{photo} as {name}" for photo, name in disputed)
        yield (
            f"{len(disputed)} photo(s) were already learned under another label, and would have "
            f"both: {listed}. `edit --relabel` moves a photo"
        )
    if found["two_labels"]:
        yield _about_two_labels(found["two_labels"])
