"""Training arrays beside a frozen backbone, with a linear head for one task's classes at a time.

The backbone is in the entry `model`, and the head of all classes in the entry `head`. A fit sees
only its own task's rows, so tasks of one size share a compiled step.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Fit,
    InputError,
    State,
    Task,
    Tree,
    Updates,
    cross_entropy,
    heads,
)

Forward = Callable[[Branching, Any, Tree, Tree, Batch], tuple[Array, Array | float]]


def appended(earlier: Tree | None, new: Tree) -> Tree:
    """Each host array of `earlier`, if there is such a tree, followed by the rows of `new`."""
    return jax.tree.map(lambda *both: np.concatenate(both), earlier, new) if earlier else new


def task_classes(task: Task) -> np.ndarray:
    """The task's own labels, sorted, which its local cross-entropy is over."""
    return np.sort(task.tasks[-1]).astype(np.int32)


def local_cross_entropy(logits: Array, classes: Array, labels: Array, smoothing: float) -> Array:
    """Cross-entropy of logits [batch, classes], whose columns belong to the sorted `classes`.

    >>> local_cross_entropy(np.float32([[9, 0]]), np.array([4, 7]), np.array([7]), 0).round()
    Array([9.], dtype=float32)
    """
    return cross_entropy(logits, (classes < labels[:, None]).sum(1), smoothing)


def task_head_loss(
    forward: Forward,
    network: Branching,
    options: Any,
    smoothing: float,
    params: Tree,
    stats: Tree,
    frozen: Tree,
    batch: Batch,
) -> tuple[Array, Tree]:
    features, penalty = forward(network, options, params["trained"], frozen, batch)
    logits = heads.linear(params["head"], features)
    return local_cross_entropy(logits, frozen["classes"], batch.labels, smoothing) + penalty, stats


def fit_with_task_head(
    task: Task,
    state: State,
    trained: Tree,
    forward: Forward,
    then: Callable[[Tree], Updates],
    frozen: Mapping[str, Tree] | None = None,
    dim: int = 0,
) -> Fit:
    """A Fit of `trained` and the task's rows of the entry `head`, by local cross-entropy.

    Args:
        task: The stage's.
        state: The stage's, with the entry `model`.
        trained: The arrays to start from.
        forward: `forward(network, options, trained, frozen, batch)` gives the features
            [batch, dim], and what to add to each image's loss.
        then: `then(trained)` returns the updates, to which `head` is added.
        frozen: For `forward`. It gains "backbone".
        dim: The features' length, if it isn't the network's `feature_size`.

    Raises:
        InputError: If this task or a later one has a single class.
    """
    if min(map(len, task.planned_tasks[task.index :])) < 2:
        raise InputError(
            "This method learns to tell a task's classes from each other, so it can't learn a task "
            "of one class. Give every task two or more, or use adapter_chain, which can."
        )
    count = task.seen_classes - task.old_classes
    weight = heads.cosine_rows(task.rng("head"), count, dim or task.network.feature_size)
    head = {"weight": weight, "bias": np.zeros(count, np.float32)}
    head = appended(state.get("head"), head)
    classes = task_classes(task)

    def finished(params: Tree, _: Tree) -> Updates:
        whole = {name: rows.copy() for name, rows in head.items()}
        for name, rows in whole.items():
            rows[classes] = params["head"][name]
        return then(params["trained"]) | {"head": whole}

    smoothing = task.recipe.label_smoothing
    return Fit(
        data=task.train,
        params={"trained": trained, "head": {name: head[name][classes] for name in head}},
        frozen={**(frozen or {}), "backbone": state["model"]["backbone"], "classes": classes},
        loss=functools.partial(task_head_loss, forward, task.network, task.options, smoothing),
        recipe=task.recipe,
        views=task.repeated_views(len(task.train)),
        then=finished,
    )


def backbone_with(*names: str) -> Callable[[State], Tree]:
    """A Method's `model`: the "backbone" of the entry `model`, and these entries by their names."""
    return lambda state: {"backbone": state["model"]["backbone"]} | {n: state[n] for n in names}
