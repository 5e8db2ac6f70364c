"""Weight aligning (Zhao et al., CVPR 2020): the new rows are scaled to the old rows' length."""

import dataclasses
import functools

import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Extract,
    Fit,
    Method,
    State,
    Task,
    Tree,
    Updates,
    Variables,
    common,
)

_JUST_POSITIVE = 1e-4  # Where a negative weight starts. At 0 it would have no sign to follow.


@dataclasses.dataclass(frozen=True)
class Options:
    non_negative: bool = True


def reflected(head: Tree) -> Tree:
    """No bias and no negative weight, so that a row's length says how large its logits are."""
    return {"weight": abs(head["weight"]), "bias": 0 * head["bias"]}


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
    teacher = common.among_classes(frozen, teacher, "old")
    return common.distilled_cross_entropy(logits, batch.labels, teacher, smoothing), stats


def non_negative_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    params = params | {"head": reflected(params["head"])}
    return loss(network, smoothing, params, stats, frozen, batch)


def train(task: Task, state: State) -> Fit:
    if not task.index:
        return common.fit_linear_network(task, state, task.train)
    non_negative = task.options.non_negative
    backbone, head = common.grown_linear_model(task, state)
    if non_negative:
        head = head | {"weight": np.maximum(head["weight"], _JUST_POSITIVE)}

    def keep(backbone: Variables, head: Tree) -> Updates:
        head = reflected(head) if non_negative else head
        return common.as_model(backbone, aligned(head, task.old_classes))

    chosen = non_negative_loss if non_negative else loss
    fit = common.fit_network(
        task,
        backbone,
        head,
        keep,
        frozen={"teacher": state["model"]},
        data=task.train + task.exemplars(state),
        loss=functools.partial(chosen, task.network, task.recipe.label_smoothing),
    )
    return common.padded_fit(task, fit)


def herd(task: Task, state: State) -> Extract:
    return common.herd_joined(task, state, [state["model"]["backbone"]])


METHOD = Method(
    stages=lambda task: [train, herd],
    scores=common.linear_scores,
    padded=common.padded_heads,
    options=Options,
    needs_exemplars=True,
)
