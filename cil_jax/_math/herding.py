"""Herding (Welling, 2009; Rebuffi et al., CVPR 2017), on the device, many classes at once."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax._math.heads import unit

_MOST_ITERATIONS = 1000
_CHUNK_BYTES = 1 << 28


def _dot(features: Array, direction: Array) -> Array:
    return jnp.matmul(features, direction, precision=lax.Precision.HIGHEST)


def _with_repeats(features: Array, real: Array, count: int) -> Array:
    """PODNet's and iCaRL's: unit features, and a chosen image may come up again."""
    features = unit(features)
    mean = features.sum(0) / real.sum()
    wanted = jnp.minimum(count, real.sum())
    unranked = len(real)

    def pick(carry: tuple[Array, ...]) -> tuple[Array, Array, Array, Array]:
        direction, ranks, chosen, iteration = carry
        best = jnp.argmax(jnp.where(real, _dot(features, direction), -jnp.inf))
        new = ranks[best] == unranked
        ranks = ranks.at[best].min(chosen)
        return direction + mean - features[best], ranks, chosen + new, iteration + 1

    start = mean, jnp.full(len(real), unranked), jnp.int32(0), jnp.int32(0)
    ranks = lax.while_loop(lambda c: (c[2] < wanted) & (c[3] < _MOST_ITERATIONS), pick, start)[1]
    # If the iterations run out, the images nearest to the mean fill the quota.
    return jnp.lexsort((jnp.where(real, -_dot(features, mean), jnp.inf), ranks))


def _without_repeats(features: Array, real: Array, count: int) -> Array:
    """BiC's: raw features, each pick bringing the mean of the chosen nearest to the class's."""
    mean = features.sum(0) / real.sum()
    squares = jnp.sum(features**2, 1)

    def pick(chosen: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, ranks = carry
        distances = squares - 2 * _dot(features, (chosen + 1) * mean - total)
        best = jnp.argmin(jnp.where(real & (ranks == len(real)), distances, jnp.inf))
        return total + features[best], ranks.at[best].set(chosen)

    start = jnp.zeros_like(mean), jnp.full(len(real), len(real))
    return jnp.argsort(lax.fori_loop(0, jnp.minimum(count, real.sum()), pick, start)[1])


@functools.partial(jax.jit, static_argnames="repeats")
def _orders(features: Array, real: Array, count: int, repeats: bool) -> Array:
    return jax.vmap(_with_repeats if repeats else _without_repeats, (0, 0, None))(
        features, real, count
    )


def herd(features: np.ndarray, labels: np.ndarray, count: int, repeats: bool = True) -> np.ndarray:
    """Chooses the images whose running mean stays nearest to their class's (Welling, 2009).

    Args:
        features: [images, dim].
        labels: [images].
        count: The most to choose of each class.
        repeats: As PODNet and iCaRL do it, on unit features, where an image may come up again
            and is then passed over. Otherwise as BiC does, on the features as they are.

    Returns:
        Rows of `features`, class by class, each class's in the order chosen.
    """
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    # Rounded up, so that tasks whose largest classes differ a little share a program.
    longest = max(map(len, members))
    longest += -longest % max(8, 2 ** (longest.bit_length() - 2))
    chunks = math.ceil(len(members) / max(1, _CHUNK_BYTES // (longest * features[0].nbytes)))
    chunk = math.ceil(len(members) / chunks)
    chosen = []
    for start in range(0, len(members), chunk):
        group = members[start : start + chunk]
        padded = np.zeros((chunk, longest, features.shape[1]), features.dtype)
        for i, rows in enumerate(group):
            padded[i, : len(rows)] = features[rows]
        sizes = [len(rows) for rows in group] + [1] * (chunk - len(group))
        real = np.arange(longest) < np.array(sizes)[:, None]
        orders = np.asarray(_orders(padded, real, count, repeats))
        for rows, order in zip(group, orders):
            # Two images are equally near their mean, and rounding shouldn't choose between them.
            ranked = rows if len(rows) == 2 else rows[order[: len(rows)]]
            chosen.append(ranked[:count])
    return np.concatenate(chosen)
