"""APER (Zhou et al., IJCV 2024): adapt once, then class means of the plain and adapted features."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Examples,
    Extract,
    Fit,
    Method,
    Stage,
    State,
    Task,
    Tree,
    Updates,
    common,
    heads,
    require,
)

_MEANS = "statistics/means"
_frozen_model = common.backbone_with("adapters")


@dataclasses.dataclass(frozen=True)
class Options:
    bottleneck: int = 64


def check(options: Options, network: Branching) -> None:
    network.as_transformer()
    require("aper.bottleneck", options.bottleneck, options.bottleneck > 0, "a number above 0")


def train(task: Task, state: State) -> Fit | Updates:
    start = common.first_adapters(task.network, task.rng("adapters"), task.options.bottleneck)
    backbone = state["model"]["backbone"]
    return common.fit_adapters(task, backbone, start, lambda adapters: {"adapters": adapters})


def features(network: Branching, model: Tree, images: Array) -> Array:
    """[batch, 2 * feature_size]. Neither half is normalised."""
    plain, _ = network.features(model["backbone"], images)
    return jnp.concatenate([plain, common.model_features(network, model, images)], 1)


def _forward(network: Branching, model: Tree, batch: Batch) -> Array:
    return features(network, model, batch.images)


def measure(task: Task, state: State) -> Extract:
    def pool(found: np.ndarray, data: Examples) -> Updates:
        kept = state.get(_MEANS, {})
        return {_MEANS: common.pooled_moments(kept, found, data.labels, task.seen_classes, False)}

    forward = functools.partial(_forward, task.network)
    return Extract(data=task.train, forward=forward, frozen=_frozen_model(state), then=pool)


def stages(task: Task) -> list[Stage]:
    return [measure] if task.index else [*common.backbone_stages(task), train, measure]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    return {"nme": heads.cosine(model["means"], features(network, model, images))}


METHOD = Method(
    stages=stages,
    scores=scores,
    variants=("nme",),
    model=lambda state: _frozen_model(state) | {"means": state[_MEANS]["means"]},
    features=features,
    padded=common.padded_heads,
    options=Options,
    check=check,
    trains_backbone=False,
    stale=common.fixed_keys("aper."),
)
