"""The release report: what an `add` changed, on the test images that the runs keep."""

import base64
import collections
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np

from cil_jax._data import examples, memory
from cil_jax._data.catalog import TEST
from cil_jax._engine.method import Method
from cil_jax._inference.decision import Decision
from cil_jax._math import metrics
from cil_jax._report import plots
from cil_jax._run.curriculum import KEPT
from cil_jax._run.deriving import unprotected_classes
from cil_jax._run.evaluation import OFFSETS
from cil_jax._run.folder import FinishedRun
from cil_jax._storage import fileio

_LISTED = 10
_TABULATED_OFFSETS = (-6, -4, -2, -1, -0.5, 0, 0.5, 1, 2, 4)


def _cost(decision: Decision) -> dict[str, float]:
    image = np.zeros((1, *[decision.transform.view_size] * 2, 3), np.uint8)
    seconds = []
    for _ in range(6):  # The first compiles.
        began = time.perf_counter()
        decision.logits(image)
        seconds.append(time.perf_counter() - began)
    return {
        "megabytes": sum(leaf.nbytes for leaf in jax.tree.leaves(decision.weights)) / 1e6,
        "milliseconds": 1e3 * statistics.median(seconds[1:]),
    }


def compare(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """From the old model's logits for the old classes' images, and the new model's for all."""
    old_classes = before.shape[1]
    old = labels < old_classes
    is_new_class = np.arange(after.shape[1]) >= old_classes
    was = before.argmax(1) == labels[old]
    now = after.argmax(1) == labels

    def at(offset: float) -> list[float | None]:
        correct = (after + offset * is_new_class).argmax(1) == labels
        return [offset, metrics.percent(correct[old]), metrics.percent(correct[~old])]

    return {
        "old_before": metrics.percent(was),
        "old_after": metrics.percent(now[old]),
        "drop": 100 * int(was.sum() - now[old].sum()) / len(was) if len(was) else None,
        "new_after": metrics.percent(now[~old]),
        "old_images": int(old.sum()),
        "new_images": int((~old).sum()),
        "trade_off": [at(offset) for offset in OFFSETS],
    }


def _page(release: dict[str, Any], run: FinishedRun, **more: Any) -> str:
    curve = np.array(release["trade_off"], float)
    picture = ""
    if np.isfinite(curve).all():
        name = "As --balance moves"
        now = {"This release": curve[OFFSETS.index(0), 1:]}
        figure = plots.trade_off({name: curve[:, 1:]}, {name: now}, "Old", "New")
        picture = base64.b64encode(plots.rendered(figure, "png")).decode()
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = lambda value: "–" if value is None else f"{value:,.1f}"
    template = environment.from_string(Path(__file__).with_name("release.html").read_text("utf-8"))
    dial = [row for row in release["trade_off"] if row[0] in _TABULATED_OFFSETS]
    broken = run.record.broken_files
    device = jax.devices()[0].device_kind
    return template.render(
        **release, **more, name=run.path.name, plot=picture, dial=dial, broken=broken, device=device
    )


def write(parent: FinishedRun, run: FinishedRun, method: Method) -> dict[str, Any]:
    """Writes the run's `release.html`, and returns its figures."""
    previous = Decision(parent, method)
    current = Decision(run, method)
    names = run.manifest.classes
    kept = memory.recall(run.state, len(run.manifest.tasks) - 1, KEPT[TEST])
    labels = kept.labels
    first_new = len(previous.classes)
    views = examples.column(kept, "pixels") if len(kept) else np.zeros(0)
    after = current.logits(views)
    release = compare(previous.logits(views[labels < first_new]), after, labels)
    guesses = after.argmax(1)
    mistakes = collections.Counter(zip(labels[guesses != labels], guesses[guesses != labels]))
    release |= {
        "variant": current.variant,
        "new_classes": {
            names[label]: metrics.percent(guesses[labels == label] == label)
            for label in range(first_new, len(names))
        },
        "confusions": [
            [names[true], names[guess], count, int((labels == true).sum())]
            for (true, guess), count in mistakes.most_common(_LISTED)
        ],
        "unprotected": unprotected_classes(parent),
        "unmeasured": [names[label] for label in np.setdiff1d(range(first_new), labels)],
        "cost_before": _cost(previous),
        "cost_after": _cost(current),
    }
    fileio.write_whole(run.path / "release.html", _page(release, run, old_classes=first_new))
    return release
