"""The release report: what an `add` changed, and whether that passes the gates."""

import statistics
import time
from typing import NamedTuple

import jax
import numpy as np

from cil_jax._data.sources.catalog import TEST
from cil_jax._inference import findings
from cil_jax._inference.evaluating import Tested, TestSet
from cil_jax._inference.gates import Gates
from cil_jax._inference.predictor import Predictor, scoring_together
from cil_jax._math import metrics
from cil_jax._report import pages
from cil_jax._run.evaluation import OFFSETS
from cil_jax._run.operations.adding import unprotected_classes
from cil_jax._run.operations.deriving import lineage
from cil_jax._run.store import verdict
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio

PAGE = "release.html"
_TABULATED_OFFSETS = (-6, -4, -2, -1, -0.5, 0, 0.5, 1, 2, 4)
_TIMED_PASSES = 3


class Evidence(NamedTuple):
    """The parent's answers for its own classes' photos, and the new run's for those and more."""

    before: Tested
    after: Tested
    source: str  # "test", "held_out" or "cross_validation"


def _rows(tested: Tested, rows: np.ndarray) -> Tested:
    return Tested(tested.labels[rows], tested.guesses[rows], tested.confidences[rows])


def _cross_validated(predictor: Predictor) -> tuple[Tested, np.ndarray]:
    """The answers of a method that relearns, and whether each is of a held-out, shown image."""
    found = Tested(**predictor.run.state["cross_validation"])
    labels, guesses = predictor.outputs.of_label[[found.labels, found.guesses]]
    return Tested(labels, guesses, found.confidences), (found.guesses >= 0) & (labels >= 0)


def _by_cross_validation(previous: Predictor, current: Predictor) -> Evidence:
    before, measured_before = _cross_validated(previous)
    after, measured = _cross_validated(current)
    inherited = len(before.labels)  # The parent's photos come first.
    measured[:inherited] &= measured_before
    measured[inherited:] &= after.labels[inherited:] >= len(previous.classes)
    return Evidence(_rows(before, measured[:inherited]), _rows(after, measured), "cross_validation")


def _gathered(previous: Predictor, current: Predictor, test: TestSet | None) -> Evidence:
    if test is None and current.method.relearns:
        return _by_cross_validation(previous, current)
    if test:
        before, after = test.test([previous, current])
    else:
        views, labels = current.kept(TEST)
        score = scoring_together([previous, current])
        scored = score(views) if len(views) else [previous.scored(views), current.scored(views)]
        before, after = (Tested.of(labels, each.logits) for each in scored)
    old = _rows(before, before.labels < len(previous.classes))
    return Evidence(old, after, "test" if test else "held_out")


def compare(before: Tested, after: Tested, old_classes: int) -> Json:
    old = after.labels < old_classes
    was = before.correct
    now = after.correct
    figures = {
        "old_before": metrics.percent(was),
        "old_after": metrics.percent(now[old]),
        "drop": 100 * int(was.sum() - now[old].sum()) / len(was) if len(was) else None,
        "new_after": metrics.percent(now[~old]),
        "old_images": int(old.sum()),
        "new_images": int((~old).sum()),
    }
    if (logits := after.logits) is None:
        return figures | {"trade_off": []}
    is_new_class = np.arange(logits.shape[1]) >= old_classes

    def at(offset: float) -> list[float | None]:
        correct = (logits + offset * is_new_class).argmax(1) == after.labels
        return [offset, metrics.percent(correct[old]), metrics.percent(correct[~old])]

    return figures | {"trade_off": [at(offset) for offset in OFFSETS]}


def _milliseconds(predictor: Predictor) -> float:
    image = np.zeros((1, *[predictor.transform.view_size] * 2, 3), np.uint8)
    predictor.scored(image)  # This compiles.
    seconds = []
    for _ in range(_TIMED_PASSES):
        began = time.perf_counter()
        predictor.scored(image)
        seconds.append(time.perf_counter() - began)
    return 1e3 * statistics.median(seconds)


def _costs(previous: Predictor, current: Predictor) -> Json:
    after = _milliseconds(current)
    # A method that relearns changes only its head, which takes no time beside its backbone.
    before = None if current.method.relearns else _milliseconds(previous)
    return {
        "cost_before": {"megabytes": previous.megabytes, "milliseconds": before},
        "cost_after": {"megabytes": current.megabytes, "milliseconds": after},
    }


def _trade_off_plot(trade_off: list[list[float | None]]) -> str:
    curve = np.array(trade_off, float)
    if not (len(curve) and np.isfinite(curve).all()):
        return ""
    from cil_jax._report import plots

    name = "As --balance moves"
    now = {"This release": curve[OFFSETS.index(0), 1:]}
    figure = plots.trade_off({name: curve[:, 1:]}, {name: now}, "Old", "New")
    return pages.inline(plots.rendered(figure, "png"))


def _scope(unmeasured: list[str], old_classes: int, source: str) -> str:
    """What the verdict rests on."""
    counted = f"{len(unmeasured):,} of {old_classes:,} old class(es) were not tested."
    return counted if source == "test" else f"Only training photos were at hand, and {counted}"


def _unclaimed(shares: dict[str, findings.Share]) -> dict[str, findings.Share]:
    """A class's training photos may all be of one scene, so they say nothing of its accuracy."""
    return {
        name: findings.Share(accuracy=None, interval=None, images=share["images"])
        for name, share in shares.items()
    }


def write(
    previous: Predictor,
    current: Predictor,
    test: TestSet | None,
    gates: Gates,
    suspects: list[Json] | None,
) -> Json:
    """Stores the current run's verdict, writes its page, and returns its figures."""
    run = current.run
    names = current.classes
    old_classes = len(previous.classes)
    before, after, source = _gathered(previous, current, test)
    shares_before = findings.by_class(before, previous.classes)
    shares = findings.by_class(after, names)
    if not test:
        shares_before = _unclaimed(shares_before)
        shares = _unclaimed(shares)
    accuracies = {name: share["accuracy"] for name, share in shares.items()}
    release = compare(before, after, old_classes) | _costs(previous, current)
    unmeasured = [name for name in previous.classes if not shares[name]["images"]]
    due = {*names[old_classes:], *(test.given_classes if test else ())}
    untested = [name for name in names if name in due and not shares[name]["images"]]
    judged = gates.judge(accuracies if test else None, untested, drop=release["drop"])
    tested = [name for name in names if shares[name]["images"]]
    judged = verdict.with_unanswered(
        judged, verdict.inherited_by(run), tested, {*names} - {*tested}
    )
    own = verdict.updated(verdict.stored_in(run.path), judged)
    verdict.store(run.path, own)
    standing = verdict.verdict_of(run)
    release |= {
        "variant": current.variant,
        "tested_on": source,
        "gates": gates.given,
        "gate": verdict.status_of(standing),
        "failures": verdict.failures_in(own),
        "inherited_failures": verdict.failures_in(
            {name: finding for name, finding in standing.items() if finding != own.get(name)}
        ),
        "scope": _scope(unmeasured, old_classes, source),
        "classes": {n: {"before": shares_before.get(n), "after": shares[n]} for n in names},
        "new_classes": {name: accuracies[name] for name in names[old_classes:]},
        "confusions": findings.confusions(after, names) if test else [],
        "unprotected": unprotected_classes(run, current.method),
        "suspects": suspects,
        "unmeasured": unmeasured,
        "trained_on": len(test.trained_on) if test else 0,
        "broken_test_images": len(test.broken) if test else 0,
    }
    page = pages.render(
        PAGE,
        release=release,
        gates=gates,
        name=run.path.name,
        id=run.identity(),
        parent=previous.run,
        # Runs of formats 1 and 2 recorded none, but their parent is at hand.
        history=run.manifest.history or lineage(previous.run)["history"],
        old_before=findings.share(before.correct),
        old_after=findings.share(after.correct[after.labels < old_classes]),
        new_after=findings.share(after.correct[after.labels >= old_classes]),
        broken=list(run.record.broken_files),
        plot=_trade_off_plot(release["trade_off"]),
        dial=[row for row in release["trade_off"] if row[0] in _TABULATED_OFFSETS],
        device=jax.devices()[0].device_kind,
    )
    fileio.write_whole(run.path / PAGE, page)
    return release
