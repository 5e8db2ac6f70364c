"""`train`: a run from a config and a data set."""

import logging
from contextlib import suppress
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from cil_jax._backbones import pretrained
from cil_jax._backbones.resnet import network_of
from cil_jax._config import loading, validation
from cil_jax._data.opening import open_data
from cil_jax._errors import InputError
from cil_jax._methods import find_method
from cil_jax._run import folder, results, runner
from cil_jax._run.curriculum import Curriculum, plan_tasks
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def settled(config: ConfigDict) -> ConfigDict:
    """A validated copy whose paths mean the same from any directory."""
    validation.validate(config)
    validation.validate_batches(config, jax.device_count())
    paths = {"data.path": config.data.path}
    if config.method.endswith(".py"):
        paths["method"] = config.method
    if not pretrained.is_hub_name(config.model.pretrained):
        paths["model.pretrained"] = config.model.pretrained
    return loading.override(config, {k: str(fileio.resolve(v)) for k, v in paths.items() if v})


def plan(config: ConfigDict) -> tuple[folder.Manifest, Curriculum]:
    catalog = open_data(config.data.path, config.data.name)
    classes, tasks = plan_tasks(config, catalog)
    manifest = folder.Manifest("train", config, classes, tasks, catalog.fingerprint())
    curriculum = Curriculum(config, classes, tasks, catalog)
    curriculum.require_learnable()
    return manifest, curriculum


def finished_results(path: epath.Path, config: ConfigDict, parent: str = "") -> dict[str, Any]:
    """A finished run needs no data to show its results. Empty if it is another, or has its data."""
    if config.data.path and not fileio.resolve(config.data.path).exists():
        with suppress(InputError):
            folder.require_same_config(path, config)
            run = folder.open_finished(path)
            if run.manifest.parent == parent:
                return results.results_of(run.manifest, find_method(config.method), run.record)
    return {}


def train(config: ConfigDict, workdir: fileio.PathLike) -> dict[str, Any]:
    config, path = settled(config), fileio.resolve(workdir)
    if folder.has_saved(path):
        folder.require_same_config(path, config)
    if shown := finished_results(path, config):
        return shown
    manifest, curriculum = plan(config)
    if (weights := config.model.pretrained) and not folder.has_saved(path):
        pretrained.backbone_from(
            pretrained.read_tensors(weights), network_of(config, "cpu"), weights
        )
    sizes = ", ".join(str(len(labels)) for labels in manifest.tasks)
    devices = f"{jax.device_count()} {jax.default_backend()} device(s)"
    _log.info("%s on tasks of %s classes, on %s, in '%s'", config.method, sizes, devices, path)
    return runner.execute(path, manifest, curriculum)
