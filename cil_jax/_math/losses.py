"""The losses that methods share. Each returns one value an example; the loop weights them."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cil_jax._math.padding import NEVER


@jax.custom_jvp
def largest(x: Array) -> Array:
    """The maximum of the last axis, whose gradient goes to the first largest element.

    JAX's own divides by the count of elements equal to the maximum. That count is 0, and the
    gradient NaN, when the compiler computes x twice and rounds it differently.

    Args:
        x: [..., n].

    Returns:
        [...].
    """
    return x.max(-1)


@largest.defjvp
def _largest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    (tangent,) = tangents
    first = jnp.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)
    return x.max(-1), jnp.where(first, tangent, 0).sum(-1)


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """-sum_c t_c log softmax(logits)_c, where t = (1 - smoothing) one_hot + smoothing / classes.

    Args:
        logits: [batch, classes]. Those at `NEVER` are padding, and count as no class.
        labels: Integers [batch].
        smoothing: A Python number from 0 to 1 (Szegedy et al., CVPR 2016).

    Returns:
        [batch].
    """
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    if not smoothing:
        return plain
    spread = jnp.mean(jax.nn.log_softmax(logits), -1, where=logits > NEVER)
    return (1 - smoothing) * plain - smoothing * spread
