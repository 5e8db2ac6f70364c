"""The query of the prompt methods: an image's features under the backbone without prompts."""

import dataclasses
import functools

import numpy as np
from jax import Array

from cil_jax import Batch, Branching, Examples, Extract, Fit, State, Task, Tree, Updates

_STORED = "queries"


def query_of(network: Branching, frozen: Tree, batch: Batch) -> Array:
    """In a loss, the queries [batch, feature_size]: stored ones, or from `frozen["backbone"]`."""
    if _STORED in frozen:
        return frozen[_STORED][batch.rows, batch.views]
    return network.features(frozen["backbone"], batch.images)[0]


def store_queries(task: Task, state: State) -> Extract | Updates:
    """A stage that stores the task's queries, if views repeat at one size and they fit."""
    views = task.repeated_views(len(task.train))
    size = 4 * len(task.train) * views * task.network.feature_size
    if task.recipe.sizes or not 0 < size <= task.cache_bytes:
        return {}

    def stored(queries: np.ndarray, data: Examples) -> Updates:
        return {_STORED: {"ids": data.ids, "values": queries}}

    return Extract(
        data=task.train,
        forward=functools.partial(query_of, task.network),
        frozen={"backbone": state["model"]["backbone"]},
        kind="augmented",
        views=views,
        feeds_fit=True,
        then=stored,
    )


def with_stored_queries(state: State, fit: Fit) -> Fit:
    """The Fit, whose `query_of` reads what `store_queries` stored. It removes them at its end."""
    if _STORED not in state:
        return fit
    assert isinstance(fit.data, Examples)
    stored = state[_STORED]
    # A broken file has no query. Its row reads another's, which its weight of 0 makes harmless.
    order = np.argsort(stored["ids"])
    rows = order[np.searchsorted(stored["ids"][order], fit.data.ids).clip(max=len(order) - 1)]
    return dataclasses.replace(
        fit,
        frozen=fit.frozen | {_STORED: stored["values"][rows]},
        then=lambda params, stats: fit.then(params, stats) | {_STORED: None},
    )
