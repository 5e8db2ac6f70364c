"""RanPAC (McDonnell et al., NeurIPS 2023): adapt once, then ridge regression on a random lift."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Examples,
    Extract,
    Fit,
    Method,
    State,
    Task,
    Tree,
    Updates,
    Variables,
    common,
    cross_entropy,
    heads,
    require,
)

PENALTIES = 10.0 ** np.arange(-8, 9)
_HELD_SHARE = 0.2
_INITIAL_SPREAD = 0.02
# The arrays that scale and that shift a layer's output, along their last axis.
_LAYERS = (("kernel", "bias"), ("scale", "bias"), ("norm_scale", "norm_bias"))


@dataclasses.dataclass(frozen=True)
class Options:
    width: int = 10000
    adapt: bool = True
    bottleneck: int = 0


def check(options: Options, network: Branching) -> None:
    require("ranpac.width", options.width, options.width >= 0, "0 or more")
    require("ranpac.bottleneck", options.bottleneck, options.bottleneck >= 0, "0 or more")
    if _has_adapters(options):
        network.as_transformer()


def _has_adapters(options: Options) -> bool:
    return options.adapt and options.bottleneck > 0


def _layer_names(params: Tree) -> tuple[str, str] | None:
    return next((names for names in _LAYERS if set(names) <= params.keys()), None)


def first_modules(params: Tree, rng: np.random.Generator) -> Tree:
    """A "gain" near 1 and a "shift" near 0 for each channel of each linear layer and norm."""
    if names := _layer_names(params):
        noise = _INITIAL_SPREAD * rng.standard_normal((2, len(params[names[1]])), np.float32)
        return {"gain": 1 + noise[0], "shift": noise[1]}
    inner = sorted(name for name in params if isinstance(params[name], Mapping))
    return {name: first_modules(params[name], rng) for name in inner}


def adapted(params: Tree, modules: Tree) -> Tree:
    """The weights under which each layer's output v becomes gain * v + shift."""
    if names := _layer_names(params):
        scale, bias = names
        gain = modules["gain"]
        return params | {scale: gain * params[scale], bias: gain * params[bias] + modules["shift"]}
    return params | {name: adapted(params[name], inner) for name, inner in modules.items()}


def _with_modules(backbone: Tree, modules: Tree) -> Tree:
    return backbone | {"params": adapted(backbone["params"], modules)}


def adaptation_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, backbone: Tree, batch: Batch
) -> tuple[Array, Tree]:
    features, _ = network.features(_with_modules(backbone, params["modules"]), batch.images)
    cosines = heads.project(heads.unit(features), heads.unit(params["weight"]))
    return cross_entropy(params["scale"] * cosines, batch.labels, smoothing), stats


def _fit_adapters(task: Task, backbone: Variables) -> Fit | Updates:
    def beside_backbone(adapters: Tree) -> Updates:
        return {"model": {"backbone": backbone, "adapters": adapters, "head": {}}}

    start = common.first_adapters(task.network, task.rng("adapters"), task.options.bottleneck)
    return common.fit_adapters(task, backbone, start, beside_backbone)


def train(task: Task, state: State) -> Fit | Updates:
    if not (task.config.model.pretrained and task.options.adapt):
        return common.first_backbone(task, state)
    backbone = task.initial_variables()
    if _has_adapters(task.options):
        return _fit_adapters(task, backbone)
    tuned = task.network.divide(backbone)[1] if task.freeze_trunk else backbone
    rows = heads.cosine_rows(task.rng("head"), task.seen_classes, task.network.feature_size)
    modules = first_modules(tuned["params"], task.rng("modules"))
    return Fit(
        data=task.train,
        params={"modules": modules, "weight": rows, "scale": np.float32(1)},
        frozen=backbone,
        loss=functools.partial(adaptation_loss, task.network, task.recipe.label_smoothing),
        recipe=task.recipe,
        then=lambda params, _: common.as_model(_with_modules(backbone, params["modules"]), {}),
    )


def draw_lift(task: Task, state: State) -> Updates:
    if not task.options.width:
        return {}
    shape = task.options.width, task.network.feature_size
    return {"model": state["model"] | {"lift": task.rng("lift").standard_normal(shape, np.float32)}}


def best_penalty(
    lift: np.ndarray | None, features: np.ndarray, labels: np.ndarray, is_held: np.ndarray
) -> float:
    """The penalty whose fit to the other images has the least squared error on the held ones.

    One eigendecomposition serves every penalty. With fewer images than random features it is of
    the dual's matrix, [images, images], and otherwise of the Gram matrix, [width, width].
    """
    if is_held.all():
        return float(PENALTIES[0])
    one_hot = np.eye(labels.max() + 1)
    fitted = features[~is_held], labels[~is_held]
    is_dual = len(fitted[1]) <= (features.shape[1] if lift is None else len(lift))
    if is_dual:
        h = np.concatenate([chunk for chunk, _ in common.lifted_chunks(lift, *fitted)])
        matrix, targets = h @ h.T, one_hot[fitted[1]]
    else:
        sums = common.lifted_sums(lift, *fitted, len(one_hot))
        matrix, targets = sums["gram"], sums["cross"].T
    values, vectors = np.linalg.eigh(matrix)
    along = vectors.T @ targets
    penalties = np.maximum(PENALTIES, common.least_penalty(matrix))
    errors = np.zeros(len(penalties))
    for held, its_labels in common.lifted_chunks(lift, features[is_held], labels[is_held]):
        coordinates = (held @ h.T if is_dual else held) @ vectors
        for index, penalty in enumerate(penalties):
            estimates = coordinates @ (along / (values.clip(0) + penalty)[:, None])
            errors[index] += np.sum((estimates - one_hot[its_labels]) ** 2)
    return float(penalties[errors.argmin()])


def _features(network: Branching, model: Tree, batch: Batch) -> Array:
    return common.model_features(network, model, batch.images)


def solve(task: Task, state: State) -> Extract:
    lift = state["model"].get("lift")

    def solved(features: np.ndarray, data: Examples) -> Updates:
        is_held = task.rng("held").permutation(len(data)) < _HELD_SHARE * len(data)
        penalty = best_penalty(lift, features, data.labels, is_held)
        sums = common.lifted_sums(lift, features, data.labels, task.seen_classes)
        return common.solved_ridge(state, sums, penalty)

    network = {name: x for name, x in state["model"].items() if name in ("backbone", "adapters")}
    forward = functools.partial(_features, task.network)
    return Extract(data=task.train, forward=forward, frozen=network, then=solved)


METHOD = Method(
    stages=lambda task: [solve] if task.index else [train, draw_lift, solve],
    scores=common.ridge_scores,
    features=common.model_features,
    padded=common.padded_heads,
    variants=("ridge",),
    options=Options,
    unused=lambda options: () if options.adapt else ("bottleneck",),
    check=check,
    stale=common.fixed_keys("ranpac."),
    trains_backbone=lambda options: not _has_adapters(options),
    reads_only_features=lambda options: not _has_adapters(options),
)
