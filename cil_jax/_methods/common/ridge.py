"""Ridge regression of one-hot labels on h = relu(lift . features), from running sums.

Sums are {"gram": sum h h' [width, width], "cross": sum y h' [classes, width]}.
"""

from collections.abc import Iterator, Mapping

import jax
import numpy as np
import scipy.linalg
from jax import Array
from numpy.typing import DTypeLike

from cil_jax import Branching, State, Tree, Updates, heads
from cil_jax._methods.common.adapters import model_features

_SUMS = "statistics/ridge"
_LOGIT_SCALE = 16.0  # Turns estimates of 0 and 1 into usable probabilities.
_ROWS_AT_ONCE = 4096


def lifted(network: Branching, model: Tree, images: Array) -> Array:
    """The random features h [batch, width] of `images`.

    Args:
        network: The backbone.
        model: Its variables as "backbone", any "adapters", and "lift" [width, dim]. Without a
            lift, h is the backbone's own features.
        images: [batch, height, width, 3].
    """
    features = model_features(network, model, images)
    return jax.nn.relu(heads.project(features, model["lift"])) if "lift" in model else features


def lifted_chunks(
    lift: np.ndarray | None, features: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """As `lifted`, on the host: float64 h [rows, width] and its labels, a few thousand at once."""
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        h = features[rows].astype(np.float64)
        yield (h if lift is None else np.maximum(h @ lift.T, 0)), labels[rows]


def lifted_sums(
    lift: np.ndarray | None, features: np.ndarray, labels: np.ndarray, classes: int
) -> dict[str, np.ndarray]:
    """The sums of some images, taken on the host in float64, which a small penalty needs.

    Args:
        lift: [width, dim], or None to regress on the features themselves.
        features: [images, dim].
        labels: [images].
        classes: How many there are.

    Returns:
        "gram" [width, width] and "cross" [classes, width].

    >>> lifted_sums(np.array([[1.0], [-1.0]]), np.array([[2.0], [-3.0]]), np.arange(2), 2)["gram"]
    array([[4., 0.],
           [0., 9.]])
    """
    width = features.shape[1] if lift is None else len(lift)
    sums = {"gram": np.zeros((width, width)), "cross": np.zeros((classes, width))}
    for h, its_labels in lifted_chunks(lift, features, labels):
        sums["gram"] += h.T @ h
        sums["cross"] += (np.arange(classes)[:, None] == its_labels) @ h
    return sums


def ridge_sums(h: Array, labels: Array, weights: Array, classes: int) -> dict[str, Array]:
    """A batch's sums on the devices, in float32, for a summed Extract.

    Args:
        h: [batch, width].
        labels: [batch].
        weights: [batch], as in `batch.weights`.
        classes: How many there are.

    Returns:
        "gram" [width, width] and "cross" [classes, width].

    >>> ridge_sums(np.float32([[2], [3]]), np.arange(2), np.ones(2), 2)["cross"].tolist()
    [[2.0], [3.0]]
    """
    weighted = h * weights[:, None]
    return {"gram": h.T @ weighted, "cross": jax.nn.one_hot(labels, classes).T @ weighted}


def least_penalty(gram: np.ndarray, dtype: DTypeLike = np.float32) -> float:
    """The smallest penalty that the rounding of `gram` [width, width] to `dtype` can't outweigh.

    It depends on the trace alone.

    >>> least_penalty(np.diag([2.0**23, 2.0**23]))
    2.0
    """
    return max(float(np.finfo(np.dtype(dtype).name).eps * np.trace(gram)), 1e-8)


def solved_ridge(
    state: State, sums: Mapping[str, np.ndarray], penalty: float, dtype: DTypeLike = np.float32
) -> Updates:
    """Adds a task's sums to the run's, and solves them by Cholesky's factorisation.

    Args:
        state: The stage's, with the entry `model`.
        sums: The task's "gram" [width, width] and "cross" [classes, width].
        penalty: What to add to the diagonal, if it is at least `least_penalty`.
        dtype: The precision that the sums were taken in, and are kept in. A run that has kept
            them in float32 goes on doing so.

    Returns:
        The run's sums, `model` with the head "weight" [classes, width], and the penalty that was
        used, as the note "lambda" of the variant "ridge".

    >>> sums = {"gram": np.array([[3.0]]), "cross": np.array([[2.0]])}
    >>> solved_ridge({"model": {}}, sums, 1.0)["model"]["head"]["weight"]
    array([[0.5]], dtype=float32)
    """
    gram = sums["gram"].astype(np.float64)
    cross = sums["cross"].astype(np.float64)
    if kept := state.get(_SUMS):
        gram += kept["gram"]
        cross[: len(kept["cross"])] += kept["cross"]
        dtype = min(np.dtype(dtype), kept["gram"].dtype)
    total = {"gram": gram.astype(dtype), "cross": cross.astype(dtype)}
    penalty = max(penalty, least_penalty(gram, dtype))
    gram[np.diag_indices_from(gram)] += penalty
    # The transpose is the same matrix in LAPACK's order, so it is factored in place.
    factor = scipy.linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
    weight = scipy.linalg.cho_solve(factor, cross.T, check_finite=False).T
    return {
        _SUMS: total,
        "model": state["model"] | {"head": {"weight": weight.astype(np.float32)}},
        "notes": state.get("notes", {}) | {"ridge": {"lambda": penalty}},
    }


def ridge_scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    """A Method's `scores` for the head of `solved_ridge`: [batch, classes] under "ridge"."""
    estimates = heads.project(lifted(network, model, images), model["head"]["weight"])
    return {"ridge": _LOGIT_SCALE * estimates}
