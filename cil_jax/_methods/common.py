"""Stages and functions for methods that train one network.

Such a method keeps it in the entry `model`: {"backbone": variables, "head": {...}}. A Fit replaces
that entry only when it ends, so during the fit the entry is the teacher.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Examples,
    Extract,
    Fit,
    State,
    Task,
    Tree,
    Updates,
    Variables,
    cross_entropy,
    heads,
    herd,
)

__all__ = [
    "as_model",
    "class_means",
    "cosine_loss",
    "cosine_scores",
    "extract_features",
    "fit_cosine_network",
    "fit_network",
    "grown_linear_model",
    "herd_exemplars",
    "linear_logits",
    "model_with_prototypes",
    "nearest_mean",
    "trained_taps",
]

_NME_SCALE = 16.0  # Turns cosines into usable probabilities; it changes no prediction.


def fit_network(
    task: Task,
    backbone: Variables,
    head: Mapping[str, Tree],
    then: Callable[[Variables, Tree], Updates],
    frozen: Mapping[str, Tree] | None = None,
    **fit: Any,
) -> Fit:
    """A Fit whose params are {"backbone", "head"}, and that honours `task.freeze_trunk`.

    Args:
        task: The stage's.
        backbone: The variables to start from.
        head: The arrays to train beside them.
        then: `then(backbone, head)` gets both as trained, and returns the updates.
        frozen: For the loss. It gains "trunk", for `trained_taps`.
        **fit: The Fit's other fields. `recipe` is the task's by default.
    """
    trunk: Mapping[str, Tree] = {}
    if task.freeze_trunk:
        trunk, backbone = task.network.divide(backbone)

    def joined(params: Tree, stats: Tree) -> Updates:
        whole = Variables(
            params=trunk.get("params", {}) | params["backbone"],
            batch_stats=trunk.get("batch_stats", {}) | stats,
        )
        return then(whole, params["head"])

    return Fit(
        params={"backbone": backbone["params"], "head": head},
        stats=backbone["batch_stats"],
        frozen={**(frozen or {}), "trunk": trunk},
        then=joined,
        recipe=fit.pop("recipe", task.recipe),
        **fit,
    )


def trained_taps(
    network: Branching, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[list[Array], Tree]:
    """Runs `frozen["trunk"]`, if any, for inference, and then `params["backbone"]` for training.

    It takes a loss's arguments. A batch may bring the trunk's output as "activations".

    Returns:
        The input and each part's output, and the trained parts' statistics.
    """
    if "activations" in batch:
        fixed = [batch["activations"]]
    else:
        fixed, _ = network.taps(frozen.get("trunk", {}), batch.images)
    variables = Variables(params=params["backbone"], batch_stats=stats)
    trained, stats = network.taps(variables, fixed[-1], train=True)
    return fixed + trained[1:], stats


def as_model(backbone: Variables, head: Tree) -> Updates:
    """The updates that make `backbone` and `head` the entry `model`."""
    return {"model": {"backbone": backbone, "head": head}}


def cosine_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    """Cross-entropy of a cosine head, for `fit_network`. Bind `network` and label `smoothing`."""
    taps, stats = trained_taps(network, params, stats, frozen, batch)
    logits = heads.cosine(params["head"]["weight"], network.pool(taps[-1]))
    return cross_entropy(logits, batch.labels, smoothing), stats


def fit_cosine_network(task: Task, state: State, data: Examples) -> Fit:
    """Gives the cosine head rows for the new classes, and trains everything on `data`."""
    count = task.seen_classes - task.old_classes
    rows = heads.cosine_rows(task.rng("head"), count, task.network.feature_size)
    if task.index:
        rows = np.concatenate([state["model"]["head"]["weight"], rows])
    backbone = state["model"]["backbone"] if task.index else task.initial_variables()
    loss = functools.partial(cosine_loss, task.network, task.recipe.label_smoothing)
    return fit_network(task, backbone, {"weight": rows}, as_model, data=data, loss=loss)


def cosine_scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    """A Method's `scores` for a cosine head, as the variant "cnn"."""
    features, _ = network.features(model["backbone"], images)
    return {"cnn": heads.cosine(model["head"]["weight"], features)}


def grown_linear_model(task: Task, state: State) -> tuple[Variables, dict[str, np.ndarray]]:
    """The current backbone, and its linear head with rows for the new classes."""
    count = task.seen_classes - task.old_classes
    weight = heads.normal_rows(task.rng("head"), count, task.network.feature_size)
    new = {"weight": weight, "bias": np.zeros(count, np.float32)}
    if not task.index:
        return task.initial_variables(), new
    model = state["model"]
    return model["backbone"], {k: np.concatenate([model["head"][k], new[k]]) for k in new}


def linear_logits(network: Branching, model: Tree, images: Array) -> Array:
    """Logits [batch, classes] of a `model` with a linear head, for inference."""
    taps, _ = network.taps(model["backbone"], images)
    return heads.linear(model["head"], network.pool(taps[-1], for_linear_head=True))


def _features(network: Branching, backbone: Variables, batch: Batch) -> Array:
    return network.features(backbone, batch.images)[0]


def extract_features(
    task: Task,
    state: State,
    data: Examples,
    then: Callable[[np.ndarray, Examples], Updates],
    **extract: Any,
) -> Extract:
    """An Extract of the model's features [rows, dim] of `data`, with any other fields given."""
    forward = functools.partial(_features, task.network)
    backbone = state["model"]["backbone"]
    return Extract(data=data, forward=forward, frozen=backbone, then=then, **extract)


def herd_exemplars(task: Task, state: State) -> Extract:
    """A stage that remembers this task's images, as chosen by `herd`."""

    def choose(features: np.ndarray, data: Examples) -> Updates:
        return task.remember(state, data[herd(features, data.labels, task.quota)])

    return extract_features(task, state, task.train, choose)


def class_means(task: Task, state: State) -> Extract:
    """A stage that stores `prototypes`: the mean unit feature of each class's exemplars."""

    def average(features: np.ndarray, data: Examples) -> Updates:
        sums = np.zeros((task.seen_classes, features.shape[-1]), np.float32)
        np.add.at(sums, data.labels, heads.on_sphere(features, 1).sum(1))
        return {"prototypes": heads.on_sphere(sums, 1)}

    data = task.exemplars(state)
    return extract_features(task, state, data, average, kind="mirrored", views=1 + task.flips)


def model_with_prototypes(state: State) -> Tree:
    """A Method's `model` that includes what `class_means` stored."""
    return state["model"] | {"prototypes": state["prototypes"]}


def nearest_mean(model: Tree, features: Array) -> Array:
    """Logits [batch, classes]: 16 times the cosines of `features` with the model's prototypes."""
    return _NME_SCALE * heads.project(heads.unit(features), model["prototypes"])
