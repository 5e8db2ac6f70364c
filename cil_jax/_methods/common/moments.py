"""Each class's mean and covariance, kept so that later images of it can be pooled in exactly."""

from collections.abc import Mapping

import numpy as np


def pooled_moments(
    kept: Mapping[str, np.ndarray],
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    covariances: bool = True,
) -> dict[str, np.ndarray]:
    """Pools `features` [images, dim] into an earlier result (Chan, Golub and LeVeque, 1979).

    Args:
        kept: That result, for as many classes or fewer; or nothing.
        features: [images, dim].
        labels: [images].
        classes: How many there are now.
        covariances: Whether to keep them.

    Returns:
        "counts" [classes], "means" [classes, dim], and "covariances" [classes, dim, dim], whose
        divisor is the count less one. A class without two images has a covariance of zero.
    """
    dim = features.shape[1]
    found: dict[str, np.ndarray] = {"counts": np.zeros(classes, np.int64)}
    found["means"] = np.zeros((classes, dim), np.float32)
    if covariances:
        found["covariances"] = np.zeros((classes, dim, dim), np.float32)
    for name, values in kept.items():
        found[name][: len(values)] = values
    for label in np.unique(labels):
        rows = features[labels == label].astype(np.float64)
        before = found["counts"][label]
        count = before + len(rows)
        shift = rows.mean(0) - found["means"][label]
        if covariances:
            centred = rows - rows.mean(0)
            scatter = (before - 1) * found["covariances"][label] + centred.T @ centred
            scatter += before * len(rows) / count * np.outer(shift, shift)
            found["covariances"][label] = scatter / max(count - 1, 1)
        found["means"][label] += len(rows) / count * shift
        found["counts"][label] = count
    return found
