"""LwF (Li and Hoiem, ECCV 2016), as PyCIL computes it: distillation on the new images alone."""

import dataclasses
import functools

import numpy as np
from jax import Array

from cil_jax import Batch, Branching, Fit, Method, State, Task, Tree, common


@dataclasses.dataclass(frozen=True)
class Options:
    distillation_weight: float = 3.0


def objective(
    logits: Array, labels: Array, teacher: Array, weight: Array, smoothing: float = 0.0
) -> Array:
    """Cross-entropy among the new classes, plus `weight` times distillation among the old."""
    old = teacher.shape[1]
    distilled = common.softened_distillation(logits[:, :old], teacher)
    return common.cross_entropy_among_new(logits, labels, old, smoothing) + weight * distilled


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits, stats = common.trained_logits(network, params, stats, frozen, batch)
    teacher = common.linear_logits(network, frozen["teacher"], batch.images)
    return objective(logits, batch.labels, teacher, frozen["weight"], smoothing), stats


def train(task: Task, state: State) -> Fit:
    if not task.index:
        return common.fit_linear_network(task, state, task.train)
    return common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        common.as_model,
        frozen={"teacher": state["model"], "weight": np.float32(task.options.distillation_weight)},
        data=task.train,
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
    )


METHOD = Method(
    stages=lambda task: [train],
    scores=common.linear_scores,
    padded=common.padded_heads,
    options=Options,
)
