"""`add` and `compact` from end to end: the operation, and then the measure of what it changed."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import jax
import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.sources.catalog import TEST, TRAIN, Catalog
from cil_jax._errors import InputError, some_of
from cil_jax._inference import auditing, inputs, release
from cil_jax._inference.evaluating import TestSet
from cil_jax._inference.finishing import finish
from cil_jax._inference.gates import Gates
from cil_jax._inference.predictor import Predictor
from cil_jax._math import metrics
from cil_jax._run.operations import add_preview, compacting, label_checks
from cil_jax._run.operations.adding import Addition, require_defended
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json
from cil_jax._run.store.results import FORMAT as RESULTS_FORMAT
from cil_jax._storage import fileio

_MOST_SUSPECTS = 10
_log = logging.getLogger(__name__)


def _announce(found: add_preview.Preview) -> None:
    new = len(found["new_classes"])
    known = len(found["known_classes"])
    _log.info("Adding %d new classes, and more images of %d known ones", new, known)
    if forgotten := found["forgotten"]:
        names = some_of(forgotten)
        _log.warning("%d photo(s) were forgotten, and are left out: %s", len(forgotten), names)


def _stored_release(workdir: fileio.PathLike) -> Json:
    """That of an addition which is being repeated; otherwise empty."""
    with suppress(InputError, KeyError):
        path = fileio.resolve(workdir) / "results.json"
        return fileio.read_versioned(path, RESULTS_FORMAT)["release"]
    return {}


def _suspects(previous: Predictor, current: Predictor, addition: Addition) -> list[Json] | None:
    """The added images whose labels are most in doubt. None if they can't be judged."""
    if addition.repeats is None:  # The folder is gone, so the earlier finding stands.
        return _stored_release(current.run.path).get("suspects")
    # A network that was trained on a wrong label has bent its features to fit it.
    judge = current if current.method.relearns else previous
    if not judge.has_features:
        return None
    repeats = addition.repeats
    rows = np.flatnonzero(addition.splits == TRAIN)
    rows = rows[matching.digests_in(repeats.fingerprints[rows]).any(1)]
    found = auditing.suspects_in(judge, repeats.catalog, rows, repeats.fingerprints)
    if found is None:
        return None
    # A table may give whole paths, which a run that is shared must not hold.
    return [
        one._replace(name="/".join(one.name.split("/")[-2:]))._asdict()
        for one in found[:_MOST_SUSPECTS]
    ]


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
        if not run_folder.has_saved(fileio.resolve(workdir)):  # What has begun may finish.
            add_preview.require_one_label(found)
            add_preview.require_distinct_names(found)
            label_checks.require_clear_classes(addition.repeats.catalog, previous.classes)
            require_defended(previous.run, previous.method, found["known_classes"])
        _announce(found)
    elif dry_run:
        raise InputError("That addition has finished, and its photos are gone. Drop --dry_run.")
    if test:
        test.leave_out(addition.images(), previous.transform)
    earlier = _stored_release(workdir)
    results = addition.run(gates.unjudged())
    if jax.process_index():
        return results
    current = Predictor(run_folder.open_finished(workdir), previous.method)
    if not (test or gates.given) and earlier.get("tested_on") == "test" and "scope" in earlier:
        return finish(results | {"release": earlier}, workdir, current)  # It has better evidence.
    suspects = _suspects(previous, current, addition)
    results["release"] = release.write(previous, current, test, gates, suspects)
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
    def count_classes(catalog: Catalog) -> Counter[str]:
        rows = np.flatnonzero(catalog.splits == TRAIN).tolist()
        batches = inputs.catalog_views(teacher.transform, catalog, rows, {})
        guesses = (teacher.scored(views).logits.argmax(1) for views, _ in batches)
        return Counter(teacher.classes[guess] for batch in guesses for guess in batch)

    results = compacting.compact(
        teacher.run, teacher.method, workdir, images, overrides, count_classes
    )
    if jax.process_index():
        return results
    student = Predictor(run_folder.open_finished(workdir), teacher.method)
    measured = {"before": _accuracy_and_size(teacher), "after": _accuracy_and_size(student)}
    return finish(results | {"compaction": measured}, workdir, student)
