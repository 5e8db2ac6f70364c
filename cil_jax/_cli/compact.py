"""`compact`, and its Python twin."""

import argparse
from collections.abc import Mapping

import jax
from tabulate import tabulate

from cil_jax import _api
from cil_jax._data.sources.catalog import TEST
from cil_jax._errors import some_of
from cil_jax._inference.model import Model
from cil_jax._inference.predictor import Predictor
from cil_jax._math import metrics
from cil_jax._report.finishing import finish
from cil_jax._run.operations import compacting
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio

_ROWS = {
    "accuracy": "Accuracy (%)",
    "branches": "Branches",
    "parameters": "Parameters",
    "megabytes": "Model size (MB)",
}


def _measured(predictor: Predictor) -> Json:
    """On the test photos that the run keeps, which its parent and it have in common."""
    views, classes = predictor.kept(TEST)
    return {
        "accuracy": metrics.percent(predictor.scored(views).logits.argmax(1) == classes),
        "images": len(classes),
        "branches": len(predictor.run.manifest.tasks),
        "parameters": predictor.run.record.sizes["parameters"],
        "megabytes": sum(leaf.nbytes for leaf in jax.tree.leaves(predictor.weights)) / 1e6,
    }


def compact(
    run: fileio.PathLike | Model,
    workdir: fileio.PathLike,
    images: fileio.PathLike | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    trust_method: bool = False,
) -> Json:
    """Distils a fusion run's branches into one network, as a new run.

    Args:
        run: A finished run's folder, or a model loaded from one. It is left untouched.
        workdir: The new run's folder.
        images: A folder of photos to learn from beside the exemplars. They need no labels.
        overrides: Values for dotted keys. The distillation's recipe is `base.*`.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`. Under "compaction", `before` and `after` each have the
        `accuracy` on the run's held-out `images`, `branches`, `parameters` and `megabytes`.
    """
    parent, method = _api._opened(run, trust_method)
    results = compacting.compact(parent, method, workdir, images, overrides or {})
    student = Predictor(run_folder.open_finished(workdir), method)
    if jax.process_index() == 0:
        before = _measured(Predictor(parent, method))
        results["compaction"] = {"before": before, "after": _measured(student)}
    return finish(results, workdir, student)


def run_compact(flags: argparse.Namespace) -> None:
    results = compact(
        flags.run, flags.workdir, flags.images, flags.overrides, trust_method=flags.trust_method
    )
    if jax.process_index():
        return
    before = results["compaction"]["before"]
    after = results["compaction"]["after"]

    def text(value: float | None) -> str:
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"

    rows = [[title, text(before[key]), text(after[key])] for key, title in _ROWS.items()]
    align = ("left", "right", "right")
    print(tabulate(rows, ["", "Before", "After"], disable_numparse=True, colalign=align))
    if after["images"]:
        drop = before["accuracy"] - after["accuracy"]
        change = f"lost {drop:.2f}" if drop >= 0 else f"gained {-drop:.2f}"
        print(f"\nIt {change} points, on the {after['images']:,} held-out photos of the run.")
    else:
        print("\nThe run keeps no held-out photo, so use `evaluate` to measure what was lost.")
    if broken := results["broken_files"]:
        print(f"{len(broken)} broken image(s) were skipped: {some_of(broken)}")
    print(f"The run, with {len(results['classes'])} classes, is in '{flags.workdir}'.")
