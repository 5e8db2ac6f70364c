"""`refit` and `add`: new runs that start from a finished one, and leave it untouched."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
from etils import epath

from cil_jax._config import loading
from cil_jax._config.defaults import with_defaults
from cil_jax._config.keys import Flat, differences
from cil_jax._config.settings import DataSet, options_of, settings_of
from cil_jax._data import memory
from cil_jax._data.catalog import TEST, Catalog, look_alikes
from cil_jax._data.opening import open_data
from cil_jax._engine.method import Change, Method
from cil_jax._engine.task import Updates
from cil_jax._errors import InputError, some_of
from cil_jax._run import folder, repeats, runner, trust
from cil_jax._run.curriculum import KEPT, Curriculum, require_training_images
from cil_jax._run.folder import FinishedRun, Manifest
from cil_jax._run.record import Json, Record
from cil_jax._run.training import finished_results, settled
from cil_jax._storage import fileio

# These shape the stored weights or images, whatever the method.
_FIXED_KEYS = (
    *("method", "model.", "protocol.", "base."),
    *(f"data.{key}" for key in ("image_size", "test_size", "canvas_size", "crop_fraction")),
    *(f"data.{key}" for key in ("interpolation", "resize", "augment", "mean", "std")),
)
_log = logging.getLogger(__name__)


def _configured(parent: FinishedRun, changes: Mapping[str, object]) -> tuple[Flat, tuple[str, ...]]:
    """The parent's config with changes, and the keys that differ. `run.*` isn't inherited."""
    inherited = {k: v for k, v in parent.manifest.config.items() if not k.startswith("run.")}
    old = with_defaults(inherited)
    config = loading.changed(old, changes)
    return settled(config), tuple(key for key in changes if config[key] != old.get(key))


def _stale(
    method: Method, command: str, config: Flat, keys: tuple[str, ...], has_images: bool
) -> Sequence[str]:
    change = Change(
        command=command,
        keys=keys,
        options=options_of(method, config),
        has_images=has_images,
        shrinks_memory=settings_of(config).memory.total > 0,
    )
    patterns = method.stale(change)
    if fixed := change.touches(*_FIXED_KEYS):
        raise InputError(
            f"`{command}` keeps the model, so it can't change {some_of(fixed)}. Remove it."
        )
    return patterns


def _apart_from(parent: FinishedRun, workdir: fileio.PathLike) -> epath.Path:
    path = fileio.resolve(workdir)
    if fileio.is_within(path, parent.path):
        raise InputError(
            f"--workdir is '{path}', which would change the run '{parent.path}'. Give a new "
            "folder outside it."
        )
    return path


def _state_without(parent: FinishedRun, patterns: Sequence[str]) -> Updates:
    kept = (name for name in parent.state if not any(fnmatchcase(name, p) for p in patterns))
    return {name: parent.state[name] for name in kept}


def _original_data(parent: FinishedRun, data: DataSet, asked_for: bool) -> Catalog | None:
    if not parent.manifest.data:
        return None
    try:
        catalog = open_data(data.path, data.name)
        if changed := differences(parent.manifest.data, catalog.fingerprint()):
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
    run: fileio.PathLike,
    workdir: fileio.PathLike,
    changes: Mapping[str, object],
    trusted: bool = False,
) -> Json:
    parent = folder.open_finished(run)
    old = parent.manifest
    path = _apart_from(parent, workdir)
    method = trust.method_of(parent, trusted)
    if not method.refit_keeps:
        raise InputError(
            f"'{parent.path}' is a {old.settings.method!r} run, which has no combiner to fit "
            "again. Give a fusion run."
        )
    config, changed = _configured(parent, changes)
    catalog = _original_data(parent, settings_of(config).data, "data.path" in changes)
    first = old.first_readable if catalog else len(old.tasks)
    stale = _stale(method, "refit", config, changed, has_images=not first)

    def start() -> tuple[Record, Updates]:
        inherited = {
            label: timing.copy()
            for label, timing in parent.record.timings.items()
            if label.split(maxsplit=2)[2] in method.refit_keeps
        }
        return Record(timings=inherited, base=parent.record.base), _state_without(parent, stale)

    data = old.data if catalog else {}
    manifest = Manifest("refit", config, old.classes, old.tasks, data, first, parent.identity())
    return runner.execute(path, manifest, Curriculum(manifest, catalog), start)


def unprotected_classes(run: FinishedRun) -> list[str]:
    """The classes of which the run keeps no exemplar."""
    kept = memory.recall(run.state, len(run.manifest.tasks) - 1).labels
    return [run.manifest.classes[i] for i in np.setdiff1d(range(len(run.manifest.classes)), kept)]


def _require_protected(parent: FinishedRun, method: Method) -> None:
    unprotected = unprotected_classes(parent)
    if method.adopt and len(unprotected) == len(parent.manifest.classes):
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


def _base_entry(run: FinishedRun) -> list[str]:
    """In format 1, a researcher's own entry may have taken its name."""
    base = run.record.base
    if base is None or base.entry not in run.state:
        return []
    entry = run.state[base.entry]
    return [base.entry] if isinstance(entry, dict) and set(entry) == {"params", "stats"} else []


def add(
    parent: FinishedRun,
    method: Method,
    data: fileio.PathLike,
    workdir: fileio.PathLike,
    changes: Mapping[str, object],
) -> Json:
    old = parent.manifest
    path = _apart_from(parent, workdir)
    config, changed = _configured(parent, {**changes, "data.path": data})
    stale = _stale(method, "add", config, changed, has_images=False)
    _require_protected(parent, method)
    origin = parent.identity()
    if shown := finished_results(path, config, origin):
        return shown
    catalog = open_data(data)
    require_training_images(catalog)
    new = sorted(set(catalog.classes) - set(old.classes))
    for name, known_name in look_alikes(new, old.classes):
        _log.warning("%r is a new class, apart from the known %r", name, known_name)
    classes = [*old.classes, *new]
    tasks = [*old.tasks, np.flatnonzero(np.isin(classes, catalog.classes)).tolist()]
    known = len(catalog.classes) - len(new)
    _log.info("Adding %d new classes, and more images of %d known ones", len(new), known)

    def start() -> tuple[Record, Updates]:
        record = dataclasses.replace(copy.deepcopy(parent.record), base=None, broken_files={})
        return record, _state_without(parent, [*stale, *_base_entry(parent)])

    manifest = Manifest(
        "add", config, classes, tasks, catalog.fingerprint(), len(old.tasks), origin
    )
    splits = repeats.splits_for(parent, catalog, manifest.settings.data.held_out_share)
    curriculum = Curriculum(manifest, catalog, splits)
    curriculum.require_learnable()
    return runner.execute(path, manifest, curriculum, start)
