"""Losses. Each returns one value for each example; the loop takes the weighted mean."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array


def safe_norm(x: Array) -> Array:
    """The Euclidean norm of the last axis, with gradient 0 instead of NaN at zero."""
    squares = jnp.sum(x * x, -1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def unit(x: Array) -> Array:
    """x / |x| along the last axis. Zero stays zero."""
    return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


@jax.custom_jvp
def largest(x: Array) -> Array:
    """The maximum of the last axis, whose gradient goes to the first largest element.

    JAX's own divides by the count of elements equal to the maximum. That count is 0, and the
    gradient NaN, when the compiler computes x twice and rounds it differently.
    """
    return x.max(-1)


@largest.defjvp
def _largest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    first = jnp.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)
    return x.max(-1), jnp.where(first, tangent, 0).sum(-1)


def cross_entropy(logits: Array, labels: Array) -> Array:
    """-log softmax(logits)[label], for logits [batch, classes] and labels [batch]."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def routing(logits: Array, sizes: Sequence[int], tasks: Array, weights: Array) -> Array:
    """Score fusion's task-routing loss (Wu et al., CVPR 2022).

    With r_d the maximum of `logits` [batch, sum(sizes)] over task d's rows, this is the
    cross-entropy of r against `tasks` [batch], scaled so that its mean under `weights` is the
    sum of the per-task means divided by len(sizes). The batch must be the global one.
    """
    ends = [sum(sizes[: d + 1]) for d in range(len(sizes))]
    best = jnp.stack([largest(logits[:, end - size : end]) for size, end in zip(sizes, ends)], 1)
    counts = weights @ jax.nn.one_hot(tasks, len(sizes))
    balance = weights.sum() / (len(sizes) * jnp.maximum(counts[tasks], 1e-12))
    return jnp.where(weights > 0, balance, 0) * cross_entropy(best, tasks)


def nca(similarities: Array, eta: Array, labels: Array) -> Array:
    """PODNet's classification loss as its authors' program computes it (Douillard et al., 2020).

    With v = eta * s - max(eta * s) for s [batch, classes]: -v_y + log(1 + sum_{c != y} exp v_c).
    """
    v = eta * similarities
    v = v - largest(v)[:, None]
    true = jax.nn.one_hot(labels, v.shape[1], dtype=bool)
    return jax.nn.logsumexp(jnp.where(true, 0, v), 1) - jnp.where(true, v, 0).sum(1)


def spatial_distillation(student: Sequence[Array], teacher: Sequence[Array]) -> Array:
    """POD-spatial: the mean over taps [batch, height, width, channels] of |p - p_teacher|.

    p joins the squared tap's sums over width and over height, and has unit length.
    """

    def pooled(tap: Array) -> Array:
        squares = jnp.square(tap.astype(jnp.promote_types(tap.dtype, jnp.float32)))
        return unit(jnp.concatenate([squares.sum(2), squares.sum(1)], 1).reshape(len(tap), -1))

    return jnp.stack([safe_norm(pooled(s) - pooled(t)) for s, t in zip(student, teacher)]).mean(0)


def flat_distillation(student: Array, teacher: Array) -> Array:
    """POD-flat: one minus the cosine of features [batch, dim]."""
    return 1 - jnp.sum(unit(student) * unit(teacher), -1)


def softened_distillation(student: Array, teacher: Array) -> Array:
    """BiC's -sum softmax(teacher / 2) log softmax(student / 2) (Wu et al., CVPR 2019)."""
    return optax.softmax_cross_entropy(student / 2, jax.nn.softmax(teacher / 2))


def icarl(logits: Array, labels: Array, teacher: Array) -> Array:
    """iCaRL's binary cross-entropy, averaged over the classes (Rebuffi et al., CVPR 2017).

    The target is sigmoid(teacher) [batch, old] for the old classes, and one-hot for the rest.
    """
    new = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)[:, teacher.shape[1] :]
    targets = jnp.concatenate([jax.nn.sigmoid(teacher), new], 1)
    return optax.sigmoid_binary_cross_entropy(logits, targets).mean(1)
