"""LUCIR (Hou et al., CVPR 2019): a cosine head, distilled features and a margin for old classes."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
    Variables,
    common,
    cross_entropy,
    heads,
    named,
)

_MARGIN = 0.5
_RIVALS = 2


@dataclasses.dataclass(frozen=True)
class Options:
    feature_weight: float = 10.0
    cosine_base: bool = False


def cosines_of(rows: Array, features: Array) -> Array:
    return heads.project(heads.unit(features), heads.unit(rows))


def _scale_of(head: Tree) -> Array:
    """A head without one is the shared cosine base's."""
    return head.get("scale", np.float32(heads.RADIUS**2))


def margin_ranking(cosines: Array, labels: Array, weights: Array, old: int) -> Array:
    """The hinges of an old class's image against the two nearest new classes.

    Scaled so that the mean under `weights` is that over the old images of the global batch.
    """
    new = cosines[:, old:]
    if not new.shape[1]:
        return jnp.zeros(len(labels))
    rivals, _ = lax.top_k(new, min(_RIVALS, new.shape[1]))
    own = jnp.take_along_axis(cosines, labels[:, None], 1)
    is_old = labels < old
    whole, of_old = lax.psum((weights.sum(), (weights * is_old).sum()), "data")
    hinges = jax.nn.relu(_MARGIN - own + rivals).mean(1)
    return jnp.where(is_old, hinges, 0) * whole / jnp.where(of_old > 0, of_old, 1)


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    taps, stats = common.trained_taps(network, params, stats, frozen, batch)
    features = network.pool(taps[-1])
    head = params["head"]
    cosines = cosines_of(jnp.concatenate([frozen["old_rows"], head["weight"]]), features)
    losses = cross_entropy(head["scale"] * cosines, batch.labels, smoothing)
    if "teacher" not in frozen:
        return losses, stats
    targets, _ = network.features(frozen["teacher"], batch.images)
    losses += frozen["weight"] * common.flat_distillation(features, targets)
    old = len(frozen["old_rows"])
    return losses + margin_ranking(cosines, batch.labels, batch.weights, old), stats


def imprint(task: Task, state: State) -> Extract:
    """Starts each new row along its class's mean unit feature, as long as the old rows are."""
    length = np.linalg.norm(state["model"]["head"]["weight"], axis=1).mean()

    def average(features: np.ndarray, data: Examples) -> Updates:
        units = heads.on_sphere(features, 1)
        means = common.pooled_moments({}, units, data.labels, task.seen_classes, False)["means"]
        return {"new_rows": heads.on_sphere(means[task.old_classes :], length)}

    return common.extract_features(task, state, task.train, average)


def train(task: Task, state: State) -> Fit:
    options: Options = task.options
    if task.index:
        backbone = state["model"]["backbone"]
        old = state["model"]["head"]
        head = {"weight": state["new_rows"], "scale": _scale_of(old)}
        weight = options.feature_weight * math.sqrt(task.old_classes / len(task.tasks[-1]))
        frozen = {"old_rows": old["weight"], "teacher": backbone, "weight": np.float32(weight)}
    elif options.cosine_base:
        return common.fit_cosine_network(task, state, task.train)
    else:
        backbone = task.initial_variables()
        rows = heads.cosine_rows(task.rng("head"), task.seen_classes, task.network.feature_size)
        head = {"weight": rows, "scale": np.float32(1)}
        frozen = {"old_rows": rows[:0]}

    def with_old_rows(backbone: Variables, head: Tree) -> Updates:
        head = head | {"weight": np.concatenate([frozen["old_rows"], head["weight"]])}
        return common.as_model(backbone, head) | {"new_rows": None}

    return common.fit_network(
        task,
        backbone,
        head,
        with_old_rows,
        frozen,
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
    )


def stages(task: Task) -> list[Stage]:
    opening: list[Stage] = [imprint] if task.index else []
    return [*opening, train, named("herd", common.herd_exemplars), common.class_means]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    features, _ = network.features(model["backbone"], images)
    cnn = _scale_of(model["head"]) * cosines_of(model["head"]["weight"], features)
    return {"cnn": cnn, "nme": common.nearest_mean(model, features)}


METHOD = Method(
    stages=stages,
    scores=scores,
    padded=common.padded_heads,
    variants=("cnn", "nme"),
    model=common.model_with_prototypes,
    options=Options,
    needs_exemplars=True,
)
