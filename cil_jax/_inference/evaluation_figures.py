"""`evaluate`'s figures and its page."""

import numpy as np
from etils import epath

from cil_jax._errors import InputError
from cil_jax._inference import findings
from cil_jax._inference.evaluating import Tested, TestSet
from cil_jax._inference.gates import Gates
from cil_jax._inference.predictor import Predictor
from cil_jax._math import confidence, metrics
from cil_jax._report import pages
from cil_jax._run.store import verdict
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio


def figures(
    predictor: Predictor,
    test: TestSet,
    tested: Tested,
    unknown: np.ndarray | None,
    gates: Gates,
) -> Json:
    """`unknown` has the familiarity of images of no known class."""
    assert tested.logits is not None
    shares = findings.by_class(tested, predictor.classes)
    per_class = {name: share["accuracy"] for name, share in shares.items() if share["images"]}
    best_five = np.argsort(-tested.logits, axis=1, kind="stable")[:, :5]
    found: Json = {
        "accuracy": metrics.percent(tested.correct),
        "top5": metrics.percent((best_five == tested.labels[:, None]).any(1)),
        "calibration_error": confidence.calibration_error(tested.confidences, tested.correct),
        "images": len(tested.labels),
        "variant": predictor.variant,
        "per_class": per_class,
        "unmeasured": [name for name in shares if name not in per_class],
        "unknown_classes": test.unknown_classes,
        "broken_files": test.broken,
        "trained_on": test.trained_on,
    }
    if unknown is not None and tested.familiarity is not None:
        found["auroc"] = confidence.auroc(tested.familiarity, unknown)
        found["known_accepted"] = metrics.percent(tested.familiarity >= predictor.threshold)
        found["unknown_rejected"] = metrics.percent(unknown < predictor.threshold)
    untested = [name for name in test.given_classes if name not in per_class]
    judged = gates.judge(per_class, untested, accuracy=found["accuracy"])
    return found | {"failures": verdict.failures_in(judged)}


def page_path(given: fileio.PathLike) -> epath.Path:
    path = fileio.resolve(given)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Can't write a page to '{given}'. Give a file name that ends in .html.")
    return path


def write_page(
    path: epath.Path, predictor: Predictor, tested: Tested, found: Json, gates: Gates
) -> None:
    page = pages.render(
        "evaluation.html",
        found=found,
        gates=gates,
        name=predictor.run.path.name,
        id=predictor.run.identity(),
        parent=predictor.run.manifest.parent_run,
        overall=findings.share(tested.correct),
        classes=findings.by_class(tested, predictor.classes),
        confusions=findings.confusions(tested, predictor.classes),
        mistakes=findings.mistakes(tested, predictor.classes),
    )
    fileio.make_folder(path.parent)
    fileio.write_whole(path, page)
