"""The closed-form head: cosines with the class means, once the spread within classes is whitened.

Every class counts alike, however many photos it has. `docs/probe.md` has the formulas.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from threadpoolctl import threadpool_limits

from cil_jax import heads

_ROWS_AT_ONCE = 4096
# Classes of one photo show no spread, so this share of the spread between classes is assumed.
_ASSUMED_SPREAD = 0.01
_LEAST_SPREAD = 1e-10
# As a share of the distance to the centre. A class's only photo would be at 0 from its mean.
_LEAST_DISTANCE = 0.1
Values = TypeVar("Values", np.ndarray, Array)
Members = Sequence[np.ndarray]  # Each class's rows of the features.


class Head(NamedTuple):
    centre: np.ndarray  # [dim]
    whitening: np.ndarray  # [dim, dim], a row for each output.
    directions: np.ndarray  # [classes, dim], of unit length.
    lengths: np.ndarray  # [classes], of the whitened means before that.

    def measure(
        self, features: np.ndarray, untaught: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cosines [batch, classes], and the `log_distance` [batch].

        `untaught` has a class for each row, which is taken to lie on the far side of the centre.
        """
        whitened = (features - self.centre) @ self.whitening.T
        cosines = heads.on_sphere(whitened, 1) @ self.directions.T
        if untaught is not None:
            cosines[np.arange(len(cosines)), untaught] = -1
        return cosines, log_distance(whitened, cosines, self.lengths)

    def cosines(self, features: np.ndarray) -> np.ndarray:
        return self.measure(features)[0]


def log_distance(whitened: Values, cosines: Values, lengths: Values) -> Values:
    """The log of the Mahalanobis distance [batch] to the nearest mean, by the law of cosines."""
    xp = whitened.__array_namespace__()
    square = (whitened * whitened).sum(1)
    nearness = lengths * (2 * xp.sqrt(square)[:, None] * cosines - lengths)
    return xp.log((1 + _LEAST_DISTANCE**2) * square - nearness.max(1) + _LEAST_SPREAD) / 2


class Moments(NamedTuple):
    means: np.ndarray  # [classes, dim]
    within: np.ndarray  # [dim, dim]: the mean of the classes' covariances.


def moments_of(features: np.ndarray, members: Members) -> Moments:
    means = np.array([features[rows].mean(0, dtype=np.float64) for rows in members])
    counts = np.array(list(map(len, members)))
    rows = np.concatenate(members)
    labels = np.repeat(np.arange(len(members)), counts)
    scales = ((len(members) * counts) ** -0.5).astype(np.float32)
    narrow = means.astype(np.float32)  # The features' own precision. Their parts add up in float64.
    within = np.zeros((features.shape[1],) * 2)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        residuals = (features[rows[part]] - narrow[labels[part]]) * scales[labels[part], None]
        within += residuals.T @ residuals
    return Moments(means, within)


def solve(moments: Moments, shrinkage: float) -> Head:
    """Whitens (1 - shrinkage) S + shrinkage v I, where v is about the mean variance of S."""
    from scipy.linalg import lapack

    means, within = moments
    # A lone class would lie at its own centre, and have no direction.
    centre = means.mean(0) * (len(means) > 1)
    offsets = means - centre
    variance = within.diagonal().mean() + _ASSUMED_SPREAD * np.mean(offsets**2) + _LEAST_SPREAD
    shrunk = within * ((1 - shrinkage) / variance)
    shrunk[np.diag_indices_from(shrunk)] += shrinkage
    with threadpool_limits(1):  # SciPy's threads would only contend with numpy's, which spin.
        # Transposed, it is in LAPACK's order, and is overwritten without a copy.
        lower, _ = lapack.dpotrf(shrunk.T, lower=True, overwrite_a=True)
        whitening, _ = lapack.dtrtri(lower, lower=True, overwrite_c=True)
    whitened = offsets @ whitening.T
    parts = centre, whitening, heads.on_sphere(whitened, 1), np.linalg.norm(whitened, axis=1)
    return Head(*(x.astype(np.float32) for x in parts))
