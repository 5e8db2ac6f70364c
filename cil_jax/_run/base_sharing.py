"""Lets a run start from another's base fit, when that fit would come out the same."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from cil_jax._config import loading
from cil_jax._data.examples import Examples, ids_of
from cil_jax._engine.stages import Fit, Task
from cil_jax._errors import InputError
from cil_jax._run.folder import Manifest, read_manifest
from cil_jax._storage import fileio
from cil_jax._storage.checkpoint import Checkpoints

ENTRY = "base"
IMAGES = "base classes and images"


def digest(*trees: Any) -> str:
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        hashed.update(np.ascontiguousarray(leaf).tobytes())
    return hashed.hexdigest()[:12]


def _own_loss(loss: Callable[..., Any]) -> dict[str, Any]:
    """A researcher's loss: its text, and the values bound to it or that it closes over."""
    function = inspect.unwrap(getattr(loss, "func", loss))
    bound = [*getattr(loss, "args", ()), *getattr(loss, "keywords", {}).values()]
    if inspect.isfunction(function):
        reached = inspect.getclosurevars(function)
        bound += [*reached.nonlocals.values(), *reached.globals.values()]
    values = jax.tree.leaves(bound)
    configs = [v.config if isinstance(v, Task) else v for v in values]
    plain = [v for v in values if isinstance(v, int | float | str | np.ndarray | np.generic)]
    texts = [inspect.getsource(f).encode() for f in (function, *values) if inspect.isfunction(f)]
    described: dict[str, Any] = {
        "loss's code": digest(texts),
        "loss's values": [digest(v) if np.ndim(v) else str(v) for v in plain],
    }
    for config in configs:
        if isinstance(config, ConfigDict):
            keys = loading.affecting_results(loading.flatten(config))
            described |= {f"loss's {key}": value for key, value in keys.items()}
    return described


def signature(fit: Fit, manifest: Manifest) -> dict[str, Any]:
    """Everything that decides the result of a run's first fit."""
    keys = loading.affecting_results(loading.flatten(manifest.config))
    loss = getattr(fit.loss, "func", fit.loss)
    described = {key: keys[key] for key in keys if key.startswith(("seed", "data.", "model."))}
    if not manifest.config.base.freeze_trunk:
        del described["model.split"]
    files = json.dumps([manifest.data[manifest.classes[label]] for label in manifest.tasks[0]])
    described |= {f"base.{key}": value for key, value in dataclasses.asdict(fit.recipe).items()} | {
        "loss": f"{loss.__module__}.{loss.__name__}",
        "optimiser": [fit.clip, fit.decay_norms, fit.views],
        "initial weights": digest(fit.params, fit.frozen),
        "base files": hashlib.sha256(files.encode()).hexdigest()[:12],
    }
    if not loss.__module__.startswith("cil_jax."):
        described |= _own_loss(fit.loss)
    if isinstance(fit.data, Examples):
        described[IMAGES] = digest(ids_of(fit.data), fit.data.labels.astype(int))
    return json.loads(json.dumps(described))


def borrow(
    config: ConfigDict, wanted: dict[str, Any], unknown: Sequence[str] = ()
) -> tuple[Any, float]:
    """The result of the base fit in `run.base_from`, and the seconds that it took there.

    The signature's `unknown` keys are not compared.
    """
    path = fileio.resolve(config.run.base_from)
    read_manifest(path)
    newest = Checkpoints(path).newest()
    if newest is None or ENTRY not in newest[1]:
        raise InputError(
            f"run.base_from is '{path}', which has trained no base yet. Finish it first."
        )
    record, state = newest
    found = loading.affecting_results(record["base"]["signature"])
    if changed := loading.differences(found, wanted | {key: found.get(key) for key in unknown}):
        raise InputError(
            f"run.base_from is '{path}', whose base was trained another way. Match it, or leave "
            f"run.base_from empty:{changed}"
        )
    return state[ENTRY], record["base"]["seconds"]
