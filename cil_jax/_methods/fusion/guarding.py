"""The stage that ends an addition to an imported classifier. `imported` has the mathematics."""

import functools

import numpy as np

from cil_jax import Examples, Extract, State, Task, Updates
from cil_jax._methods.fusion import imported, rules

_ENOUGH_EXEMPLARS = 3


def guard(task: Task, state: State) -> Extract | Updates:
    """Joins a guard to the published rules, unless every imported class has enough exemplars."""
    head = state["head/0"]
    data = task.exemplars(state)
    counts = np.bincount(data.labels[data.tasks == 0], minlength=task.seen_classes)
    covered = counts[task.tasks[0]].min() >= min(_ENOUGH_EXEMPLARS, task.quota)
    if "bias" not in head or covered or not data.tasks.any():
        return {}

    def keep(features: np.ndarray, read: Examples) -> Updates:
        later_slots = sum(map(len, task.tasks[1:]))
        made = imported.guard_of(head, features[:, 0], read.labels, read.tasks, later_slots)
        return {"rules": state["rules"] | {"guard": made}}

    forward = functools.partial(rules.branch_features, task.network)
    return Extract(data=data, forward=forward, frozen=rules.stacked_branches(state, [0]), then=keep)
