"""Losses that several methods use. Each returns one value an example."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cil_jax import NEVER, cross_entropy, heads

_TEMPERATURE = 2


def softened_distillation(student: Array, teacher: Array, weights: Array | None = None) -> Array:
    """-sum q log softmax(student / 2), with q = softmax(teacher / 2), for logits [batch, classes].

    With `weights` [classes], q is multiplied by them and rescaled to a sum of 1.
    """
    softened = teacher / _TEMPERATURE
    targets = jax.nn.softmax(softened if weights is None else softened + jnp.log(weights))
    return optax.softmax_cross_entropy(student / _TEMPERATURE, targets)


def flat_distillation(student: Array, teacher: Array) -> Array:
    """One minus the cosine of features [batch, dim]."""
    return 1 - jnp.sum(heads.unit(student) * heads.unit(teacher), -1)


def distilled_cross_entropy(
    logits: Array, labels: Array, teacher: Array, smoothing: float = 0.0
) -> Array:
    """(1 - s) cross-entropy + s distillation of `teacher` [batch, old], with s = old / classes.

    Logits at `NEVER` are padding.
    """
    is_old = teacher > NEVER
    old = is_old.sum(1)
    # Short of 1, or an addition of known classes alone would ignore its labels.
    share = old / jnp.maximum((logits > NEVER).sum(1), old + 1)
    distilled = softened_distillation(
        jnp.where(is_old, logits[:, : teacher.shape[1]], NEVER), teacher
    )
    return (1 - share) * cross_entropy(logits, labels, smoothing) + share * distilled


def cross_entropy_among_new(
    logits: Array, labels: Array, old: int, smoothing: float = 0.0
) -> Array:
    """Cross-entropy of the logits after the first `old`, which spares classes that have no images.

    A known class's image meets the old logits alone. With under two new classes, which would have
    nothing to tell apart, every image meets them all.
    """
    if not old or logits.shape[1] - old < 2:
        return cross_entropy(logits, labels, smoothing)
    among_old = cross_entropy(logits[:, :old], jnp.minimum(labels, old - 1), smoothing)
    among_new = cross_entropy(logits[:, old:], jnp.maximum(labels - old, 0), smoothing)
    return jnp.where(labels < old, among_old, among_new)
