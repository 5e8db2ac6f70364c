"""`refit` and `add`: new runs that start from a finished one, and leave it untouched."""

import copy
import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._config.defaults import default_config
from cil_jax._data import memory
from cil_jax._data.catalog import TEST, Catalog, look_alikes
from cil_jax._data.opening import open_data
from cil_jax._errors import InputError, some_of
from cil_jax._run import base_sharing, folder, repeats, runner
from cil_jax._run.curriculum import KEPT, Curriculum, require_training_images
from cil_jax._run.folder import FinishedRun, Manifest
from cil_jax._run.training import finished_results, settled
from cil_jax._storage import fileio

_STAGE_TWO_KEYS = ("fusion.", "memory.", "run.", "data.path")
# These shape the stored weights, images or statistics.
_FIXED_KEYS = (
    *("method", "model.", "protocol.", "base.", "podnet.proxies", "fusion.replay.rank"),
    "fusion.replay.views",
    *(f"data.{key}" for key in ("image_size", "crop_fraction", "augment", "mean", "std")),
)
_VIEW_KEYS = ("seed", "data.min_area", "data.padding", "data.flip", "data.jitter")
_STATISTICS_KEYS = ("fusion.combiner", "fusion.replay.views", "fusion.replay.rank")
_log = logging.getLogger(__name__)


def _configured(parent: FinishedRun, changes: Mapping[str, Any]) -> tuple[ConfigDict, list[str]]:
    """The parent's config with changes, and the keys that differ. `run.*` isn't inherited."""
    old = loading.flatten(parent.manifest.config) | loading.flatten(default_config().run, "run.")
    config = loading.override(loading.unflatten(old), changes)
    changed = [key for key, value in loading.flatten(config).items() if value != old[key]]
    return settled(config), changed


def _identity(parent: FinishedRun) -> str:
    """The same for a moved or copied run."""
    described = json.dumps([parent.manifest.as_json(), parent.state.checksums()], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _apart_from(parent: FinishedRun, workdir: fileio.PathLike) -> epath.Path:
    path = fileio.resolve(workdir)
    if fileio.is_within(path, parent.path):
        raise InputError(
            f"--workdir is '{path}', which would change the run '{parent.path}'. Give a new "
            "folder outside it."
        )
    return path


def _state_without(parent: FinishedRun, *prefixes: str) -> dict[str, Any]:
    return {name: parent.state[name] for name in parent.state if not name.startswith(prefixes)}


def _original_data(parent: FinishedRun, config: ConfigDict, asked_for: bool) -> Catalog | None:
    if not parent.manifest.data:
        return None
    try:
        catalog = open_data(config.data.path, config.data.name)
        if changed := loading.differences(parent.manifest.data, catalog.fingerprint()):
            raise InputError(
                f"'{catalog.path}' is not the data that '{parent.path}' learned from. Give that "
                f"as data.path:{changed}"
            )
    except InputError as error:
        if asked_for:
            raise
        if not keeps_test_images(parent):
            raise InputError(
                f"'{parent.path}' keeps no held-out images, so `refit` needs its data: give "
                f"--config.data.path=FOLDER. {error}"
            ) from error
        _log.warning("Testing only on the held-out images that the run keeps. %s", error)
        return None
    return catalog


def refit(
    run: fileio.PathLike, workdir: fileio.PathLike, changes: Mapping[str, Any]
) -> dict[str, Any]:
    parent = folder.open_finished(run)
    old, path = parent.manifest, _apart_from(parent, workdir)
    if old.config.method != "fusion":
        raise InputError(f"'{parent.path}' is a {old.config.method!r} run. Give a fusion run.")
    config, changed = _configured(parent, changes)
    for key in changed:
        if not key.startswith(_STAGE_TWO_KEYS) or key == "fusion.negatives_below":
            raise InputError(
                f"`refit` keeps the branches, so it can't change {key!r}. Change only stage II "
                "(fusion.*, memory.*), or use `train`."
            )
    catalog = _original_data(parent, config, "data.path" in changes)
    curriculum = Curriculum(config, old.classes, old.tasks, catalog, old.first_readable)
    redraws = bool({"memory.per_class", "memory.total", "fusion.seeds"} & set(changed))
    measures = any(key in _STATISTICS_KEYS for key in changed)
    if curriculum.first_readable and (redraws or (measures and config.fusion.combiner == "replay")):
        raise InputError(
            f"Changing {some_of(changed)} needs the original training images: '{parent.path}' "
            "keeps no exemplars or class statistics for these settings. For a run made by "
            "`train`, give them with --config.data.path=FOLDER."
        )
    dropped = ["rules", "notes", *(["statistics/"] if measures else [])]
    # Replay herds its exemplars as it measures, and a fixed total has cut the early steps' own.
    if not curriculum.first_readable and (redraws or measures or config.memory.total):
        dropped += [memory.EXEMPLARS, "redrawn", "statistics/"]

    def start() -> tuple[dict[str, Any], dict[str, Any]]:
        timings = parent.record["timings"]
        inherited = {k: dict(v) for k, v in timings.items() if k.endswith((" train", "_trunk"))}
        base = {key: parent.record[key] for key in ("base",) if key in parent.record}
        return runner.new_record() | base | {"timings": inherited}, _state_without(parent, *dropped)

    data, first = (old.data, old.first_readable) if catalog else ({}, len(old.tasks))
    manifest = Manifest("refit", config, old.classes, old.tasks, data, first, _identity(parent))
    return runner.execute(path, manifest, curriculum, start)


def unprotected_classes(run: FinishedRun) -> list[str]:
    """The classes of which the run keeps no exemplar."""
    kept = memory.recall(run.state, len(run.manifest.tasks) - 1).labels
    return [run.manifest.classes[i] for i in np.setdiff1d(range(len(run.manifest.classes)), kept)]


def _require_addable(parent: FinishedRun, config: ConfigDict, changed: list[str]) -> None:
    if fixed := [key for key in changed if key.startswith(_FIXED_KEYS)]:
        raise InputError(f"`add` keeps the model, so it can't change {some_of(fixed)}. Remove it.")
    if config.method == "fusion":
        if config.fusion.seeds > 1:
            raise InputError("`add` can't redraw old exemplars. Give --config.fusion.seeds=1.")
        if config.fusion.combiner == "replay" and "fusion.combiner" in changed:
            raise InputError(
                f"'{parent.path}' keeps no class statistics for 'replay'. First `refit` it with "
                "--config.fusion.combiner=replay, which needs its original data."
            )
    unprotected = unprotected_classes(parent)
    if config.method == "fusion" and len(unprotected) == len(parent.manifest.classes):
        raise InputError(
            f"'{parent.path}' keeps no photo of its classes ({some_of(unprotected)}), so `add` "
            "can't protect them. Import it again with --exemplars=FOLDER, a few photos a class."
        )
    if unprotected:
        _log.warning(
            "%d old classes have no exemplar, so they are unprotected and may be forgotten: %s",
            len(unprotected),
            some_of(unprotected, 20),
        )


def keeps_test_images(run: FinishedRun) -> bool:
    return any(name.startswith(KEPT[TEST]) for name in run.state)


def add(
    parent: FinishedRun, data: fileio.PathLike, workdir: fileio.PathLike, changes: Mapping[str, Any]
) -> dict[str, Any]:
    old, path = parent.manifest, _apart_from(parent, workdir)
    config, changed = _configured(parent, {**changes, "data.path": data})
    _require_addable(parent, config, changed)
    origin = _identity(parent)
    if shown := finished_results(path, config, origin):
        return shown
    catalog = open_data(data)
    require_training_images(catalog)
    new = sorted(set(catalog.classes) - set(old.classes))
    for name, known_name in look_alikes(new, old.classes):
        _log.warning("%r is a new class, apart from the known %r", name, known_name)
    classes, known = [*old.classes, *new], len(catalog.classes) - len(new)
    tasks = [*old.tasks, np.flatnonzero(np.isin(classes, catalog.classes)).tolist()]
    _log.info("Adding %d new classes, and more images of %d known ones", len(new), known)
    dropped = [base_sharing.ENTRY, "redrawn"]
    if any(key.startswith((*_VIEW_KEYS, "fusion.views", "fusion.epochs")) for key in changed):
        dropped.append("scores/views")
    if config.fusion.combiner != "replay":
        dropped.append("statistics/")

    def start() -> tuple[dict[str, Any], dict[str, Any]]:
        record = {k: v for k, v in copy.deepcopy(parent.record).items() if k != "base"}
        return record | {"broken_files": {}}, _state_without(parent, *dropped)

    first = len(old.tasks)
    manifest = Manifest("add", config, classes, tasks, catalog.fingerprint(), first, origin)
    splits = repeats.splits_for(parent, catalog, config)
    curriculum = Curriculum(config, classes, tasks, catalog, first, splits)
    curriculum.require_learnable()
    return runner.execute(path, manifest, curriculum, start)
