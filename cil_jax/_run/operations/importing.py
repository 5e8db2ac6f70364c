"""`import`: a run whose base is a classifier that somebody else trained."""

import logging
from collections.abc import Mapping

import numpy as np

from cil_jax._config import from_pretrained, loading
from cil_jax._config.keys import flatten
from cil_jax._config.schema import settings_of
from cil_jax._data.identity import file_checksums
from cil_jax._data.sources.catalog import Catalog, class_name
from cil_jax._data.sources.labels.class_names import read_class_names, repeated
from cil_jax._data.sources.opening import open_data
from cil_jax._errors import InputError, did_you_mean, some_of
from cil_jax._methods import find_method
from cil_jax._models.pretrained.reading import Pretrained
from cil_jax._run import base_reuse, runner
from cil_jax._run.operations.adding import LEAST_PHOTOS
from cil_jax._run.operations.training import resolve_config
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json, Record
from cil_jax._run.task_data import TaskData
from cil_jax._storage import fileio

Head = Mapping[str, np.ndarray]
_log = logging.getLogger(__name__)


def _own_names(model: Pretrained, count: int) -> list[str]:
    names = [class_name(name) for name in model.class_names()]
    if len(names) != count:
        _log.warning("Without --labels, the classes are named 0 to %d", count - 1)
        return [str(label) for label in range(count)]
    if twice := repeated(names):  # ImageNet has two classes called "crane".
        _log.warning("Several classes are named %s, so each gets its label too", some_of(twice))
    return [f"{name} ({label})" if name in twice else name for label, name in enumerate(names)]


def _given_names(labels: str, count: int, outputs: int) -> list[str]:
    names = read_class_names(fileio.resolve(labels), count)
    if len(names) != count:
        has = "one output, which tells no from yes" if outputs == 1 else str(count)
        raise InputError(
            f"'{labels}' names {len(names)} classes, but the classifier has {has}. Give {count} "
            "names, one on each line, in label order."
        )
    if twice := repeated(names):
        raise InputError(
            f"'{labels}' names {some_of(twice)} more than once. Classes are matched by name, so "
            "give each its own."
        )
    return names


def _with_two_classes(head: Head) -> Head:
    """softmax(0, z) is (1 - sigmoid(z), sigmoid(z))."""
    _log.warning("The classifier has one output. Its sigmoid is the second class's probability")
    return {name: np.concatenate([0 * values, values]) for name, values in head.items()}


def _exemplars(path: str, classes: list[str]) -> Catalog:
    catalog = open_data(path)
    if unknown := sorted(set(catalog.classes) - set(classes)):
        raise InputError(
            f"'{path}' has folders that aren't among the labels: {some_of(unknown)}. "
            f"{did_you_mean(unknown[0], classes)} New classes come later, with `add`."
        )
    present = {catalog.classes[label] for label in set(catalog.labels.tolist())}
    if missing := [name for name in classes if name not in present]:
        _log.info(
            "%d classes have no photo. `add` keeps their logits, and only --test judges them: %s",
            len(missing),
            some_of(missing, 20),
        )
    counts = np.bincount(catalog.labels, minlength=len(catalog.classes))
    if few := [name for name, count in zip(catalog.classes, counts) if 0 < count < LEAST_PHOTOS]:
        _log.warning("`add` needs %d photos to protect a class: %s", LEAST_PHOTOS, some_of(few, 20))
    return catalog


def import_weights(
    weights: str,
    workdir: fileio.PathLike,
    labels: str | None,
    exemplars: str | None,
    changes: Mapping[str, object],
) -> Json:
    path = fileio.resolve(workdir)
    sources = {"model.pretrained": weights, "data.path": exemplars or ""}
    # The classifier goes on seeing of a long picture what it saw when it was deployed.
    defaults = flatten(loading.load_config("folder")) | {"data.max_aspect": 0.0}
    config = loading.apply_overrides(
        defaults | run_folder.earlier_defaults(path), {**changes, **sources}
    )
    adopt = find_method(config["method"]).adopt
    if adopt is None:
        raise InputError(
            f"method can't be {config['method']!r}, which can't start from another's classifier. "
            "Leave the key out."
        )
    model = Pretrained(weights, config["model.prefix"])
    implied = from_pretrained.implied_keys(model, config, changes.keys())
    if run_folder.has_saved(path) and run_folder.read_manifest(path).format == 1:
        implied = {key: value for key, value in implied.items() if key.startswith("model.")}
    config = resolve_config(config | implied)
    network = settings_of(config).architecture
    variables = model.variables(network)
    head = model.linear_head(network.feature_size)
    outputs = len(head["bias"])
    head = _with_two_classes(head) if outputs == 1 else head
    count = len(head["bias"])
    classes = _given_names(labels, count, outputs) if labels else _own_names(model, count)
    catalog = _exemplars(exemplars, classes) if exemplars else None
    state = adopt(network, variables, head)
    manifest = run_folder.Manifest(
        command="import",
        config=config,
        classes=classes,
        tasks=[list(range(count))],
        data=catalog.fingerprint() if catalog else {},
        contents=file_checksums.digests(catalog) if catalog else {},
        first_readable=0 if catalog else 1,
        parent=base_reuse.digest(state, [name.encode() for name in classes]),
        implied=implied,
        keeps_copies_together=run_folder.keeps_copies_together(path),
    )
    task_data = TaskData(manifest, catalog)
    return runner.execute(path, manifest, task_data, lambda: (Record(), state))
