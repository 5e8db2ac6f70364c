"""Ridge regression of one-hot labels on h = relu(lift . features), from running sums.

Sums are {"gram": sum h h' [width, width], "cross": sum y h' [classes, width]}.
"""

from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from cil_jax import Branching, State, Tree, Updates, heads

_SUMS = "statistics/ridge"
_LOGIT_SCALE = 16.0  # Turns estimates of 0 and 1 into usable probabilities.


def lifted(network: Branching, model: Tree, images: Array) -> Array:
    """h [batch, width], from the model's "backbone" and its "lift" [width, dim]."""
    features, _ = network.features(model["backbone"], images)
    return jax.nn.relu(heads.project(features, model["lift"]))


def ridge_sums(h: Array, labels: Array, weights: Array, classes: int) -> dict[str, Array]:
    """A batch's sums, for a summed Extract."""
    weighted = h * weights[:, None]
    return {"gram": h.T @ weighted, "cross": jax.nn.one_hot(labels, classes).T @ weighted}


def least_penalty(gram: np.ndarray) -> float:
    """A smaller one would be lost in the rounding of sums that were taken in float32."""
    return max(float(np.finfo(np.float32).eps * np.trace(gram)), 1e-8)


def solved_ridge(state: State, sums: Mapping[str, np.ndarray], penalty: float) -> Updates:
    """Adds a task's sums to the run's, and gives `model` the head that solves them."""
    gram = sums["gram"].astype(np.float64)
    cross = sums["cross"].astype(np.float64)
    if kept := state.get(_SUMS):
        gram += kept["gram"]
        cross[: len(kept["cross"])] += kept["cross"]
    total = {"gram": gram.astype(np.float32), "cross": cross.astype(np.float32)}
    gram[np.diag_indices_from(gram)] += max(penalty, least_penalty(gram))
    head = {"weight": np.linalg.solve(gram, cross.T).T.astype(np.float32)}
    return {_SUMS: total, "model": state["model"] | {"head": head}}


def ridge_scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    """A Method's `scores` for that head, as the variant "ridge"."""
    estimates = heads.project(lifted(network, model, images), model["head"]["weight"])
    return {"ridge": _LOGIT_SCALE * estimates}
