"""`evaluate`'s figures and its page."""

import numpy as np
from etils import epath

from cil_jax._errors import InputError
from cil_jax._inference.decision import Decision
from cil_jax._inference.testing import Tested, TestSet
from cil_jax._math import confidence, metrics
from cil_jax._report import findings, pages
from cil_jax._report.gates import Gates
from cil_jax._run import verdict
from cil_jax._run.record import Json
from cil_jax._storage import fileio


def figures(
    decision: Decision, photos: TestSet, tested: Tested, strangers: np.ndarray | None, gates: Gates
) -> Json:
    """`strangers` has the familiarity of pictures of no known class."""
    assert tested.logits is not None
    shares = findings.by_class(tested, decision.classes)
    per_class = {name: share["accuracy"] for name, share in shares.items() if share["images"]}
    best_five = np.argsort(-tested.logits, axis=1, kind="stable")[:, :5]
    found: Json = {
        "accuracy": metrics.percent(tested.correct),
        "top5": metrics.percent((best_five == tested.labels[:, None]).any(1)),
        "calibration_error": confidence.calibration_error(tested.confidences, tested.correct),
        "images": len(tested.labels),
        "variant": decision.variant,
        "per_class": per_class,
        "unmeasured": [name for name in shares if name not in per_class],
        "unknown_classes": photos.unknown_classes,
        "broken_files": photos.broken,
        "trained_on": photos.trained_on,
    }
    if strangers is not None and tested.familiarity is not None:
        found["auroc"] = confidence.auroc(tested.familiarity, strangers)
        found["known_accepted"] = metrics.percent(tested.familiarity >= decision.threshold)
        found["unknown_rejected"] = metrics.percent(strangers < decision.threshold)
    untested = [name for name in photos.given_classes if name not in per_class]
    judged = gates.judge(per_class, untested, accuracy=found["accuracy"])
    return found | {"failures": verdict.failures_in(judged)}


def page_path(given: fileio.PathLike) -> epath.Path:
    path = fileio.resolve(given)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Can't write a page to '{given}'. Give a file name that ends in .html.")
    return path


def write_page(
    path: epath.Path, decision: Decision, tested: Tested, found: Json, gates: Gates
) -> None:
    page = pages.render(
        "evaluation.html",
        found=found,
        gates=gates,
        name=decision.run.path.name,
        id=decision.run.identity(),
        parent=decision.run.manifest.parent_run,
        date=findings.now(),
        overall=findings.share(tested.correct),
        classes=findings.by_class(tested, decision.classes),
        confusions=findings.confusions(tested, decision.classes),
        mistakes=findings.mistakes(tested, decision.classes),
    )
    fileio.make_folder(path.parent)
    fileio.write_whole(path, page)
