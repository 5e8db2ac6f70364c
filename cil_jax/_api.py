"""The public functions. The commands of the same names call these."""

from collections.abc import Mapping

import jax
from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._inference.decision import Decision
from cil_jax._inference.model import Model
from cil_jax._run import deriving, folder, training, trust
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
    plot_steps(results, workdir)
    return results


def add(
    run: fileio.PathLike,
    images: fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, object] | None = None,
    *,
    trust_method: bool = False,
) -> Json:
    """Learns more classes as a new run, and writes its `release.html`.

    Args:
        run: A finished run's folder. It is left untouched.
        images: A folder of class folders.
        workdir: The new run's folder.
        overrides: Values for dotted keys.
        trust_method: As in `load`.

    Returns:
        The content of `results.json`. Under "release" it has the report's figures, among them
        `drop`: the points that the old classes lost, or None if the run keeps none to test on.
    """
    from cil_jax._report import release

    parent = folder.open_finished(run)
    method = trust.method_of(parent, trust_method)
    results = deriving.add(parent, method, images, workdir, overrides or {})
    if jax.process_index() == 0:
        results["release"] = release.write(parent, folder.open_finished(workdir), method)
        fileio.write_json(fileio.resolve(workdir) / "results.json", results)
    plot_steps(results, workdir)
    return results


def load(
    run: fileio.PathLike,
    variant: str | None = None,
    balance: float = 0.0,
    new_since: int = 1,
    *,
    trust_method: bool = False,
) -> Model:
    """Loads a finished run, to predict, evaluate or export.

    Args:
        run: Its folder.
        variant: The decision rule; by default the first.
        balance: Added to the logits of the new classes.
        new_since: The first step whose classes count as new; -1 is the latest.
        trust_method: Run the method file that it names, though you haven't trained with it here.
    """
    finished = folder.open_finished(run)
    method = trust.method_of(finished, trust_method)
    return Model(Decision(finished, method, variant, balance, new_since))


def plot_steps(results: Json, workdir: fileio.PathLike) -> None:
    from cil_jax._report import plots

    if jax.process_index() == 0 and results["test_split"]["images"]:
        curves = {name: [variant] for name, variant in results["variants"].items()}
        figure = plots.by_step(curves, results["tasks"])
        fileio.write_whole(fileio.resolve(workdir) / "accuracy.png", plots.rendered(figure, "png"))
