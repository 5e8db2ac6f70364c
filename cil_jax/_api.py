"""The public functions: one for each command, which the command calls.

In the examples, `photos`, `more` and `checked` are folders of class folders, and `run` is a run of
the method `probe` that has learned the classes "blue" and "red" of `photos`.
"""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from typing import TypedDict, Unpack

from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._data.identity import checking
from cil_jax._data.sources.opening import open_data
from cil_jax._data.sources.packed import packing
from cil_jax._engine.method import Method
from cil_jax._errors import InputError
from cil_jax._inference import auditing, releasing
from cil_jax._inference.finishing import finish
from cil_jax._inference.gates import Gates
from cil_jax._inference.model import Model
from cil_jax._inference.predictor import Predictor, finite
from cil_jax._run.operations import (
    deriving,
    describing,
    edit_request,
    editing,
    importing,
    sizing,
    training,
)
from cil_jax._run.store import run_folder, trust, verdict
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


class _LoadOptions(TypedDict, total=False):
    variant: str | None
    balance: float | None
    new_since: int | None
    threshold: float | None
    trust_method: bool


def _finished(run: fileio.PathLike | Model) -> run_folder.FinishedRun:
    if not isinstance(run, Model):
        return run_folder.open_finished(run)
    run._predictor.run.require_in_place()
    return run._predictor.run


def _opened(run: fileio.PathLike | Model, trusted: bool) -> tuple[run_folder.FinishedRun, Method]:
    finished = _finished(run)
    method = run._predictor.method if isinstance(run, Model) else trust.method_of(finished, trusted)
    if failures := verdict.failures_in(verdict.verdict_of(finished)):
        _log.warning("'%s' has a failed gate. %s", finished.path, " ".join(failures))
    return finished, method


def train(
    config: ConfigDict | fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, object] | None = None,
    *,
    dry_run: bool = False,
) -> Json:
    """Starts or resumes a run.

    Args:
        config: A config, its file or a shipped name.
        workdir: The run's folder.
        overrides: Values for dotted keys.
        dry_run: Check and size the run, but train and write nothing.

    Returns:
        The content of its `results.json`. A dry run returns its `stages`, the `needed_bytes` and
        `available_bytes` of a device, and `failure`, a sentence if it doesn't fit and else None.

    Example:
        >>> cil_jax.train(config, "trained", {"data.path": "photos"})["classes"]
        ['blue', 'red']
    """
    loaded = config if isinstance(config, ConfigDict) else loading.load_config(str(config))
    loaded = loading.override(loaded, overrides or {})
    if dry_run:
        return sizing.size_run(loaded, workdir)
    return finish(training.train(loaded, workdir), workdir)


def refit(
    run: fileio.PathLike | Model,
    workdir: fileio.PathLike,
    overrides: Mapping[str, object] | None = None,
    *,
    trust_method: bool = False,
) -> Json:
    """Fits score fusion's combiner again on the same branches, as a new run.

    Args:
        run: A finished fusion run's folder, or a model loaded from one. It is left untouched.
        workdir: The new run's folder.
        overrides: Values for the keys `fusion.*` and `memory.*`, such as {"fusion.mirror": True}.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`.
    """
    trusted = trust_method or isinstance(run, Model)
    return finish(deriving.refit(_finished(run).path, workdir, overrides or {}, trusted), workdir)


def import_model(
    weights: fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, object] | None = None,
    *,
    labels: fileio.PathLike | None = None,
    exemplars: fileio.PathLike | None = None,
) -> Json:
    """Makes a run of a classifier that was trained elsewhere. The command is `import`.

    Args:
        weights: A hub name, a model's folder or a safetensors file.
        workdir: The run's folder.
        overrides: Values for dotted keys.
        labels: A file with a class name on each line, in label order. By default the model's own.
        exemplars: Class folders with a few images of some of its classes, which `add` needs.

    Returns:
        The content of `results.json`.
    """
    names, images = (os.fspath(path) if path else None for path in (labels, exemplars))
    results = importing.import_weights(os.fspath(weights), workdir, names, images, overrides or {})
    return finish(results, workdir)


def add(
    run: fileio.PathLike | Model,
    images: fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, object] | None = None,
    *,
    test: fileio.PathLike | None = None,
    max_drop: float | None = None,
    min_class_accuracy: float | None = None,
    dry_run: bool = False,
    trust_method: bool = False,
) -> Json:
    """Learns more classes as a new run, and writes its `release.html`.

    Args:
        run: A finished run's folder, or a model loaded from one. It is left untouched.
        images: A folder of class folders, or a table of paths and labels.
        workdir: The new run's folder.
        overrides: Values for dotted keys.
        test: Labelled images to judge the release on, instead of some of the training images.
        max_drop: A gate on the points that the old classes lose.
        min_class_accuracy: A gate on every class of `test`, in percent.
        dry_run: Write nothing, and return what would change.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`. Under "release" it has the report's figures, among them
        `failures`, a sentence for each cause of a failed gate, and `drop`, the points that the old
        classes lost, or None if none of their images could be tested. Any gate fails if a new
        class went untested.

    Example:
        >>> results = cil_jax.add("run", "more", "added", test="checked", max_drop=5)
        >>> results["classes"], results["release"]["gate"]
        (['blue', 'red', 'green'], 'passed')
    """
    gates = Gates(max_drop=max_drop, min_class_accuracy=min_class_accuracy)
    previous = Predictor(*_opened(run, trust_method))  # Both runs are judged by their default rule.
    return releasing.add(previous, images, workdir, overrides or {}, test, gates, dry_run)


def edit(
    run: fileio.PathLike | Model,
    workdir: fileio.PathLike,
    *,
    remove: str | Iterable[str] = (),
    retire: str | Iterable[str] = (),
    rename: edit_request.Pairs = (),
    forget: fileio.PathLike | Iterable[fileio.PathLike] = (),
    relabel: edit_request.Pairs = (),
    balance: float | None = None,
    new_since: int = 1,
    threshold: float | None = None,
    trust_method: bool = False,
) -> Json:
    """Corrects a run's classes or images, as a new run.

    Args:
        run: A finished run's folder, or a model loaded from one. It is left untouched.
        workdir: The new run's folder.
        remove: Classes to drop, with their stored images.
        retire: Classes that are no longer given as an answer. The run still recognises their
            images, and so calls them unknown instead of taking them for a similar class.
        rename: Old names and new ones. A name that a class already has merges the two.
        forget: Images, folders of them, or ids that `info` lists. Every copy of each is dropped,
            and left out of later additions.
        relabel: Images, folders or ids, and their right classes.
        balance: With `new_since`, saved as `load`'s default.
        new_since: As in `load`.
        threshold: Saved as `load`'s default.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`.

    Example:
        >>> cil_jax.edit("run", "edited", rename={"red": "crimson"})["classes"]
        ['blue', 'crimson']
    """
    parent, method = _opened(run, trust_method)
    shown, retired = parent.manifest.shown, list(parent.manifest.retired)
    wanted = edit_request.checked(shown, retired, remove, retire, rename, forget, relabel)
    serving: Json = {} if threshold is None else {"threshold": finite("threshold", threshold)}
    if balance is not None:
        serving |= {"balance": finite("balance", balance), "new_since": new_since}
    return finish(editing.edit(parent, method, workdir, wanted, serving), workdir)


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
        images: A folder of images to learn from beside the exemplars. They need no labels.
        overrides: Values for dotted keys. The distillation's recipe is `base.*`.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`. Under "compaction", `before` and `after` each have the
        `accuracy` on the run's held-out `images`, `branches`, `parameters` and `megabytes`.
    """
    teacher = Predictor(*_opened(run, trust_method))
    return releasing.compact(teacher, workdir, images, overrides or {})


def info(run: fileio.PathLike | Model, *, photos: bool = False) -> Json:
    """What a finished run is, where it came from, and what it holds.

    Args:
        run: Its folder, or a model loaded from it.
        photos: Also list the `id` and `label` of each image that it has learned, under `photos`,
            and of each that it holds out, under `held_out`; and the ids of the `forgotten` ones.

    Returns:
        Its `id`, its `parent`'s or None, `classes`, `gate` ("passed", "failed" or "none"),
        `stored_photos` (the images whose pixels it holds) and more.

    Example:
        >>> cil_jax.info("run")["gate"]
        'none'
    """
    finished = _finished(run)
    return describing.describe(finished) | (describing.list_images(finished) if photos else {})


def load(
    run: fileio.PathLike,
    variant: str | None = None,
    balance: float | None = None,
    new_since: int | None = None,
    *,
    threshold: float | None = None,
    trust_method: bool = False,
) -> Model:
    """Loads a finished run, to predict, evaluate or export.

    Args:
        run: Its folder.
        variant: The decision rule; by default the first.
        balance: Added to the logits of the new classes; by default the saved one, or 0.
        new_since: The first step whose classes count as new; -1 is the latest. By default the
            saved one, or 1.
        threshold: The least familiarity of a known image; by default the saved one, or 0.
        trust_method: Run the method file that it names, though you haven't trained with it here.

    Example:
        >>> cil_jax.load("run").classes
        ['blue', 'red']
    """
    finished, method = _opened(run, trust_method)
    return Model(Predictor(finished, method, variant, balance, new_since, threshold))


def predict(
    run: fileio.PathLike,
    images: object,
    top_k: int = 5,
    *,
    keep_broken: bool = False,
    **options: Unpack[_LoadOptions],
) -> list[Json]:
    """Loads a run with the `options` of `load`, and calls `Model.predict`.

    Example:
        >>> cil_jax.predict("run", "checked/red/0.png", top_k=1)[0]["classes"]
        ['red']
    """
    return load(run, **options).predict(images, top_k, keep_broken=keep_broken)


def evaluate(
    run: fileio.PathLike,
    data: fileio.PathLike,
    *,
    unknown: object = None,
    min_accuracy: float | None = None,
    min_class_accuracy: float | None = None,
    html: fileio.PathLike | None = None,
    **options: Unpack[_LoadOptions],
) -> Json:
    """Loads a run with the `options` of `load`, and calls `Model.evaluate`.

    Example:
        >>> found = cil_jax.evaluate("run", "checked", min_accuracy=90)
        >>> found["accuracy"], found["unknown_classes"], found["failures"]
        (100.0, ['green'], [])
    """
    return load(run, **options).evaluate(
        data,
        unknown=unknown,
        min_accuracy=min_accuracy,
        min_class_accuracy=min_class_accuracy,
        html=html,
    )


def audit(
    run: fileio.PathLike | Model, data: fileio.PathLike, *, trust_method: bool = False
) -> list[Json]:
    """Finds the images whose labels may be wrong.

    Each is classified from the labels of all the others, and of the images that the run holds.

    Args:
        run: A finished run's folder, or a model loaded from one.
        data: Class folders, or a table of paths and labels. The run may have learned them or not,
            and their classes may be new to it.
        trust_method: As in `load`.

    Returns:
        The images that another class fits better, the most suspect first. Each has its `path`, its
        `id`, its `label`, the `suggested` class, and that class's `lead`, which is about 1 at most.

    Example:
        >>> cil_jax.audit("run", "photos")
        []
    """
    return auditing.audit(Predictor(*_opened(run, trust_method)), data)


def export(
    run: fileio.PathLike,
    path: fileio.PathLike,
    precision: str = "float32",
    *,
    test: fileio.PathLike | None = None,
    despite_gate: bool = False,
    **options: Unpack[_LoadOptions],
) -> float:
    """Loads a run with the `options` of `load`, and calls `Model.export`.

    Example:
        >>> cil_jax.export("run", "model.onnx") <= 1e-4
        True
    """
    return load(run, **options).export(path, precision, test=test, despite_gate=despite_gate)


def sweep(
    file: fileio.PathLike, workdir: fileio.PathLike, job: int | None = None, dry_run: bool = False
) -> Json:
    """Starts or resumes every run of a sweep, goes on past those that fail, and reports.

    Args:
        file: The sweep's TOML file.
        workdir: The folder for `runs/` and `report/`.
        job: Run only this one, counted from 0. The last job to finish writes the report.
        dry_run: Check each run and say what it would do, but write nothing.

    Returns:
        Under "runs", each job's `job`, `name`, `workdir` and `status`, with the `results` of one
        that is "finished", the `error` of one that "failed", and what a "repeat" is the `same_as`.
        Under "report", the report's Markdown, or None if none was written.
    """
    from cil_jax._sweep import sweeping  # It loads Matplotlib, which a server has no use for.

    return sweeping.sweep(file, workdir, job, dry_run)


def report(runs: fileio.PathLike | Iterable[fileio.PathLike], out: fileio.PathLike) -> str:
    """Writes the tables, plots and page that compare runs.

    Args:
        runs: The folder of a run, or of each of several.
        out: The folder to write. Only files that a report wrote there are replaced.

    Returns:
        The tables, as Markdown.
    """
    from cil_jax._report import comparison  # It loads Matplotlib too.

    return comparison.write(edit_request.listed(runs), fileio.resolve(out))


def check(data: fileio.PathLike) -> Json:
    """Reads every image of a data set, and finds what would spoil a run.

    Args:
        data: Class folders, a table of paths and labels, or a packed set.

    Returns:
        The numbers of `images` and `classes`, and a list of lines under each of `broken`, `empty`,
        `tiny`, `missing`, `duplicates` and `dark`. The command exits 2 for the first two.

    Example:
        >>> found = cil_jax.check("photos")
        >>> found["classes"], found["broken"]
        (2, [])
    """
    catalog = open_data(data)
    counts = {"images": len(catalog.names), "classes": len(catalog.classes)}
    return counts | dataclasses.asdict(checking.check(catalog))


def pack(
    data: fileio.PathLike,
    out: fileio.PathLike,
    *,
    short_side: int = 256,
    original: bool = False,
    raw: bool = False,
) -> Json:
    """Writes a data set as ArrayRecord files for streaming, or finishes or repairs them.

    Args:
        data: Class folders, or a table of paths and labels.
        out: The folder to write.
        short_side: What a larger image is shrunk to, in pixels.
        original: Shrink nothing.
        raw: Store pixels, which need no decoding.

    Returns:
        The numbers of `images` and `bytes`, and under `broken` why each left-out file is.

    Example:
        >>> cil_jax.pack("photos", "packed")["images"]
        12
    """
    if short_side < 8:
        raise InputError(f"--short_side can't be {short_side}. Give 8 or more.")
    catalog = open_data(data)
    folder = fileio.resolve(out)
    if fileio.is_within(folder, fileio.resolve(data)):
        raise InputError(
            f"'{folder}' is inside the data, and would become a class. Pack elsewhere."
        )
    index = packing.pack(catalog, folder, 0 if original else short_side, raw)
    return {"images": len(index["names"]), "bytes": sum(index["sizes"]), "broken": index["broken"]}
