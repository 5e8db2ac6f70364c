"""Losses that several methods use. Each returns one value an example."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cil_jax import cross_entropy, heads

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
    """(1 - s) cross-entropy + s distillation of `teacher` [batch, old], with s = old / classes."""
    old = teacher.shape[1]
    # Short of 1, or an addition of known classes alone would ignore its labels.
    share = old / max(logits.shape[1], old + 1)
    distilled = softened_distillation(logits[:, :old], teacher)
    return (1 - share) * cross_entropy(logits, labels, smoothing) + share * distilled


def cross_entropy_among_new(
    logits: Array, labels: Array, old: int, smoothing: float = 0.0
) -> Array:
    """Cross-entropy of the logits after the first `old`, which spares classes that have no images.

    That says nothing of a known class's image or of a lone new class, so those meet every logit.
    """
    among_all = cross_entropy(logits, labels, smoothing)
    if logits.shape[1] - old < 2:
        return among_all
    among_new = cross_entropy(logits[:, old:], jnp.maximum(labels - old, 0), smoothing)
    return jnp.where(labels < old, among_all, among_new)
