"""The public functions. The commands of the same names call these."""

from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._inference.decision import Decision
from cil_jax._inference.model import Model
from cil_jax._run import deriving, folder, training
from cil_jax._storage import fileio


def train(
    config: ConfigDict | fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Starts or resumes a run, and returns the content of its `results.json`.

    `config` is a config, its file or a shipped name. `overrides` maps dotted keys to values.
    """
    loaded = config if isinstance(config, ConfigDict) else loading.load_config(str(config))
    results = training.train(loading.override(loaded, overrides or {}), workdir)
    plot_steps(results, workdir)
    return results


def add(
    run: fileio.PathLike,
    images: fileio.PathLike,
    workdir: fileio.PathLike,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Learns the class folders in `images` as a new run, and writes its `release.html`.

    Returns the content of `results.json`. Under "release" it has the report's figures, among
    them `drop`: the points that the old classes lost, or None if the run keeps none to test on.
    """
    from cil_jax._report import release

    parent = folder.open_finished(run)
    results = deriving.add(parent, images, workdir, overrides or {})
    if jax.process_index() == 0:
        results["release"] = release.write(parent, folder.open_finished(workdir))
        fileio.write_json(fileio.resolve(workdir) / "results.json", results)
    plot_steps(results, workdir)
    return results


def load(
    run: fileio.PathLike, variant: str | None = None, balance: float = 0.0, new_since: int = 1
) -> Model:
    """Loads a finished run's `variant`, by default its first.

    `balance` is added to the logits of the classes that came at step `new_since` or later.
    """
    return Model(Decision(folder.open_finished(run), variant, balance, new_since))


def plot_steps(results: Mapping[str, Any], workdir: fileio.PathLike) -> None:
    from cil_jax._report import plots

    if jax.process_index() == 0 and results["test_split"]["images"]:
        curves = {name: [variant] for name, variant in results["variants"].items()}
        figure = plots.by_step(curves, results["tasks"])
        fileio.write_whole(fileio.resolve(workdir) / "accuracy.png", plots.rendered(figure, "png"))
