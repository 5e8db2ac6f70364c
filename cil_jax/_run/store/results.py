"""Builds `results.json` from a run's record."""

import importlib.metadata
import platform
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from cil_jax._engine.method import PHOTOS, Method
from cil_jax._engine.task import State
from cil_jax._math import metrics
from cil_jax._math.trees import Tree
from cil_jax._methods import is_file
from cil_jax._run.store.record import Json, Record
from cil_jax._run.store.run_folder import Manifest
from cil_jax._storage import private_paths
from cil_jax._storage.python_files import code_digest, file_digest

FORMAT = 1
_PACKAGES = ("cil-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def environment(method: str) -> Json:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if is_file(method):
        versions |= {"method": file_digest(Path(method)), "method_code": code_digest(Path(method))}
    kind = jax.devices()[0].device_kind
    return {
        "versions": versions,
        "devices": {"kind": kind, "count": jax.device_count(), "hosts": jax.process_count()},
    }


def _count(model: Tree) -> int:
    leaves = jax.tree.leaves_with_path(model)
    counted = (x for path, x in leaves if "batch_stats" not in jax.tree_util.keystr(path))
    return sum(np.size(x) for x in counted if np.asarray(x).dtype.kind == "f")


def variant_parameters(method: Method, state: State) -> dict[str, int]:
    """The numbers in each variant's model."""
    model = method.model(state)
    return {variant: _count(method.narrowed(model, variant)) for variant in method.variants}


def memory_bytes(method: Method, state: State) -> dict[str, int]:
    """The bytes of each kind of memory."""

    def shelves(*names: str) -> list[Tree]:
        return [state[name] for name in state if "/" in name and name.partition("/")[0] in names]

    photos: Tree = state.get(PHOTOS, {}) if method.relearns else {}
    statistics = [*shelves("statistics"), photos]
    return {
        "exemplar_bytes": sum(
            block["pixels"].nbytes for block in shelves("exemplars", *method.shelves)
        ),
        "statistics_bytes": sum(x.nbytes for x in jax.tree.leaves(statistics)),
    }


def _summary(steps: list[Json]) -> Json:
    means = ("acc_all", "acc_avg", "top5", "acc_all_with_dev")
    return {
        name: metrics.mean_of_known([step.get(name) for step in steps])
        for name in means
        if name in steps[-1]
    } | {
        "forgetting": metrics.forgetting([step["task_acc"] for step in steps]),
        "backward_transfer": metrics.backward_transfer([step["task_acc"] for step in steps]),
        "steps": steps,
    }


def results_of(manifest: Manifest, method: Method, record: Record) -> Json:
    steps = record.steps
    labels_seen = np.maximum.accumulate([max(labels) + 1 for labels in manifest.tasks])
    seen = np.searchsorted(list(manifest.label_of.values()), labels_seen)
    others = [name for name in steps[-1] if name not in method.variants]
    variants = {name: _summary([step[name] for step in steps]) for name in method.variants}
    for name, count in record.variant_parameters.items():
        variants[name]["parameters"] = count
    return {
        "format": FORMAT,
        "method": manifest.settings.method,
        "classes": manifest.shown,
        "parent": manifest.parent_run,
        "tasks": np.diff(seen, prepend=0).tolist(),
        "finished": len(steps) == len(manifest.tasks),
        "variants": variants,
        "diagnostics": {name: _summary([s[name] for s in steps if name in s]) for name in others},
        "test_split": record.test_split,
        "data": record.data,
        **record.sizes,
        "seconds": sum(timing["seconds"] for timing in record.timings.values()),
        "timings": record.timings,
        "broken_files": record.broken_files,
        **record.environment,
        "config": dict(sorted(private_paths.hidden(manifest.config).items())),
    }
