"""Protects an imported classifier's classes of which the run has no image.

A combiner can't be taught what it never sees, so then the imported logits are served as they are.
The later slots keep the combiner's order and move together, until the best of them is no higher
than either of two bounds. One keeps the combiner's verdict on the classes that do have exemplars.
The other is a ceiling, linear in the imported network's own features, that reaches the imported
logits only near the images of an added class.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import Tree, heads

# Along the line from the old classes' centre (0) to a new class's images (1), a ceiling meets the
# usual top logit at `_BORDER`, and rises by the usual lead over the mean logit in each `_RISE`.
_BORDER = 0.68
_RISE = 0.25
_NEVER = -1e4  # On a logit. Half precision holds it too.
_ROWS_WORTH = 20  # The classes with exemplars that the head's rows count for, in that centre.
_ALONE_REACHES = 0.6  # Of its own distance, the share that a lone image's class is taken to reach.


def old_centre(rows: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The old classes' mean unit feature, from the head's `rows` and the exemplars' features."""
    units = heads.on_sphere(features, 1)
    means = [units[labels == label].mean(0) for label in np.unique(labels)]
    total = sum(means, np.zeros(rows.shape[1]))
    if features.min(initial=0) < 0:  # Without a last ReLU, rows don't tell what all features share.
        return total / (len(means) + 1)
    # A class's features are high where its row is above the others', and zero elsewhere.
    from_rows = heads.on_sphere((rows - rows.mean(0)).clip(0), 1).mean(0)
    return (total + _ROWS_WORTH * from_rows) / (len(means) + _ROWS_WORTH)


def ceiling(
    head: Mapping[str, np.ndarray], centre: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, float]:
    """A weight on unit features and a bias, from one added class's raw `features`."""
    offsets = heads.on_sphere(features, 1) - centre
    direction = offsets.mean(0)
    count = len(offsets)
    # How far an image reaches along the other images' mean, as an unseen one will.
    pairs = count**2 * direction @ direction - np.sum(offsets**2)
    least = _ALONE_REACHES * direction @ direction
    reach = max(pairs / max(count * (count - 1), 1), least, 1e-6)
    logits = features @ head["weight"].T + head["bias"]
    slope = max(np.median(logits.max(1) - logits.mean(1)), 1) / _RISE
    weight = slope * direction / reach
    return weight, float(np.median(logits.max(1)) - slope * _BORDER - weight @ centre)


def guard_of(
    head: Mapping[str, np.ndarray],
    features: np.ndarray,
    labels: np.ndarray,
    tasks: np.ndarray,
    later_slots: int,
) -> Tree:
    """From the exemplars' raw features under the imported network."""
    old = tasks == 0
    centre = old_centre(head["weight"], features[old], labels[old])
    added = [ceiling(head, centre, features[~old & (labels == i)]) for i in np.unique(labels[~old])]
    weights, biases = (np.array(part, np.float32) for part in zip(*added))
    known = np.isin(np.arange(len(head["bias"])), labels[old])
    return {
        "head": dict(head),
        "ceilings": {"weight": weights, "bias": biases},
        "unknown": np.where(known, 0, _NEVER).astype(np.float32),  # Added to the combiner's logits.
        "later": np.arange(later_slots, dtype=np.int32),  # Only its length is read.
    }


def guarded(guard: Tree, features: Array, slots: Array) -> Array:
    """The combiner's `slots` [batch, slots], given the imported network's raw features."""
    count = len(guard["unknown"])
    old = heads.linear(guard["head"], features)
    later = slots[:, count:]
    best = later[:, : len(guard["later"])].max(1)  # Any further slots are padding.
    lead = best - (slots[:, :count] + guard["unknown"]).max(1)
    highest = heads.linear(guard["ceilings"], heads.unit(features)).max(1)
    top = jnp.minimum(old.max(1) + lead, highest)
    return jnp.concatenate([old, later + (top - best)[:, None]], 1)
