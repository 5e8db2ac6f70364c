"""`add` and `compact` from end to end: the operation, and then the measure of what it changed."""

import logging
from collections.abc import Mapping

import jax

from cil_jax._data.sources.catalog import TEST
from cil_jax._errors import InputError
from cil_jax._inference import release
from cil_jax._inference.evaluating import TestSet
from cil_jax._inference.finishing import finish
from cil_jax._inference.gates import Gates
from cil_jax._inference.predictor import Predictor
from cil_jax._math import metrics
from cil_jax._run.operations import add_preview, compacting
from cil_jax._run.operations.adding import Addition
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def _announce(found: add_preview.Preview) -> None:
    new = len(found["new_classes"])
    known = len(found["known_classes"])
    _log.info("Adding %d new classes, and more images of %d known ones", new, known)
    for concern in add_preview.concerns(found):
        _log.warning("%s", concern)


def add(
    previous: Predictor,
    data: fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, object],
    test_data: fileio.PathLike | None,
    gates: Gates,
    dry_run: bool,
) -> Json:
    """Returns the new run's results, or with `dry_run` what would change."""
    addition = Addition(previous.run, previous.method, data, workdir, overrides)
    test = None if test_data is None else TestSet(test_data, addition.classes)
    if addition.repeats:
        fingerprints = test.fingerprints if test else None
        found = add_preview.preview(previous.run, addition.repeats, fingerprints)
        if dry_run:
            return dict(found)
        add_preview.require_one_label(found)
        _announce(found)
    elif dry_run:
        raise InputError("That addition has finished, and its photos are gone. Drop --dry_run.")
    if test:
        test.leave_out(addition.images(), previous.transform)
    results = addition.run(gates.unjudged())
    if jax.process_index():
        return results
    current = Predictor(run_folder.open_finished(workdir), previous.method)
    results["release"] = release.write(previous, current, test, gates)
    return finish(results, workdir, current)


def _accuracy_and_size(predictor: Predictor) -> Json:
    """The accuracy is on the test images that the run keeps, which compacting doesn't change."""
    views, classes = predictor.kept(TEST)
    return {
        "accuracy": metrics.percent(predictor.scored(views).logits.argmax(1) == classes),
        "images": len(classes),
        "branches": len(predictor.run.manifest.tasks),
        "parameters": predictor.run.record.sizes["parameters"],
        "megabytes": predictor.megabytes,
    }


def compact(
    teacher: Predictor,
    workdir: fileio.PathLike,
    images: fileio.PathLike | None,
    overrides: Mapping[str, object],
) -> Json:
    results = compacting.compact(teacher.run, teacher.method, workdir, images, overrides)
    if jax.process_index():
        return results
    student = Predictor(run_folder.open_finished(workdir), teacher.method)
    measured = {"before": _accuracy_and_size(teacher), "after": _accuracy_and_size(student)}
    return finish(results | {"compaction": measured}, workdir, student)
