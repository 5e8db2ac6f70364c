"""`train`: a run from a config and a data set."""

import dataclasses
import logging
from contextlib import suppress

import jax
from etils import epath
from ml_collections import ConfigDict

from cil_jax._config import from_pretrained, loading, validation
from cil_jax._config.defaults import option_keys, with_defaults
from cil_jax._config.from_pretrained import ModelReader
from cil_jax._config.keys import Flat, flatten
from cil_jax._config.schema import settings_of
from cil_jax._data.identity import file_checksums
from cil_jax._data.sources.opening import open_data
from cil_jax._devices import backend
from cil_jax._errors import InputError
from cil_jax._methods import find_method, is_file
from cil_jax._models.pretrained.files import is_hub_name
from cil_jax._run import runner
from cil_jax._run.operations import label_checks
from cil_jax._run.store import results, run_folder, trust
from cil_jax._run.store.ownership import MAX_TASKS
from cil_jax._run.store.record import Json
from cil_jax._run.task_data import TaskData, plan_tasks
from cil_jax._run.task_sequence import TaskSequence
from cil_jax._storage import fileio, private_paths

_log = logging.getLogger(__name__)


def resolve_config(config: Flat) -> Flat:
    """A validated copy, whose paths mean the same from any directory."""
    config = option_keys(config["method"]) | with_defaults(config)
    validation.validate(config)
    backend.require_intended()
    paths = ["data.path"]
    paths += ["method"] if is_file(config["method"]) else []
    paths += [] if is_hub_name(config["model.pretrained"]) else ["model.pretrained"]
    paths = [key for key in paths if config[key] and not private_paths.is_hidden(config[key])]
    return config | {key: str(fileio.resolve(config[key])) for key in paths}


def _implied(config: ConfigDict, workdir: epath.Path, reader: ModelReader | None) -> Flat:
    if run_folder.has_saved(workdir):  # It keeps what it was started with, and needs no files.
        given = loading.given_by_user(config)
        stored = run_folder.read_manifest(workdir).implied
        return {key: value for key, value in stored.items() if key not in given}
    if not config.model.pretrained:
        return {}
    validation.check_each_key(flat := with_defaults(flatten(config)))
    model = (reader or ModelReader(config.model.pretrained, config.model.prefix)).model
    return from_pretrained.implied_keys(model, flat, loading.kept_over_pretrained(config))


def plan(
    config: Flat, implied: Flat | None = None, keeps_copies_together: bool = True
) -> tuple[run_folder.Manifest, TaskData]:
    settings = settings_of(config)
    catalog = open_data(settings.data.path, settings.data.name)
    classes, tasks = plan_tasks(settings.protocol, catalog)
    manifest = run_folder.Manifest(
        command="train",
        config=config,
        classes=classes,
        tasks=tasks,
        data=catalog.fingerprint(),
        contents=file_checksums.digests(catalog),
        implied=implied or {},
        keeps_copies_together=keeps_copies_together,
    )
    task_data = TaskData(manifest, catalog)
    task_data.require_learnable()
    return manifest, task_data


def _plan_in(
    workdir: epath.Path, config: Flat, implied: Flat
) -> tuple[run_folder.Manifest, TaskData]:
    manifest, task_data = plan(config, implied, run_folder.keeps_copies_together(workdir))
    if task_data.source and not run_folder.has_saved(workdir):  # What has begun may finish.
        label_checks.require_trainable(task_data.source.catalog, find_method(config["method"]))
    return manifest, task_data


def _was_read_from(run: run_folder.FinishedRun, data: str) -> bool:
    """Whether the run began or ended on this path. Any other that is missing may be mistyped."""
    names = data, private_paths.hidden({"data.path": data})["data.path"]
    with suppress(InputError, KeyError, TypeError):
        ended = fileio.read_versioned(run.path / "results.json", results.FORMAT)
        if ended["config"]["data.path"] in names:
            return True
    return run.manifest.settings.data.path in names


def finished_results(path: epath.Path, config: Flat, parent: str = "") -> Json:
    """A finished run needs no data to show its results. Empty if it is another, or has its data."""
    if (data := config["data.path"]) and not fileio.resolve(data).exists():
        with suppress(InputError):
            run_folder.require_same_config(path, config)
            run = run_folder.open_finished(path)
            is_whole = run.manifest.config[MAX_TASKS] == config[MAX_TASKS]
            if is_whole and run.manifest.parent == parent and _was_read_from(run, data):
                manifest = dataclasses.replace(run.manifest, config=config)
                return results.results_of(manifest, find_method(config["method"]), run.record)
    return {}


def complete_config(
    config: ConfigDict, workdir: epath.Path, reader: ModelReader | None = None
) -> tuple[Flat, Flat]:
    """Returns the run's resolved keys, and those among them that its pretrained model implied.

    A caller that goes on to need that model's weights gives the `reader`.
    """
    implied = _implied(config, workdir, reader)
    given = loading.given_by_user(config)
    earlier = {k: v for k, v in run_folder.earlier_defaults(workdir).items() if k not in given}
    whole = resolve_config(flatten(config) | earlier | implied)
    if run_folder.has_saved(workdir):
        run_folder.require_same_config(workdir, whole)
    else:
        validation.validate_protocol(whole, given)
        validation.validate_batches(whole, given, jax.device_count())
    return whole, implied


def planned_sequence(config: ConfigDict, workdir: epath.Path) -> TaskSequence:
    """The tasks that `train` would go through in `workdir`. It writes nothing."""
    whole, implied = complete_config(config, workdir)
    manifest, task_data = _plan_in(workdir, whole, implied)
    run_folder.require_usable(workdir, manifest)
    return TaskSequence(manifest, task_data)


def train(config: ConfigDict, workdir: fileio.PathLike) -> Json:
    path = fileio.resolve(workdir)
    data = config.data
    has_data = fileio.resolve(data.path).exists() if data.path else data.name
    if config.model.pretrained and not has_data and not run_folder.has_saved(path):
        open_data(data.path, data.name)  # It names what is missing, before any download.
    reader = ModelReader(config.model.pretrained, config.model.prefix)
    whole, implied = complete_config(config, path, reader)
    if shown := finished_results(path, whole):
        trust.note_as_own(whole["method"])
        return shown
    manifest, task_data = _plan_in(path, whole, implied)
    sizes = ", ".join(str(len(labels)) for labels in manifest.tasks)
    devices = f"{jax.device_count()} {jax.default_backend()} device(s)"
    _log.info("%s on tasks of %s classes, on %s, in '%s'", whole["method"], sizes, devices, path)
    return runner.execute(path, manifest, task_data, pretrained=reader)
