"""New runs that start from a finished one and leave it untouched, and `refit` among them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from etils import epath

from cil_jax._config import loading
from cil_jax._config.defaults import with_defaults
from cil_jax._config.keys import Flat
from cil_jax._config.schema import DataSet, options_of, settings_of
from cil_jax._data.identity import file_checksums
from cil_jax._data.sources.catalog import Catalog
from cil_jax._data.sources.opening import open_data
from cil_jax._engine.method import Change, Method
from cil_jax._engine.task import Updates
from cil_jax._errors import InputError, some_of
from cil_jax._run import runner
from cil_jax._run.operations import repeated_images
from cil_jax._run.operations.training import resolve_config
from cil_jax._run.store import results, run_folder, stored_images, trust, verdict
from cil_jax._run.store.record import Json, Record
from cil_jax._run.store.run_folder import FinishedRun
from cil_jax._run.task_data import TaskData, splits_of
from cil_jax._storage import fileio

# These shape the stored weights or images, whatever the method.
_FIXED_KEYS = (
    *("method", "model.", "protocol.", "base."),
    *(f"data.{key}" for key in ("image_size", "test_size", "canvas_size", "crop_fraction")),
    *(f"data.{key}" for key in ("interpolation", "resize", "max_aspect", "augment", "mean", "std")),
)
_log = logging.getLogger(__name__)


def inherit_config(
    parent: FinishedRun, changes: Mapping[str, object]
) -> tuple[Flat, tuple[str, ...]]:
    """The parent's config with changes, and the keys that differ. `run.*` isn't inherited."""
    trust.require_unreplaced(parent)
    inherited = {k: v for k, v in parent.manifest.config.items() if not k.startswith("run.")}
    old = with_defaults(inherited)
    config = loading.apply_overrides(old, changes)
    return resolve_config(config), tuple(key for key in changes if config[key] != old.get(key))


def stale_entries(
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


def apart_from(parent: FinishedRun, workdir: fileio.PathLike) -> epath.Path:
    path = fileio.resolve(workdir)
    if fileio.is_within(path, parent.path):
        raise InputError(
            f"--workdir is '{path}', which would change the run '{parent.path}'. Give a new "
            "folder outside it."
        )
    return path


def state_without(parent: FinishedRun, patterns: Sequence[str]) -> Updates:
    kept = (name for name in parent.state if not any(fnmatchcase(name, p) for p in patterns))
    return {name: parent.state[name] for name in kept}


def lineage(parent: FinishedRun) -> Json:
    """The fields of a manifest that say where its run came from."""
    manifest = parent.manifest
    ancestor = {
        "id": parent.identity(),
        "command": manifest.command,
        "classes": len(manifest.shown),
    }
    with suppress(InputError, KeyError):  # Only `add` measures a release.
        release = fileio.read_versioned(parent.path / "results.json", results.FORMAT)["release"]
        ancestor |= {key: release[key] for key in ("old_before", "old_after", "new_after")}
        ancestor["tested_on"] = release["tested_on"]
    if failed := verdict.failed_in(verdict.verdict_of(parent)):
        ancestor["failed_gates"] = failed
    return {
        "parent": ancestor["id"],
        "history": [*manifest.history, ancestor],
        "implied": {},
        "format": run_folder.FORMAT,
    }


def without_balance(serving: Json) -> Json:
    return {key: value for key, value in serving.items() if key not in ("balance", "new_since")}


def _original_data(parent: FinishedRun, data: DataSet, asked_for: bool) -> Catalog | None:
    if not parent.manifest.data:
        return None
    try:
        catalog = open_data(data.path, data.name)
        digests = file_checksums.digests(catalog)
        if changed := run_folder.data_changes(parent.manifest, catalog.fingerprint(), digests):
            raise InputError(
                f"'{catalog.path}' is not the data that '{parent.path}' learned from. Give that "
                f"as data.path:{changed}"
            )
    except InputError as error:
        if asked_for:
            raise
        if not stored_images.keeps_test_images(parent):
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
    parent = run_folder.open_finished(run)
    old = parent.manifest
    path = apart_from(parent, workdir)
    method = trust.method_of(parent, trusted)
    if not method.refit_keeps:
        raise InputError(
            f"'{parent.path}' is a {old.settings.method!r} run, which has no combiner to fit "
            "again. Give a fusion run."
        )
    config, changed = inherit_config(parent, changes)
    catalog = _original_data(parent, settings_of(config).data, "data.path" in changes)
    first = old.first_readable if catalog else len(old.tasks)
    stale = stale_entries(method, "refit", config, changed, has_images=not first)

    def start() -> tuple[Record, Updates]:
        inherited = {
            label: timing.copy()
            for label, timing in parent.record.timings.items()
            if label.split(maxsplit=2)[2] in method.refit_keeps
        }
        return Record(timings=inherited, base=parent.record.base), state_without(parent, stale)

    data = old.data if catalog else {}
    manifest = dataclasses.replace(
        old, command="refit", config=config, data=data, first_readable=first, **lineage(parent)
    )
    splits = None
    if catalog and first:  # The folder of an `add` is split as it was then.
        repeats = repeated_images.repeats_in(catalog, parent, first)
        splits = repeats.corrected(splits_of(manifest, catalog))
    task_data = TaskData(manifest, catalog, splits)
    task_data.recall_fingerprints(parent.state)
    return runner.execute(path, manifest, task_data, start)
