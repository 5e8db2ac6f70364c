"""Before an `add` trains: what it would change, and whether its gates can be measured."""

import logging

from cil_jax._data.catalog import TRAIN
from cil_jax._errors import InputError, some_of
from cil_jax._inference.decision import Decision
from cil_jax._inference.testing import TestSet
from cil_jax._report import release
from cil_jax._report.gates import Gates
from cil_jax._run import stored_photos, survey
from cil_jax._run.adding import Addition
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def _require_measurable(previous: Decision, test: TestSet | None, gates: Gates) -> None:
    parent = previous.run
    if gates.max_drop is None:
        return
    if test:
        if not (test.labels[test.rows] < len(previous.classes)).any():
            raise InputError(
                f"--max_drop can't be measured: '{test.catalog.path}' has no test photo of an old "
                f"class, such as {some_of(previous.classes, 3)}. Add some, or remove the flag."
            )
        return
    if previous.method.relearns:
        testable = bool((release.cross_validated(parent).guesses >= 0).any())
    else:
        testable = stored_photos.keeps_test_images(parent)
    if not testable:
        raise InputError(
            f"--max_drop can't be measured: '{parent.path}' keeps no held-out image of its "
            "classes. Give --test with labelled photos, or remove the flag."
        )


def _leave_out_learned(previous: Decision, addition: Addition, test: TestSet) -> None:
    """A photo that was trained on would flatter the model."""
    learned = set()
    if catalog := addition.catalog:
        trained = [row for row, split in enumerate(catalog.splits) if split == TRAIN]
        learned |= set(survey.shared_with(test.catalog, test.rows, catalog, trained))
    held = stored_photos.copies_of(previous.run, previous.method, test.catalog.read, test.rows)
    learned |= {row for row, found in zip(test.rows, held) if any(c.trained for c in found)}
    names = some_of(test.catalog.names[row] for row in sorted(learned))
    if len(learned) == len(test.rows):
        raise InputError(f"Every photo of --test is a training photo: {names}. Give others.")
    if learned:
        _log.warning("%d test photo(s) are trained on, and are left out: %s", len(learned), names)
    test.rows = [row for row in test.rows if row not in learned]


def prepare(
    previous: Decision,
    addition: Addition,
    test_data: fileio.PathLike | None,
    gates: Gates,
    dry_run: bool,
) -> tuple[TestSet | None, survey.Survey | None]:
    """The photos to judge on, and the survey unless the addition has finished and its data gone."""
    test = None if test_data is None else TestSet(test_data, addition.classes)
    found = None
    if addition.catalog:
        against = (test.catalog, test.rows) if test else (None, [])
        found = survey.survey(previous.run, previous.method, addition.catalog, *against)
    elif dry_run:
        raise InputError("That addition has finished, and its photos are gone. Drop --dry_run.")
    if found and not dry_run:
        new = len(found["new_classes"])
        known = len(found["known_classes"])
        _log.info("Adding %d new classes, and more images of %d known ones", new, known)
        for concern in survey.concerns(found):
            _log.warning("%s", concern)
    if test and not dry_run:
        _leave_out_learned(previous, addition, test)
    _require_measurable(previous, test, gates)
    return test, found
