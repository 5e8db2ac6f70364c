"""FOSTER (Wang et al., ECCV 2022): boost with a second backbone, then compress the two into one.

The state holds the student as `model`, and its teacher as `boosted`: the "old" and "new"
backbones, and a "head" on both.
"""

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
    Variables,
    common,
    cross_entropy,
    heads,
    require,
)


@dataclasses.dataclass(frozen=True)
class Options:
    boosting_beta: float = 0.97
    compression_beta: float = 0.97
    compression_share: float = 130 / 170


def check(options: Options, network: Branching) -> None:
    for name in ("boosting_beta", "compression_beta"):
        beta = getattr(options, name)
        require(f"foster.{name}", beta, 0 <= beta < 1, "a number from 0 to below 1")
    share = options.compression_share
    require("foster.compression_share", share, share > 0, "a number above 0")


def class_weights(labels: np.ndarray, classes: int, beta: float) -> np.ndarray:
    """(1 - beta) / (1 - beta ^ images), at a mean of 1. A class with none counts as the rarest."""
    counts = np.bincount(labels, minlength=classes)
    weights = (1 - beta) / (1 - beta ** np.maximum(counts, counts[counts > 0].min()))
    return (weights / weights.mean()).astype(np.float32)


def _data(task: Task, state: State) -> Examples:
    return task.train + task.exemplars(state)


def _teachers(boosted: Tree) -> list[Variables]:
    return [boosted["old"], boosted["new"]]


def _boosted_logits(network: Branching, boosted: Tree, images: Array) -> Array:
    features = common.joined_features(network, _teachers(boosted), images)
    return heads.linear(boosted["head"], features)


def boosting_objective(
    head: Tree, frozen: Tree, old: Array, new: Array, labels: Array, smoothing: float = 0.0
) -> Array:
    """Adjusted cross-entropy, that of the `new` features alone, and distillation of the `old`."""
    logits = heads.linear(head["joint"], jnp.concatenate([old, new], 1))
    teacher = heads.linear(frozen["teacher"]["head"], old)
    losses = cross_entropy(logits / frozen["weights"], labels, smoothing)
    losses += cross_entropy(heads.linear(head["alone"], new), labels, smoothing)
    return losses + common.softened_distillation(logits[:, : teacher.shape[1]], teacher)


def boosting_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    new, stats = common.trained_features(network, params, stats, frozen, batch)
    old = common.joined_features(network, [frozen["teacher"]["backbone"]], batch.images)
    return boosting_objective(params["head"], frozen, old, new, batch.labels, smoothing), stats


def boost(task: Task, state: State) -> Fit:
    last = state["model"]
    data = _data(task, state)
    classes = task.seen_classes
    dim = task.network.feature_size
    rng = task.rng("boosting")
    joint, alone = (
        {"weight": heads.normal_rows(rng, classes, width), "bias": np.zeros(classes, np.float32)}
        for width in (2 * dim, dim)
    )
    joint["weight"][: task.old_classes, :dim] = last["head"]["weight"]
    joint["bias"][: task.old_classes] = last["head"]["bias"]

    def keep(backbone: Variables, head: Tree) -> Updates:
        return {"boosted": {"old": last["backbone"], "new": backbone, "head": head["joint"]}}

    weights = class_weights(data.labels, classes, task.options.boosting_beta)
    return common.fit_network(
        task,
        last["backbone"],
        {"joint": joint, "alone": alone},
        keep,
        frozen={"teacher": last, "weights": weights},
        data=data,
        loss=functools.partial(boosting_loss, task.network, task.recipe.label_smoothing),
    )


def compression_loss(
    network: Branching, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits, stats = common.trained_logits(network, params, stats, frozen, batch)
    teacher = _boosted_logits(network, frozen["teacher"], batch.images)
    return common.softened_distillation(logits, teacher, frozen["weights"]), stats


def compress(task: Task, state: State) -> Fit:
    options: Options = task.options
    data = _data(task, state)
    weights = class_weights(data.labels, task.seen_classes, options.compression_beta)
    epochs = max(1, round(task.recipe.epochs * options.compression_share))
    return common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        common.as_model,
        frozen={"teacher": state["boosted"], "weights": weights},
        data=data,
        loss=functools.partial(compression_loss, task.network),
        recipe=dataclasses.replace(task.recipe, epochs=epochs, weight_decay=0.0),
    )


def train(task: Task, state: State) -> Fit:
    return common.fit_linear_network(task, state, task.train)


def herd(task: Task, state: State) -> Extract:
    backbones = _teachers(state["boosted"]) if task.index else [state["model"]["backbone"]]
    return common.herd_joined(task, state, backbones)


def stages(task: Task) -> list[Stage]:
    return [boost, compress, herd] if task.index else [train, herd]


def _model(state: State) -> Tree:
    return state["model"] | ({"boosted": state["boosted"]} if "boosted" in state else {})


def _narrowed(model: Tree, variant: str) -> Tree:
    return {name: part for name, part in model.items() if name != "boosted" or variant == name}


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    student = common.linear_logits(network, model, images)
    if "boosted" not in model:
        return {"cnn": student, "boosted": student}
    return {"cnn": student, "boosted": _boosted_logits(network, model["boosted"], images)}


METHOD = Method(
    stages=stages,
    scores=scores,
    variants=("cnn", "boosted"),
    model=_model,
    narrowed=_narrowed,
    options=Options,
    check=check,
    needs_exemplars=True,
)
