"""The public functions. The commands of the same names call these."""

from collections.abc import Iterable, Mapping

import jax
from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._inference.decision import Decision, finite
from cil_jax._inference.model import Model
from cil_jax._report import release, releasing
from cil_jax._report.finishing import finish
from cil_jax._report.gates import Gates
from cil_jax._run import corrections, describing, editing, folder, training, trust
from cil_jax._run.adding import Addition
from cil_jax._run.record import Json
from cil_jax._storage import fileio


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
        min_class_accuracy: A gate on every class that can be tested, in percent.
        dry_run: Write nothing, and return what would change.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`. Under "release" it has the report's figures, among them
        `failures`, a sentence for each gate that failed, and `drop`, the points that the old
        classes lost, or None if none of their photos could be tested.
    """
    gates = Gates(max_drop=max_drop, min_class_accuracy=min_class_accuracy)
    if isinstance(run, Model):  # Both runs are judged by their default rule.
        previous = Decision(run._decision.run, run._decision.method)
    else:
        previous = load(run, trust_method=trust_method)._decision
    addition = Addition(previous.run, previous.method, images, workdir, overrides or {})
    photos, survey = releasing.prepare(previous, addition, test, gates, dry_run)
    if dry_run and survey:
        return dict(survey)
    results = addition.run()
    if jax.process_index() == 0:
        current = Decision(folder.open_finished(workdir), previous.method)
        results["release"] = release.write(previous, current, photos, gates)
        return finish(results, workdir, current)
    return results


def edit(
    run: fileio.PathLike,
    workdir: fileio.PathLike,
    *,
    remove: str | Iterable[str] = (),
    rename: corrections.Pairs = (),
    forget: fileio.PathLike | Iterable[fileio.PathLike] = (),
    relabel: corrections.Pairs = (),
    balance: float | None = None,
    new_since: int = 1,
    threshold: float | None = None,
    trust_method: bool = False,
) -> Json:
    """Corrects a run's classes or photos, as a new run.

    Args:
        run: A finished run's folder. It is left untouched.
        workdir: The new run's folder.
        remove: Classes to drop, with their stored photos.
        rename: Old names and new ones. A name that a class already has merges the two.
        forget: Photos, or folders of them, to drop. They are matched by content.
        relabel: Photos, or folders of them, and their right classes.
        balance: With `new_since`, saved as `load`'s default.
        new_since: As in `load`.
        threshold: Saved as `load`'s default.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`.
    """
    parent = folder.open_finished(run)
    method = trust.method_of(parent, trust_method)
    wanted = corrections.checked(parent.manifest.shown, remove, rename, forget, relabel)
    serving: Json = {} if threshold is None else {"threshold": finite("threshold", threshold)}
    if balance is not None:
        serving |= {"balance": finite("balance", balance), "new_since": new_since}
    return finish(editing.edit(parent, method, workdir, wanted, serving), workdir)


def info(run: fileio.PathLike) -> Json:
    """What a finished run is, where it came from, and what it holds.

    Returns:
        Its `id`, its `parent`'s or None, `classes`, `stored_photos` (the pictures whose pixels it
        holds) and more.
    """
    return describing.describe(folder.open_finished(run))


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
    finished = folder.open_finished(run)
    method = trust.method_of(finished, trust_method)
    return Model(Decision(finished, method, variant, balance, new_since, threshold))
