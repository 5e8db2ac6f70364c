"""What adding a data set to a run would change, found without training."""

from typing import TypedDict

import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.sources.catalog import TRAIN, look_alikes
from cil_jax._errors import InputError, some_of
from cil_jax._run.operations import label_checks
from cil_jax._run.operations.repeated_images import Repeats
from cil_jax._run.store.run_folder import FinishedRun

_MOST_NAMED = 8


class Preview(TypedDict):
    new_classes: dict[str, int]  # With their numbers of photos.
    known_classes: dict[str, int]
    look_alikes: list[tuple[str, str]]  # A new name, and a known one.
    already_learned: list[str]
    other_label: list[tuple[str, str]]  # A photo, and the class that the run has it under.
    two_labels: list[list[str]]  # Copies of one photo, in several of the given classes.
    also_in_test: list[str]
    forgotten: list[str]  # Copies of images that `edit` was told to forget. They are left out.


def preview(parent: FinishedRun, repeats: Repeats, test: np.ndarray | None = None) -> Preview:
    """`test` has the fingerprints of the test images."""
    manifest = parent.manifest
    catalog = repeats.catalog
    forgotten = repeats.forgotten
    rows = np.flatnonzero((catalog.splits == TRAIN) & ~forgotten)
    counts = np.bincount(catalog.labels[rows], minlength=len(catalog.classes)).tolist()
    photos = {name: count for name, count in zip(catalog.classes, counts) if count}
    new = {name: count for name, count in photos.items() if name not in manifest.label_of}
    learned = []
    disputed = []
    for row in rows.tolist():
        given = catalog.classes[catalog.labels[row]]
        held_as = {manifest.classes[label] for label in repeats.learned.labels[repeats.copies[row]]}
        if given in held_as:
            learned.append(catalog.names[row])
        else:
            disputed += [(catalog.names[row], name) for name in sorted(held_as)]
    fingerprints = repeats.fingerprints[rows]
    twice = (rows[group] for group in matching.groups_of_copies(fingerprints))
    leaked = [] if test is None else matching.matches(fingerprints, test)
    return Preview(
        new_classes=new,
        known_classes={name: count for name, count in photos.items() if name not in new},
        look_alikes=look_alikes(list(new), [*manifest.shown, *manifest.retired]),
        already_learned=learned,
        other_label=disputed,
        two_labels=[
            [catalog.names[row] for row in same]
            for same in twice
            if len(set(catalog.labels[same])) > 1
        ],
        also_in_test=[catalog.names[row] for row, found in zip(rows.tolist(), leaked) if found],
        forgotten=[catalog.names[row] for row in np.flatnonzero(forgotten).tolist()],
    )


def require_one_label(found: Preview) -> None:
    if disputed := found["other_label"]:
        listed = some_of(f"{photo}, learned as {name}" for photo, name in disputed)
        raise InputError(
            f"{len(disputed)} photo(s) are in the run under another label: {listed}. Nothing was "
            "written. Move each first with `cil-jax edit --relabel=PATH=CLASS`, or take it out of "
            "the folder. If its class is new, add that without the photo, and relabel it then."
        )
    label_checks.require_one_class_each(found["two_labels"])


def require_distinct_names(found: Preview) -> None:
    if alike := found["look_alikes"]:
        listed = ", ".join(f"{new!r} and {known!r}" for new, known in alike[:_MOST_NAMED])
        raise InputError(
            f"{len(alike)} new class(es) differ from a known one only in case or spacing: "
            f"{listed}. Nothing was written. Give each the known name, or one that tells it apart."
        )
