"""Classifier heads on pooled features [batch, dim]. Every weight has a row for each class."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

__all__ = [
    "RADIUS",
    "cosine",
    "cosine_rows",
    "linear",
    "normal_rows",
    "on_sphere",
    "project",
    "unit",
]

RADIUS = 4.0  # Features and rows both have this length, so a logit is 16 times a cosine.


def unit(x: Array) -> Array:
    """x / |x| along the last axis of [..., dim]. Zero stays zero."""
    return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def on_sphere(x: np.ndarray, radius: float = RADIUS) -> np.ndarray:
    """Scales host vectors [..., dim] to the length `radius`."""
    lengths = np.sqrt(np.einsum("...k,...k", x, x))[..., None]  # This copies no large array.
    return x * (radius / np.maximum(lengths, 1e-12))


def project(features: Array, rows: Array) -> Array:
    """features [..., dim] @ rows.T [dim, n] in full float32, which accelerators otherwise round."""
    return jnp.matmul(features, rows.T, precision=lax.Precision.HIGHEST)


def cosine_rows(rng: np.random.Generator, classes: int, dim: int) -> np.ndarray:
    """Initial rows [classes, dim] of a cosine head, uniform within 1 / sqrt(dim)."""
    return (rng.uniform(-1, 1, (classes, dim)) / dim**0.5).astype(np.float32)


def cosine(rows: Array, features: Array) -> Array:
    """Logits [batch, classes]: 16 times the cosines of features with `rows` [classes, dim]."""
    return RADIUS**2 * project(unit(features), unit(rows))


def normal_rows(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Initial rows of the given `shape` [..., dim], normal with variance 1 / dim."""
    return rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5


def linear(head: Mapping[str, Array], features: Array) -> Array:
    """Logits [batch, classes] of a `head` with "weight" [classes, dim] and "bias" [classes]."""
    return project(features, head["weight"]) + head["bias"]
