"""EASE (Zhou et al., CVPR 2024): a set of adapters for each task, and class means in every space.

Each set defines a space of features. A class is measured in the spaces that exist when its images
come, and its means in later ones are guessed from those of similar classes.
"""

import dataclasses
import functools

import jax
import numpy as np
import scipy.special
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

_MEANS = "statistics/means"  # "means" [classes, spaces, dim], and "counts" [classes, spaces].
_spaces = common.backbone_with("adapters")


@dataclasses.dataclass(frozen=True)
class Options:
    bottleneck: int = 64
    other_weight: float = 0.1


def check(options: Options, network: Branching) -> None:
    network.as_transformer()
    require("ease.bottleneck", options.bottleneck, options.bottleneck > 0, "a number above 0")


def train(task: Task, state: State) -> Fit | Updates:
    def stacked(adapters: Tree) -> Updates:
        new = jax.tree.map(lambda array: array[None], adapters)
        return {"adapters": common.appended(state.get("adapters"), new)}

    start = common.first_adapters(task.network, task.rng("adapters"), task.options.bottleneck)
    return common.fit_adapters(task, state["model"]["backbone"], start, stacked)


def completed(means: np.ndarray, counts: np.ndarray, own_spaces: np.ndarray) -> np.ndarray:
    """Fills the gaps in `means`, where `counts` are 0.

    A gap is the weighted sum of the classes that were measured in its space. The weights are the
    softmax of their cosines with the gap's class, in the space of that class's own task.
    """
    whole, directions = means.copy(), heads.on_sphere(means, 1)
    for label, space in np.argwhere((counts == 0) & counts.any(0)):
        known, own = counts[:, space] > 0, own_spaces[label]
        weights = scipy.special.softmax(directions[known, own] @ directions[label, own])
        whole[label, space] = weights @ means[known, space]
    return whole


def head_of(moments: Tree, own_spaces: np.ndarray, other_weight: float) -> np.ndarray:
    """Rows [classes, spaces * dim]. A class's own space counts 1, and the others share a weight."""
    means = completed(moments["means"], moments["counts"], own_spaces)
    spaces = means.shape[1]
    is_own = own_spaces[:, None] == np.arange(spaces)
    weights = np.where(is_own, 1, other_weight / max(spaces - 1, 1)).astype(np.float32)
    return (weights[..., None] * heads.on_sphere(means, 1)).reshape(len(means), -1)


def _forward(network: Branching, model: Tree, batch: Batch) -> Array:
    return common.features_of_each(network, model["backbone"], model["adapters"], batch.images)


def measure(task: Task, state: State) -> Extract:
    own_spaces = np.zeros(task.seen_classes, int)
    for index in range(task.index, -1, -1):  # A class that comes again keeps its first space.
        own_spaces[task.tasks[index]] = index

    def pool(features: np.ndarray, data: Examples) -> Updates:
        kept, spaces = state.get(_MEANS, {}), []
        for space in range(task.index + 1):
            before = {name: rows[:, space] for name, rows in kept.items() if space < task.index}
            found = features[:, space], data.labels, task.seen_classes
            spaces.append(common.pooled_moments(before, *found, covariances=False))
        moments = jax.tree.map(lambda *each: np.stack(each, 1), *spaces)
        return {_MEANS: moments, "head": head_of(moments, own_spaces, task.options.other_weight)}

    forward = functools.partial(_forward, task.network)
    return Extract(data=task.train, forward=forward, frozen=_spaces(state), then=pool)


def stages(task: Task) -> list[Stage]:
    return [*common.backbone_stages(task), train, measure]


def features(network: Branching, model: Tree, images: Array) -> Array:
    """The unit features of every space, side by side."""
    each = common.features_of_each(network, model["backbone"], model["adapters"], images)
    return heads.unit(each).reshape(-1, each.shape[1] * each.shape[2])


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    """The factor turns cosines into usable probabilities, and changes no prediction."""
    return {"nme": heads.RADIUS**2 * heads.project(features(network, model, images), model["head"])}


METHOD = Method(
    stages=stages,
    scores=scores,
    variants=("nme",),
    model=common.backbone_with("adapters", "head"),
    features=features,
    options=Options,
    check=check,
    trains_backbone=False,
    stale=common.fixed_keys("ease.bottleneck"),
)
