"""Classifier heads on pooled features [batch, dim]. Every weight has a row for each class."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax._math.losses import unit

RADIUS = 4.0  # Features and rows both have this length, so a logit is 16 times a cosine.


def project(features: Array, rows: Array) -> Array:
    """features @ rows.T in full float32, which accelerators otherwise round."""
    return jnp.matmul(features, rows.T, precision=lax.Precision.HIGHEST)


def on_sphere(x: np.ndarray, radius: float = RADIUS) -> np.ndarray:
    """Scales host vectors to the given length."""
    return radius * x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def cosine_rows(rng: np.random.Generator, classes: int, dim: int) -> np.ndarray:
    return (rng.uniform(-1, 1, (classes, dim)) / dim**0.5).astype(np.float32)


def cosine(rows: Array, features: Array) -> Array:
    return RADIUS**2 * project(unit(features), unit(rows))


def normal_rows(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5


def linear(head: Mapping[str, Any], features: Array) -> Array:
    return project(features, head["weight"]) + head["bias"]


def local_similarity(proxies: Array, features: Array) -> Array:
    """PODNet's head: sum_k softmax_k(d) d_k, where d_k = -2 (1 - cos(f, proxy_k)).

    `proxies` is [classes, k, dim].
    """
    cosines = project(unit(features), unit(proxies).reshape(-1, proxies.shape[2]))
    d = 2 * (cosines.reshape(-1, *proxies.shape[:2]) - 1)
    return jnp.sum(jax.nn.softmax(d, -1) * d, -1)
