"""iCaRL (Rebuffi et al., CVPR 2017): sigmoid distillation, herding and nearest-mean inference."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cil_jax import (
    NEVER,
    Batch,
    Branching,
    Fit,
    Method,
    Stage,
    State,
    Task,
    Tree,
    common,
    heads,
    named,
)


def binary_distillation(
    logits: Array, labels: Array, teacher: Array, smoothing: float = 0.0
) -> Array:
    """Binary cross-entropy, averaged over the classes.

    The target is sigmoid(teacher) [batch, old] for the old classes, and one-hot for the rest.
    Logits at `NEVER` are padding.
    """
    seen = logits > NEVER
    one_hot = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    new = (1 - smoothing) * one_hot + smoothing / seen.sum(1, keepdims=True)
    lacking = (0, 0), (0, logits.shape[1] - teacher.shape[1])
    teacher = jnp.pad(teacher, lacking, constant_values=NEVER)
    targets = jnp.where(teacher > NEVER, jax.nn.sigmoid(teacher), new)
    return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, targets), 1, where=seen)


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits, stats = common.trained_logits(network, params, stats, frozen, batch)
    old = logits[:, :0]
    if "teacher" in frozen:
        old = common.linear_logits(network, frozen["teacher"], batch.images)
        old = common.among_classes(frozen, old, "old")
    return binary_distillation(logits, batch.labels, old, smoothing), stats


def train(task: Task, state: State) -> Fit:
    fit = common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        common.as_model,
        frozen={"teacher": state["model"]} if task.index else {},
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
    )
    return common.padded_fit(task, fit)


def stages(task: Task) -> list[Stage]:
    return [train, named("herd", common.herd_exemplars), common.class_means]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    taps, _ = network.taps(model["backbone"], images)
    return {
        "nme": common.nearest_mean(model, network.pool(taps[-1])),
        "cnn": heads.linear(model["head"], network.pool(taps[-1], for_linear_head=True)),
    }


METHOD = Method(
    stages=stages,
    scores=scores,
    padded=common.padded_heads,
    variants=("nme", "cnn"),
    model=common.model_with_prototypes,
    needs_exemplars=True,
)
