"""Weight aligning (Zhao et al., CVPR 2020), as PyCIL computes it."""

import functools

import numpy as np
from jax import Array

from cil_jax import Batch, Branching, Extract, Fit, Method, State, Task, Tree, common


def aligned(head: Tree, old: int) -> Tree:
    """Scales the rows after the first `old` to the mean length of those. Biases stay."""
    lengths = np.linalg.norm(head["weight"], axis=1)
    if old == len(lengths):
        return head
    weight = head["weight"].copy()
    weight[old:] *= lengths[:old].mean() / lengths[old:].mean()
    return head | {"weight": weight}


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits, stats = common.trained_logits(network, params, stats, frozen, batch)
    teacher = common.linear_logits(network, frozen["teacher"], batch.images)
    return common.distilled_cross_entropy(logits, batch.labels, teacher, smoothing), stats


def train(task: Task, state: State) -> Fit:
    if not task.index:
        return common.fit_linear_network(task, state, task.train)
    return common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        lambda backbone, head: common.as_model(backbone, aligned(head, task.old_classes)),
        frozen={"teacher": state["model"]},
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
    )


def herd(task: Task, state: State) -> Extract:
    return common.herd_joined(task, state, [state["model"]["backbone"]])


METHOD = Method(
    stages=lambda task: [train, herd], scores=common.linear_scores, needs_exemplars=True
)
