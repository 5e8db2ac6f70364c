"""The base, and stage I: training each task's branch and head."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from cil_jax._backbones.resnet import Network, run_parts, split_variables
from cil_jax._data import memory
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import AUGMENTED, Batch, Table
from cil_jax._engine.stages import Extract, Fit, Stage, State, Task, Updates
from cil_jax._math import heads, recipes
from cil_jax._methods import common

_LEAST_NEGATIVES = 32


def _train_base(task: Task, state: State) -> Fit:
    fit = common.fit_cosine_network(task, state, task.train)

    def apart(params: Any, stats: Any) -> Updates:
        model = fit.then(params, stats)["model"]
        trunk, branch = split_variables(task.network, model["backbone"])
        return {"trunk": trunk, "branch/0": branch, "head/0": model["head"]}

    return dataclasses.replace(fit, then=apart)


def _needs_negatives(task: Task) -> bool:
    return len(task.tasks[-1]) < task.config.fusion.negatives_below


def _branch_data(task: Task, state: State) -> Examples:
    """The task's images labelled by head row, with old exemplars if its classes are few."""
    labels = task.tasks[-1]
    data = dataclasses.replace(task.train, labels=np.searchsorted(labels, task.train.labels))
    if not _needs_negatives(task):
        return data
    old = memory.shuffled(memory.recall(state, task.index - 1), task.config.seed, task.index)
    old = old[~np.isin(old.labels, labels)][: max(2 * len(data), _LEAST_NEGATIVES)]
    # They get one more row, which is dropped after the fit.
    return data + dataclasses.replace(old, labels=np.full(len(old), len(labels)))


def _views(task: Task, data: Examples) -> int:
    """How many views of an image stage I cycles through; 0 if each epoch has its own."""
    options, views = task.config.data, task.config.incremental.views
    if options.augment == "none" and not options.flip and not any(options.jitter):
        return 1
    return views if views < recipes.scaled_to(task.recipe, len(data)).epochs else 0


def _trunk_output(network: Network, trunk: Any, batch: Batch) -> Array:
    return run_parts(network, trunk, batch["images"])[0][-1]


def run_trunk(task: Task, state: State) -> Extract | Updates:
    """Stores the frozen trunk's output, when views repeat and it fits the budget."""
    if f"head/{task.index}" in state:
        return {}
    data, size = _branch_data(task, state), task.config.data.image_size
    views, forward = _views(task, data), functools.partial(_trunk_output, task.network)
    images = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
    one = jax.eval_shape(forward, state["trunk"], {"images": images})
    if not 0 < len(data) * views * one.size * 4 <= task.config.run.trunk_cache_bytes:
        return {}
    return Extract(
        data=data,
        forward=forward,
        frozen=state["trunk"],
        kind=AUGMENTED,
        views=views,
        then=lambda outputs, data: {"trunk_outputs": {"values": outputs, "labels": data.labels}},
    )


def train(task: Task, state: State) -> Fit | Updates:
    if f"head/{task.index}" in state:  # Imported, or taken from the run being refitted.
        return {}
    if not task.index:
        return _train_base(task, state)
    classes, negatives = len(task.tasks[-1]), _needs_negatives(task)
    rows = heads.cosine_rows(task.rng("head"), classes + negatives, task.network.feature_size)
    images, cached = _branch_data(task, state), state.get("trunk_outputs")
    labels = {"labels": cached["labels"].astype(np.int32)} if cached else {}
    return Fit(
        data=Table({"activations": cached["values"]}, labels) if cached else images,
        views=_views(task, images),
        params={"backbone": state["branch/0"]["params"], "head": {"weight": rows}},
        stats=state["branch/0"]["batch_stats"],
        frozen={} if cached else {"trunk": state["trunk"]},
        loss=functools.partial(common.cosine_loss, task.network),
        recipe=task.recipe,
        then=lambda params, stats: {
            f"branch/{task.index}": {"params": params["backbone"], "batch_stats": stats},
            f"head/{task.index}": {"weight": params["head"]["weight"][:classes]},
            "trunk_outputs": None,
        },
    )


def stages(task: Task) -> list[Stage]:
    return [run_trunk, train] if task.index else [train]
