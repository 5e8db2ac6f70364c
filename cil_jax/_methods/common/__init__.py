"""Stages and functions that methods share.

A method keeps its network in the entry `model`: {"backbone": variables, "head": {...}}. A Fit
replaces that entry only when it ends, so during the fit the entry is the teacher.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Change,
    Examples,
    Extract,
    Fit,
    InputError,
    Stage,
    State,
    Task,
    Tree,
    Updates,
    Variables,
    cross_entropy,
    heads,
    herd,
    named,
)
from cil_jax._methods.common.adapters import (
    adapter_features,
    features_of_each,
    first_adapters,
    fit_adapters,
    model_features,
)
from cil_jax._methods.common.losses import (
    cross_entropy_among_new,
    distilled_cross_entropy,
    flat_distillation,
    softened_distillation,
)
from cil_jax._methods.common.moments import pooled_moments
from cil_jax._methods.common.padding import among_classes, class_count, padded_fit, padded_heads
from cil_jax._methods.common.queries import query_of, store_queries, with_stored_queries
from cil_jax._methods.common.ridge import (
    least_penalty,
    lifted,
    lifted_chunks,
    lifted_sums,
    ridge_scores,
    ridge_sums,
    solved_ridge,
)
from cil_jax._methods.common.task_heads import (
    appended,
    backbone_with,
    fit_with_task_head,
    local_cross_entropy,
    task_classes,
)

__all__ = [
    "adapter_features",
    "among_classes",
    "appended",
    "as_model",
    "backbone_stages",
    "backbone_with",
    "class_count",
    "class_means",
    "cosine_loss",
    "cosine_scores",
    "cross_entropy_among_new",
    "distilled_cross_entropy",
    "extract_features",
    "extract_joined",
    "features_of_each",
    "first_adapters",
    "first_backbone",
    "fit_adapters",
    "fit_cosine_network",
    "fit_linear_network",
    "fit_network",
    "fit_with_task_head",
    "fixed_keys",
    "flat_distillation",
    "grown_linear_model",
    "herd_exemplars",
    "herd_joined",
    "joined_features",
    "least_penalty",
    "lifted",
    "lifted_chunks",
    "lifted_sums",
    "linear_logits",
    "linear_scores",
    "local_cross_entropy",
    "model_features",
    "model_with_prototypes",
    "nearest_mean",
    "padded_fit",
    "padded_heads",
    "pooled_moments",
    "query_of",
    "ridge_scores",
    "ridge_sums",
    "softened_distillation",
    "solved_ridge",
    "store_queries",
    "task_classes",
    "trained_features",
    "trained_logits",
    "trained_taps",
    "with_stored_queries",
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
    return cross_entropy(among_classes(frozen, logits), batch.labels, smoothing), stats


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


def first_backbone(task: Task, state: State) -> Fit | Updates:
    """A stage for a backbone that then stays frozen: the pretrained one, or else a cosine base."""
    if task.config.model.pretrained:
        return as_model(task.initial_variables(), {})
    return fit_cosine_network(task, state, task.train)


def backbone_stages(task: Task) -> list[Stage]:
    """For the first task, `first_backbone`, under a name that seeds it as other methods' bases."""
    return [] if task.index else [named("train#backbone", first_backbone)]


def grown_linear_model(task: Task, state: State) -> tuple[Variables, dict[str, np.ndarray]]:
    """The current backbone, and its linear head with rows for the new classes."""
    count = task.seen_classes - task.old_classes
    weight = heads.normal_rows(task.rng("head"), count, task.network.feature_size)
    new = {"weight": weight, "bias": np.zeros(count, np.float32)}
    if not task.index:
        return task.initial_variables(), new
    model = state["model"]
    return model["backbone"], {k: np.concatenate([model["head"][k], new[k]]) for k in new}


def trained_features(
    network: Branching, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    """As `trained_taps`, pooled [batch, dim] for a linear head."""
    taps, stats = trained_taps(network, params, stats, frozen, batch)
    return network.pool(taps[-1], for_linear_head=True), stats


def trained_logits(
    network: Branching, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    """As `trained_taps`, through the linear head in `params`."""
    features, stats = trained_features(network, params, stats, frozen, batch)
    return among_classes(frozen, heads.linear(params["head"], features)), stats


def _linear_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits, stats = trained_logits(network, params, stats, frozen, batch)
    return cross_entropy(logits, batch.labels, smoothing), stats


def fit_linear_network(
    task: Task, state: State, data: Examples, then: Callable[[Variables, Tree], Updates] = as_model
) -> Fit:
    """Trains `grown_linear_model` on `data` by cross-entropy. `then` is as in `fit_network`."""
    loss = functools.partial(_linear_loss, task.network, task.recipe.label_smoothing)
    return fit_network(task, *grown_linear_model(task, state), then, data=data, loss=loss)


def joined_features(network: Branching, backbones: Sequence[Variables], images: Array) -> Array:
    """The features [batch, backbones * dim] that a linear head on all of them reads."""
    last_taps = (network.taps(backbone, images)[0][-1] for backbone in backbones)
    return jnp.concatenate([network.pool(tap, for_linear_head=True) for tap in last_taps], 1)


def linear_logits(network: Branching, model: Tree, images: Array) -> Array:
    """Logits [batch, classes] of a `model` with a linear head, for inference."""
    return heads.linear(model["head"], joined_features(network, [model["backbone"]], images))


def linear_scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    """A Method's `scores` for a linear head, as the variant "cnn"."""
    return {"cnn": linear_logits(network, model, images)}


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


def _joined(network: Branching, backbones: Sequence[Variables], batch: Batch) -> Array:
    return joined_features(network, backbones, batch.images)


def extract_joined(
    task: Task,
    backbones: Sequence[Variables],
    data: Examples,
    then: Callable[[np.ndarray, Examples], Updates],
    **extract: Any,
) -> Extract:
    """An Extract of the `joined_features` of `data`, with any other fields given."""
    forward = functools.partial(_joined, task.network)
    return Extract(data=data, forward=forward, frozen=backbones, then=then, **extract)


def herd_joined(task: Task, state: State, backbones: Sequence[Variables]) -> Extract:
    """Remembers this task's images, as `herd` chooses them without repeats on unit features."""

    def choose(features: np.ndarray, data: Examples) -> Updates:
        rows = herd(heads.on_sphere(features, 1), data.labels, task.quota, repeats=False)
        return task.remember(state, data[rows])

    return extract_joined(task, backbones, task.train, choose)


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


def fixed_keys(*prefixes: str) -> Callable[[Change], Sequence[str]]:
    """A Method's `stale` that keeps every entry, and refuses to change keys that start so."""

    def stale(change: Change) -> Sequence[str]:
        if fixed := change.touches(*prefixes):
            raise InputError(
                f"`{change.command}` keeps the model, so it can't change {fixed[0]!r}. Remove it."
            )
        return ()

    return stale
