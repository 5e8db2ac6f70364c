"""How each image would be classified by a ridge regression on all the other images."""

from typing import NamedTuple

import numpy as np

from cil_jax._math import heads

_PENALTY = 1.0  # On centred features whose mean squared length is 1.
_ROWS_AT_ONCE = 4096


class Rivals(NamedTuple):
    """Each array has a row for each image."""

    labels: np.ndarray  # The best of the classes that it is not labelled with.
    leads: np.ndarray  # That class's score less its own. Scores aim at 1 and 0.


def _design(features: np.ndarray) -> np.ndarray:
    """Float32 [images, at most images + 1]. The last column is the intercept's."""
    centred = heads.on_sphere(features.astype(np.float32), 1)
    centred -= centred.mean(0)
    centred /= max(float(np.linalg.norm(centred)) / len(centred) ** 0.5, 1e-6)
    if centred.shape[1] > len(centred):  # Fewer columns give the same inner products.
        centred = np.asarray(np.linalg.qr(centred.T, mode="r")).T
    return np.pad(centred, ((0, 0), (0, 1)), constant_values=1)


def rivals(features: np.ndarray, labels: np.ndarray) -> Rivals:
    """Leaves out each image in turn, for the price of one fit.

    With H the hat matrix of the regression of one-hot labels Y, row i's scores without it are
    (HY - H_ii Y)_i / (1 - H_ii). Images are weighted so that every class counts alike.

    Args:
        features: [images, dim].
        labels: [images], of two or more classes.
    """
    classes, own, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights = np.median(counts) / counts[own]
    design = _design(features)
    parts = np.split(np.arange(len(own)), range(_ROWS_AT_ONCE, len(own), _ROWS_AT_ONCE))
    gram = np.diag(np.append(np.full(design.shape[1] - 1, _PENALTY), 0))
    sums = np.zeros((len(classes), design.shape[1]))
    for rows in parts:
        weighted = design[rows] * weights[rows, None]
        gram += weighted.T @ design[rows]
        np.add.at(sums, own[rows], weighted)
    inverse = np.linalg.inv(gram)
    found = Rivals(np.zeros_like(labels), np.zeros(len(labels)))
    for rows in parts:
        solved = design[rows] @ inverse
        leverages = weights[rows] * (solved * design[rows]).sum(1)
        scores = solved @ sums.T
        given = np.arange(len(rows)), own[rows]
        of_own = scores[given] - leverages
        scores[given] = -np.inf
        found.labels[rows] = classes[scores.argmax(1)]
        found.leads[rows] = (scores.max(1) - of_own) / (1 - leverages)
    return found
