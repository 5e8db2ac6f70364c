"""Before an `add` trains: what it would change, and which images may judge it."""

import logging

from cil_jax._errors import InputError
from cil_jax._inference.evaluating import TestSet
from cil_jax._inference.predictor import Predictor
from cil_jax._run.operations import add_preview
from cil_jax._run.operations.adding import Addition
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def prepare(
    previous: Predictor, addition: Addition, test_data: fileio.PathLike | None, dry_run: bool
) -> tuple[TestSet | None, add_preview.Survey | None]:
    """The photos to judge on, and the survey unless the addition has finished and its data gone."""
    test = None if test_data is None else TestSet(test_data, addition.classes)
    found = None
    if addition.repeats:
        found = add_preview.survey(
            previous.run, addition.repeats, test.fingerprints if test else None
        )
    elif dry_run:
        raise InputError("That addition has finished, and its photos are gone. Drop --dry_run.")
    if found and not dry_run:
        add_preview.require_one_label(found)
        new = len(found["new_classes"])
        known = len(found["known_classes"])
        _log.info("Adding %d new classes, and more images of %d known ones", new, known)
        for concern in add_preview.concerns(found):
            _log.warning("%s", concern)
    if test and not dry_run:
        test.leave_out(addition.images(), previous.transform)
    return test, found
