"""Stages and functions that several methods share.

Methods with one network keep it in the entry `model`: {"backbone": variables, "head": {...}}.
A Fit replaces that entry only when it ends, so during the fit the entry is the teacher.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from cil_jax._backbones import pretrained
from cil_jax._backbones.resnet import Network, Variables, pool, run_parts, split_variables
from cil_jax._data import memory
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import MIRRORED, Batch
from cil_jax._engine.stages import Extract, Fit, State, Task, Updates
from cil_jax._math import heads, herding
from cil_jax._math.losses import cross_entropy, unit

_NME_SCALE = 16.0  # Turns cosines into usable probabilities; it changes no prediction.


def first_backbone(task: Task) -> Variables:
    name = task.config.model.pretrained
    if name:
        return pretrained.backbone_from(pretrained.read_tensors(name), task.network, name)
    return task.network.init(task.rng("backbone"))


def trained_taps(
    network: Network, params: Any, stats: Any, frozen: Any, batch: Batch
) -> tuple[list[Array], Any]:
    """Runs `frozen["trunk"]`, if any, for inference, then `params["backbone"]` for training.

    Returns each part's output, and the trained parts' statistics. A batch may bring the trunk's
    output instead of images.
    """
    if "activations" in batch:
        fixed = [batch["activations"]]
    else:
        fixed = run_parts(network, frozen.get("trunk", {}), batch["images"])[0]
    variables = {"params": params["backbone"], "batch_stats": stats}
    trained, stats = run_parts(network, variables, fixed[-1], train=True)
    return fixed + trained[1:], stats


def cosine_loss(network: Network, params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    taps, stats = trained_taps(network, params, stats, frozen, batch)
    logits = heads.cosine(params["head"]["weight"], pool(taps[-1]))
    return cross_entropy(logits, batch["labels"]), stats


def fit_network(
    task: Task,
    backbone: Variables,
    head: Mapping[str, Any],
    then: Callable[[Variables, Any], Updates],
    frozen: Mapping[str, Any] | None = None,
    **fit: Any,
) -> Fit:
    """A Fit of backbone and head that honours `base.freeze_trunk`, which holds for good."""
    trunk: Variables = {}
    if task.config.base.freeze_trunk:
        trunk, backbone = split_variables(task.network, backbone)

    def joined(params: Any, stats: Any) -> Updates:
        variables = {"params": params["backbone"], "batch_stats": stats}
        return then({k: {**trunk.get(k, {}), **v} for k, v in variables.items()}, params["head"])

    return Fit(
        params={"backbone": backbone["params"], "head": head},
        stats=backbone["batch_stats"],
        frozen={**(frozen or {}), "trunk": trunk},
        then=joined,
        recipe=fit.pop("recipe", task.recipe),
        **fit,
    )


def as_model(backbone: Variables, head: Any) -> Updates:
    return {"model": {"backbone": backbone, "head": head}}


def new_cosine_rows(task: Task) -> np.ndarray:
    count = task.seen_classes - task.old_classes
    return heads.cosine_rows(task.rng("head"), count, task.network.feature_size)


def fit_cosine_network(task: Task, state: State, data: Examples) -> Fit:
    """Grows a cosine head, and trains everything. On the base task this is fusion's fit too."""
    rows = new_cosine_rows(task)
    if task.index:
        rows = np.concatenate([state["model"]["head"]["weight"], rows])
    backbone = state["model"]["backbone"] if task.index else first_backbone(task)
    loss = functools.partial(cosine_loss, task.network)
    return fit_network(task, backbone, {"weight": rows}, as_model, data=data, loss=loss)


def cosine_scores(network: Network, model: Any, images: Array) -> dict[str, Array]:
    features, _ = network.features(model["backbone"], images)
    return {"cnn": heads.cosine(model["head"]["weight"], features)}


def grown_linear_model(task: Task, state: State) -> tuple[Variables, dict[str, np.ndarray]]:
    """The current backbone, and its linear head with rows for the new classes."""
    count = task.seen_classes - task.old_classes
    weight = heads.normal_rows(task.rng("head"), count, task.network.feature_size)
    new = {"weight": weight, "bias": np.zeros(count, np.float32)}
    if not task.index:
        return first_backbone(task), new
    old = state["model"]["head"]
    return state["model"]["backbone"], {k: np.concatenate([old[k], new[k]]) for k in new}


def last_tap(network: Network, model: Any, images: Array) -> Array:
    return run_parts(network, model["backbone"], images)[0][-1]


def linear_logits(head: Any, tap: Array) -> Array:
    # PODNet's backbones end without a ReLU, and their linear heads read the rectified tap.
    return heads.linear(head, pool(jax.nn.relu(tap)))


def pooled_features(network: Network, backbone: Variables, batch: Batch) -> Array:
    return network.features(backbone, batch["images"])[0]


def extract_features(task: Task, state: State, data: Examples, then: Any, **how: Any) -> Extract:
    forward = functools.partial(pooled_features, task.network)
    return Extract(data=data, forward=forward, frozen=state["model"]["backbone"], then=then, **how)


def herd(task: Task, state: State) -> Extract:
    """Chooses the exemplars of this task's classes."""

    def choose(features: np.ndarray, data: Examples) -> Updates:
        count = memory.quota(task.config, task.seen_classes)
        return task.remember(state, data[herding.herd(features, data.labels, count)])

    return extract_features(task, state, task.train, choose)


def class_means(task: Task, state: State) -> Extract:
    """NME's prototypes: the mean unit feature of a class's exemplars and their mirror images."""

    def average(features: np.ndarray, data: Examples) -> Updates:
        sums = np.zeros((task.seen_classes, features.shape[-1]), np.float32)
        np.add.at(sums, data.labels, heads.on_sphere(features, 1).sum(1))
        return {"prototypes": heads.on_sphere(sums, 1)}

    views = 2 if task.config.data.flip else 1
    return extract_features(task, state, task.exemplars(state), average, kind=MIRRORED, views=views)


def model_with_prototypes(state: State) -> Any:
    return state["model"] | {"prototypes": state["prototypes"]}


def nearest_mean(model: Any, features: Array) -> Array:
    return _NME_SCALE * heads.project(unit(features), model["prototypes"])
