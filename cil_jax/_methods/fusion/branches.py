"""The base, and stage I: training each task's branch and head."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Examples,
    Extract,
    Fit,
    Stage,
    State,
    Table,
    Task,
    Tree,
    Updates,
    Variables,
    common,
    heads,
)

_LEAST_NEGATIVES = 32


def as_base(network: Branching, variables: Variables, head: Mapping[str, np.ndarray]) -> Updates:
    trunk, branch = network.divide(variables)
    return {"trunk": trunk, "branch/0": branch, "head/0": head}


def _train_base(task: Task, state: State) -> Fit:
    fit = common.fit_cosine_network(task, state, task.train)

    def apart(params: Tree, stats: Tree) -> Updates:
        model = fit.then(params, stats)["model"]
        return as_base(task.network, model["backbone"], model["head"])

    return dataclasses.replace(fit, then=apart)


def _needs_negatives(task: Task) -> bool:
    return len(task.tasks[-1]) < task.options.negatives_below


def _branch_data(task: Task, state: State) -> Examples:
    """The task's images labelled by head row, with old exemplars if its classes are few."""
    labels = task.tasks[-1]
    data = dataclasses.replace(task.train, labels=np.searchsorted(labels, task.train.labels))
    if not _needs_negatives(task):
        return data
    old = task.exemplars(state).shuffled(task.seed, task.index)
    old = old[~np.isin(old.labels, labels)][: max(2 * len(data), _LEAST_NEGATIVES)]
    # They get one more row, which is dropped after the fit.
    return data + dataclasses.replace(old, labels=np.full(len(old), len(labels)))


def _trunk_output(network: Branching, trunk: Variables, batch: Batch) -> Array:
    taps, _ = network.taps(trunk, batch.images)
    return taps[-1]


def run_trunk(task: Task, state: State) -> Extract | Updates:
    """Stores the frozen trunk's output, when views repeat at one size and it fits the budget."""
    if f"head/{task.index}" in state or task.recipe.sizes:
        return {}
    data = _branch_data(task, state)
    views = task.repeated_views(len(data))
    forward = functools.partial(_trunk_output, task.network)
    image = jax.ShapeDtypeStruct((1, task.image_size, task.image_size, 3), np.float32)
    one = jax.eval_shape(forward, state["trunk"], Batch(images=image))
    if not 0 < len(data) * views * one.size * 4 <= task.cache_bytes:
        return {}
    return Extract(
        data=data,
        forward=forward,
        frozen=state["trunk"],
        kind="augmented",
        views=views,
        feeds_fit=True,
        then=lambda outputs, data: {"trunk_outputs": {"values": outputs, "labels": data.labels}},
    )


def train(task: Task, state: State) -> Fit | Updates:
    if f"head/{task.index}" in state:  # Imported, or taken from the run being refitted.
        return {}
    if not task.index:
        return _train_base(task, state)
    classes = len(task.tasks[-1])
    count = classes + _needs_negatives(task)
    rows = heads.cosine_rows(task.rng("head"), count, task.network.feature_size)
    images = _branch_data(task, state)
    data: Examples | Table = images
    frozen = {"trunk": state["trunk"]}
    if cached := state.get("trunk_outputs"):
        labels = cached["labels"].astype(np.int32)
        data = Table({"activations": cached["values"]}, {"labels": labels})
        frozen = {}
    first: Variables = state["branch/0"]
    return Fit(
        data=data,
        views=task.repeated_views(len(images)),
        params={"backbone": first["params"], "head": {"weight": rows}},
        stats=first["batch_stats"],
        frozen=frozen,
        loss=functools.partial(common.cosine_loss, task.network, task.recipe.label_smoothing),
        recipe=task.recipe,
        then=lambda params, stats: {
            f"branch/{task.index}": Variables(params=params["backbone"], batch_stats=stats),
            f"head/{task.index}": {"weight": params["head"]["weight"][:classes]},
            "trunk_outputs": None,
        },
    )


def stages(task: Task) -> list[Stage]:
    return [run_trunk, train] if task.index else [train]
