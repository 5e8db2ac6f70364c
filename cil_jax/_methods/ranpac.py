"""RanPAC (McDonnell et al., NeurIPS 2023): adapt once, then ridge regression on a random lift."""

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
    Method,
    State,
    Task,
    Tree,
    Updates,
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


def check(options: Options, network: Branching) -> None:
    require("ranpac.width", options.width, options.width > 0, "a number above 0")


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


def train(task: Task, state: State) -> Fit | Updates:
    if not (task.config.model.pretrained and task.options.adapt):
        return common.first_backbone(task, state)
    backbone = task.initial_variables()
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
    shape = task.options.width, task.network.feature_size
    return {"model": state["model"] | {"lift": task.rng("lift").standard_normal(shape, np.float32)}}


def best_penalty(fitted: Mapping[str, np.ndarray], held: Mapping[str, np.ndarray]) -> float:
    """The one whose solution of the `fitted` sums has the least squared error on the `held`."""
    values, vectors = np.linalg.eigh(fitted["gram"])
    along = fitted["cross"] @ vectors
    penalties = np.maximum(PENALTIES, common.least_penalty(fitted["gram"]))

    def error(penalty: float) -> float:  # Less the labels' own squares, which are a constant.
        weight = along / (values.clip(0) + penalty) @ vectors.T
        return np.sum(weight * (weight @ held["gram"] - 2 * held["cross"]))

    return float(min(penalties, key=error))


def _sums(network: Branching, classes: int, model: Tree, batch: Batch) -> Tree:
    h = common.lifted(network, model, batch.images)
    labels, is_held = divmod(batch.labels, 2)
    return {
        "fitted": common.ridge_sums(h, labels, batch.weights * (1 - is_held), classes),
        "held": common.ridge_sums(h, labels, batch.weights * is_held, classes),
    }


def solve(task: Task, state: State) -> Extract:
    data = task.train
    is_held = task.rng("held").permutation(len(data)) < _HELD_SHARE * len(data)

    def choose(parts: Tree, _: Examples) -> Updates:
        penalty = best_penalty(parts["fitted"], parts["held"])
        sums = jax.tree.map(np.add, parts["fitted"], parts["held"])
        return common.solved_ridge(state, sums, penalty) | {"notes": {"ridge": {"lambda": penalty}}}

    return Extract(
        # A label's last bit says which part its image is in, so that one pass sums both.
        data=dataclasses.replace(data, labels=2 * data.labels + is_held),
        forward=functools.partial(_sums, task.network, task.seen_classes),
        frozen=state["model"],
        summed=True,
        then=choose,
    )


METHOD = Method(
    stages=lambda task: [solve] if task.index else [train, draw_lift, solve],
    scores=common.ridge_scores,
    padded=common.padded_heads,
    variants=("ridge",),
    options=Options,
    check=check,
    stale=common.fixed_keys("ranpac."),
)
