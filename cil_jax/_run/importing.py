"""`import`: a fusion run whose base is a ResNet that somebody else trained."""

import logging
from collections.abc import Mapping
from typing import Any

from cil_jax._backbones import pretrained
from cil_jax._backbones.resnet import network_of, split_variables
from cil_jax._config import loading
from cil_jax._data.catalog import Catalog
from cil_jax._data.label_files import read_class_names, repeated
from cil_jax._data.opening import open_data
from cil_jax._errors import InputError, did_you_mean, some_of
from cil_jax._run import base_sharing, folder, runner
from cil_jax._run.curriculum import Curriculum
from cil_jax._run.training import settled
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def _class_names(labels: str | None, count: int) -> list[str]:
    if labels is None:
        _log.warning("Without --labels, the classes are named 0 to %d", count - 1)
        return [str(label) for label in range(count)]
    names = read_class_names(fileio.resolve(labels))
    if len(names) != count:
        raise InputError(
            f"'{labels}' names {len(names)} classes, but the classifier has {count}. Give one "
            "name on each line, in label order."
        )
    if twice := repeated(names):
        raise InputError(
            f"'{labels}' names {some_of(twice)} more than once. Classes are matched by name, so "
            "give each its own."
        )
    return names


def _exemplars(path: str, classes: list[str]) -> Catalog:
    catalog = open_data(path)
    if unknown := sorted(set(catalog.classes) - set(classes)):
        raise InputError(
            f"'{path}' has folders that aren't among the labels: {some_of(unknown)}. "
            f"{did_you_mean(unknown[0], classes)} New classes come later, with `add`."
        )
    present = {catalog.classes[label] for label in set(catalog.labels.tolist())}
    if missing := [name for name in classes if name not in present]:
        _log.warning(
            "%d classes have no photo, and `add` will leave them unprotected: %s",
            len(missing),
            some_of(missing, 20),
        )
    return catalog


def import_weights(
    weights: str,
    workdir: fileio.PathLike,
    labels: str | None,
    exemplars: str | None,
    changes: Mapping[str, Any],
) -> dict[str, Any]:
    config = loading.override(loading.load_config("folder"), changes)
    if config.method != "fusion":
        raise InputError(f"method can't be {config.method!r}: `import` makes a fusion run.")
    tensors = pretrained.read_tensors(weights)
    found = {"model.pretrained": weights, "data.path": exemplars or ""}
    config = settled(loading.override(config, found | pretrained.architecture_of(tensors, weights)))
    network = network_of(config, "cpu")
    trunk, branch = split_variables(network, pretrained.backbone_from(tensors, network, weights))
    head = pretrained.linear_head_from(tensors, network, weights)
    classes = _class_names(labels, len(head["bias"]))
    catalog = _exemplars(exemplars, classes) if exemplars else None
    state = {"trunk": trunk, "branch/0": branch, "head/0": head}
    tasks, data = [list(range(len(classes)))], catalog.fingerprint() if catalog else {}
    origin = base_sharing.digest(state, [name.encode() for name in classes])
    manifest = folder.Manifest("import", config, classes, tasks, data, 0 if catalog else 1, origin)
    curriculum = Curriculum(config, classes, tasks, catalog)
    path = fileio.resolve(workdir)
    return runner.execute(path, manifest, curriculum, lambda: (runner.new_record(), state))
