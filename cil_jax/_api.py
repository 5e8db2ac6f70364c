"""The public functions. The commands of the same names call these."""

import logging
from collections.abc import Iterable, Mapping

import jax
from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._engine.method import Method
from cil_jax._inference.gates import Gates
from cil_jax._inference.model import Model
from cil_jax._inference.predictor import Predictor, finite
from cil_jax._report import release, releasing
from cil_jax._report.finishing import finish
from cil_jax._run.operations import describing, edit_request, editing, training
from cil_jax._run.operations.adding import Addition
from cil_jax._run.store import run_folder, trust, verdict
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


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
) -> Json:
    """Starts or resumes a run.

    Args:
        config: A config, its file or a shipped name.
        workdir: The run's folder.
        overrides: Values for dotted keys.

    Returns:
        The content of its `results.json`.
    """
    loaded = config if isinstance(config, ConfigDict) else loading.load_config(str(config))
    results = training.train(loading.override(loaded, overrides or {}), workdir)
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
        test: Labelled photos to judge the release on, instead of some of the training photos.
        max_drop: A gate on the points that the old classes lose.
        min_class_accuracy: A gate on every class of `test`, in percent.
        dry_run: Write nothing, and return what would change.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`. Under "release" it has the report's figures, among them
        `failures`, a sentence for each cause of a failed gate, and `drop`, the points that the old
        classes lost, or None if none of their photos could be tested. Any gate fails if a new
        class went untested.
    """
    gates = Gates(max_drop=max_drop, min_class_accuracy=min_class_accuracy)
    previous = Predictor(*_opened(run, trust_method))  # Both runs are judged by their default rule.
    addition = Addition(previous.run, previous.method, images, workdir, overrides or {})
    photos, survey = releasing.prepare(previous, addition, test, dry_run)
    if dry_run and survey:
        return dict(survey)
    results = addition.run(gates.unjudged())
    if jax.process_index() == 0:
        current = Predictor(run_folder.open_finished(workdir), previous.method)
        results["release"] = release.write(previous, current, photos, gates)
        return finish(results, workdir, current)
    return results


def edit(
    run: fileio.PathLike | Model,
    workdir: fileio.PathLike,
    *,
    remove: str | Iterable[str] = (),
    rename: edit_request.Pairs = (),
    forget: fileio.PathLike | Iterable[fileio.PathLike] = (),
    relabel: edit_request.Pairs = (),
    balance: float | None = None,
    new_since: int = 1,
    threshold: float | None = None,
    trust_method: bool = False,
) -> Json:
    """Corrects a run's classes or photos, as a new run.

    Args:
        run: A finished run's folder, or a model loaded from one. It is left untouched.
        workdir: The new run's folder.
        remove: Classes to drop, with their stored photos.
        rename: Old names and new ones. A name that a class already has merges the two.
        forget: Photos, folders of them, or ids that `info` lists. Every copy of each is dropped,
            and left out of later additions.
        relabel: Photos, folders or ids, and their right classes.
        balance: With `new_since`, saved as `load`'s default.
        new_since: As in `load`.
        threshold: Saved as `load`'s default.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`.
    """
    parent, method = _opened(run, trust_method)
    wanted = edit_request.checked(parent.manifest.shown, remove, rename, forget, relabel)
    serving: Json = {} if threshold is None else {"threshold": finite("threshold", threshold)}
    if balance is not None:
        serving |= {"balance": finite("balance", balance), "new_since": new_since}
    return finish(editing.edit(parent, method, workdir, wanted, serving), workdir)


def info(run: fileio.PathLike | Model, *, photos: bool = False) -> Json:
    """What a finished run is, where it came from, and what it holds.

    Args:
        run: Its folder, or a model loaded from it.
        photos: Also list the `id` and `label` of each image that it has learned, under `photos`,
            and of each that it holds out, under `held_out`; and the ids of the `forgotten` ones.

    Returns:
        Its `id`, its `parent`'s or None, `classes`, `gate` ("passed", "failed" or "none"),
        `stored_photos` (the pictures whose pixels it holds) and more.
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
        threshold: The least familiarity of a known picture; by default the saved one, or 0.
        trust_method: Run the method file that it names, though you haven't trained with it here.
    """
    finished, method = _opened(run, trust_method)
    return Model(Predictor(finished, method, variant, balance, new_since, threshold))
