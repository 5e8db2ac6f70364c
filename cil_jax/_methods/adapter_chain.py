"""One set of adapters that every task trains further, under a head that follows their drift.

A task's images are seen before and after it. The affine map between the two carries the old
classes' statistics into the new space, so no image is kept and a prediction takes one pass.
"""

import dataclasses
import functools

import numpy as np
import scipy.linalg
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

# "counts" [classes], "means" [classes, dim], and the "scatter" [dim, dim] within the classes.
_MOMENTS = "statistics/moments"
_BEFORE = "features_before"
_LEAST_PENALTY = 1e-6  # Features that never vary still give a matrix that can be solved.


@dataclasses.dataclass(frozen=True)
class Options:
    bottleneck: int = 64
    drift_penalty: float = 0.1
    shrinkage: float = 0.1


def check(options: Options, network: Branching) -> None:
    network.as_transformer()
    for name, value in dataclasses.asdict(options).items():
        require(f"adapter_chain.{name}", value, value > 0, "a number above 0")


def _ridge(matrix: np.ndarray, right: np.ndarray, share: float) -> np.ndarray:
    """Solves with `share` of the mean of the matrix's diagonal added to that diagonal."""
    penalty = max(share * np.trace(matrix) / len(matrix), _LEAST_PENALTY)
    return scipy.linalg.solve(matrix + penalty * np.eye(len(matrix)), right, assume_a="pos")


def carried(moments: Tree, before: np.ndarray, after: np.ndarray, penalty: float) -> Tree:
    """The moments, under the affine map that best takes `before` [images, dim] to `after`.

    The penalty pulls the map towards a plain shift. What it leaves unexplained is added as noise.
    """
    start, end = before.mean(0, float), after.mean(0, float)
    inputs, outputs = before - start, after - end
    linear = np.eye(len(start)) + _ridge(inputs.T @ inputs, inputs.T @ (outputs - inputs), penalty)
    errors = outputs - inputs @ linear
    noise = moments["counts"].sum() / len(errors) * errors.T @ errors
    return moments | {
        "means": (moments["means"] - start) @ linear + end,
        "scatter": linear.T @ moments["scatter"] @ linear + noise,
    }


def pooled(moments: Tree, features: np.ndarray, labels: np.ndarray, classes: int) -> Tree:
    """The moments, or none, with more images. Those of a known class are pooled in exactly."""
    kept = {name: moments[name] for name in ("counts", "means") if moments}
    whole = common.pooled_moments(kept, features, labels, classes, covariances=False)
    centred = features.astype(float) - whole["means"][labels]
    scatter = centred.T @ centred
    if moments:
        moved = moments["means"] - whole["means"][: len(moments["means"])]
        scatter += moments["scatter"] + moved.T * moments["counts"] @ moved
    return whole | {"scatter": scatter.astype(np.float32)}


def discriminant(moments: Tree, shrinkage: float) -> Tree:
    """The linear head of Gaussian classes that share a covariance and are equally likely."""
    covariance = moments["scatter"].astype(float) / moments["counts"].sum()
    weight = _ridge(covariance, moments["means"].T, shrinkage).T
    bias = -0.5 * (weight * moments["means"]).sum(1)
    return {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}


def _forward(network: Branching, model: Tree, batch: Batch) -> Array:
    return common.model_features(network, model, batch.images)


_adapted = common.backbone_with("adapters")


def start(task: Task, state: State) -> Updates:
    rng = task.rng("adapters")
    return {"adapters": common.first_adapters(task.network, rng, task.options.bottleneck)}


def look_before(task: Task, state: State) -> Extract:
    def keep(features: np.ndarray, data: Examples) -> Updates:
        return {_BEFORE: {"features": features, "ids": data.ids, "labels": data.labels}}

    forward = functools.partial(_forward, task.network)
    return Extract(data=task.train, forward=forward, frozen=_adapted(state), then=keep)


def train(task: Task, state: State) -> Fit | Updates:
    """The throwaway head starts at the classes' centred means, so that few steps suffice."""
    backbone, before = state["model"]["backbone"], state[_BEFORE]
    fit = common.fit_adapters(task, backbone, state["adapters"], lambda its: {"adapters": its})
    if not isinstance(fit, Fit):
        return fit
    found = before["features"], before["labels"], task.seen_classes
    means = pooled(state.get(_MOMENTS, {}), *found)["means"][common.task_classes(task)]
    head = {"weight": heads.on_sphere(means - means.mean(0)), "scale": np.float32(heads.RADIUS**2)}
    return dataclasses.replace(fit, params=fit.params | head)


def measure(task: Task, state: State) -> Extract:
    options: Options = task.options
    before = state[_BEFORE]

    def solved(features: np.ndarray, data: Examples) -> Updates:
        if moments := state.get(_MOMENTS, {}):
            _, then, now = np.intersect1d(before["ids"], data.ids, return_indices=True)
            moments = carried(
                moments, before["features"][then], features[now], options.drift_penalty
            )
        moments = pooled(moments, features, data.labels, task.seen_classes)
        return {_MOMENTS: moments, "head": discriminant(moments, options.shrinkage), _BEFORE: None}

    forward = functools.partial(_forward, task.network)
    return Extract(data=task.train, forward=forward, frozen=_adapted(state), then=solved)


def stages(task: Task) -> list[Stage]:
    first = [] if task.index else [*common.backbone_stages(task), start]
    return [*first, look_before, train, measure]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    return {"lda": heads.linear(model["head"], common.model_features(network, model, images))}


METHOD = Method(
    stages=stages,
    scores=scores,
    variants=("lda",),
    model=common.backbone_with("adapters", "head"),
    features=common.model_features,
    padded=common.padded_heads,
    options=Options,
    check=check,
    trains_backbone=False,
    stale=common.fixed_keys("adapter_chain.bottleneck"),
)
