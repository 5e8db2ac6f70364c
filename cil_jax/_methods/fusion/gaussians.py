"""Replay's mathematics on the host: class statistics, and the Gaussians they give at a later step.

With Sigma = L L' the within-class covariance and L lower triangular, the first coordinates of
z = L^-1 (x - centre) depend only on the first branches, and the rest are the standardised
residuals of regressing the later branches on those. So in z, a class needs no regression of its
own for the branches that it never met: they are unit noise around its exemplars' mean.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from cil_jax import heads

# Chosen on CIFAR-100's development split; `docs/replay.md` has the search.
_RIDGE = 0.1
_PRIOR_IMAGES = 50
_KERNEL_VARIANCE = 0.3
_OWN_VARIANCE = 0.03


class Statistics(NamedTuple):
    """Some classes' features under the branches that there were. The names are stored."""

    labels: np.ndarray  # [classes], as `images` and `residuals` are.
    images: np.ndarray
    means: np.ndarray  # [classes, width]
    factors: np.ndarray  # [classes, rank, width]
    residuals: np.ndarray


class Gaussians(NamedTuple):
    """A sample is basis[0] + normal @ basis[1:], plus unit noise times each branch's scale."""

    basis: np.ndarray  # [classes, 1 + rank, width]
    scales: np.ndarray  # [classes, branches]


def raised(features: np.ndarray, power: float, dim: int) -> np.ndarray:
    """Raises [..., branches * dim] to a power, and puts each branch back at its length.

    A power below 1 shortens the long tail that ReLU leaves, so that a Gaussian fits better.
    """
    result = np.abs(features).reshape(*features.shape[:-1], -1, dim)
    result **= power  # In place, since the exemplars' features may take a gigabyte.
    result *= heads.RADIUS / np.sqrt(np.einsum("...k,...k", result, result)[..., None].clip(1e-24))
    return np.copysign(flat := result.reshape(features.shape), features, out=flat)


def describe(features: np.ndarray, labels: np.ndarray, rank: int) -> Statistics:
    """Each class's mean, main directions and other variance, from [images, views, width]."""
    from sklearn.utils.extmath import randomized_svd

    classes, images = np.unique(labels, return_counts=True)
    means = np.zeros((len(classes), features.shape[-1]), np.float32)
    factors = np.zeros((len(classes), rank, features.shape[-1]), np.float32)
    residuals = np.zeros(len(classes), np.float32)
    for i, label in enumerate(classes):
        rows = features[labels == label].reshape(-1, features.shape[-1])
        means[i] = rows.mean(0)
        spread = (rows - means[i]) / len(rows) ** 0.5
        _, lengths, directions = randomized_svd(spread, min(rank, *rows.shape), random_state=0)
        factors[i, : len(lengths)] = lengths[:, None] * directions
        residuals[i] = max(0, np.sum(spread**2) - np.sum(lengths**2))
    return Statistics(
        labels=classes.astype(np.int32),
        images=images.astype(np.int32),
        means=means.astype(np.float16),
        factors=factors.astype(np.float16),
        residuals=residuals,
    )


@dataclasses.dataclass(frozen=True)
class Whitening:
    centre: np.ndarray  # [width]
    lower: np.ndarray  # L, [width, width]

    def directions(self, rows: np.ndarray) -> np.ndarray:
        """L^-1 on differences [..., the first few branches], padded with zeros to the width."""
        seen = rows.shape[-1]
        whole = np.zeros((*rows.shape[:-1], len(self.centre)), np.float32)
        flat = rows.reshape(-1, seen).astype(np.float32).T
        solved = linalg.solve_triangular(self.lower[:seen, :seen], flat, lower=True)
        whole[..., :seen] = solved.T.reshape(rows.shape)
        return whole

    def points(self, rows: np.ndarray) -> np.ndarray:
        return self.directions(rows - self.centre[: rows.shape[-1]])

    def on_features(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear map of z, as the same map of x."""
        weight = linalg.solve_triangular(self.lower, weight.T, lower=True, trans="T").T
        return weight, bias - weight @ self.centre


def whitening(features: np.ndarray, groups: np.ndarray) -> tuple[Whitening, np.ndarray]:
    """From exemplars [images, views, width] and each one's group; with the groups' means."""
    width = features.shape[-1]
    means = []
    centred = np.empty_like(features)
    for group in range(groups.max() + 1):
        members = features[groups == group]
        means.append(members.mean((0, 1)))
        centred[groups == group] = members - means[-1]
    rows = centred.reshape(-1, width)
    covariance = rows.T @ rows / len(rows)
    # The floor serves classes whose exemplars are all alike, or single.
    covariance[np.diag_indices(width)] += max(_RIDGE * np.trace(covariance) / width, 1e-5)
    lower = linalg.cholesky(covariance, lower=True, overwrite_a=True)
    return Whitening(np.mean(means, 0), lower), np.array(means)


def denoised(means: np.ndarray, known: np.ndarray, exemplars: np.ndarray) -> np.ndarray:
    """Shrinks the means that rest on a few exemplars towards those of similar classes.

    `means` is [classes, branches, dim] in z, and `known` [classes, branches] marks the exact
    ones. Each branch is a Gaussian-process regression on the branches before it.
    """
    result = means.copy()
    kernel = np.zeros((len(means), len(means)))
    for branch in range(1, means.shape[1]):
        kernel += means[:, branch - 1] @ means[:, branch - 1].T
        prior = _KERNEL_VARIANCE * kernel / max(np.diag(kernel).mean(), 1e-12) + 1
        noise = ~known[:, branch] / exemplars
        weights = np.linalg.solve(prior + np.diag(_OWN_VARIANCE + noise), means[:, branch])
        result[:, branch] -= noise[:, None] * weights
    return result


def class_gaussians(
    kept: Sequence[Statistics], space: Whitening, means: np.ndarray, counts: np.ndarray, dim: int
) -> Gaussians:
    """Each kept class in z. `means` and `counts` are of its exemplars, in the same order."""
    width = len(space.centre)
    basis = np.zeros((len(means), 1 + kept[0].factors.shape[1], width), np.float32)
    basis[:, 0] = space.points(means)
    variances = np.einsum("ij,ij->i", space.lower, space.lower)
    scales = np.ones((len(means), width // dim), np.float32)
    known = np.zeros(scales.shape, bool)
    start = 0
    for block in kept:
        rows = slice(start, start + len(block.labels))
        seen = block.means.shape[1]
        # A class's own covariance counts for half at most, and for little if it has few images.
        own = 0.5 * block.images / (block.images + _PRIOR_IMAGES)
        basis[rows, 0, :seen] = space.points(block.means)[:, :seen]
        basis[rows, 1:] = np.sqrt(own)[:, None, None] * space.directions(block.factors)
        rest = block.residuals / variances[:seen].sum()
        scales[rows, : seen // dim] = np.sqrt(1 - own + own * rest)[:, None]
        known[rows, : seen // dim] = True
        start = rows.stop
    basis[:, 0] = denoised(basis[:, 0].reshape(*known.shape, dim), known, counts).reshape(-1, width)
    return Gaussians(basis, scales)
