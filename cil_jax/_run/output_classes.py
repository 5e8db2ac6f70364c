"""The classes that a model shows. After `edit` they are no longer its method's own labels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

_NEVER = -1e30  # A logit whose exponential is 0, and that sums stay finite with.


class Outputs(NamedTuple):
    """A merged class has several labels, and a removed label has no class."""

    members: np.ndarray  # [classes, most labels]. New photos of a class get its first label.
    padding: np.ndarray  # [classes, most labels], added to the logits of `members`.
    of_label: np.ndarray  # [labels]: the class, or -1.

    def logits(self, of_labels: Array) -> Array:
        """[batch, labels] to [batch, classes]. A merged class's probabilities add up."""
        if self.members.shape == (of_labels.shape[1], 1):
            return of_labels
        gathered = jnp.take(of_labels, self.members, axis=1, mode="clip") + self.padding
        top = gathered.max(2)
        return top + jnp.log(jnp.exp(gathered - top[:, :, None]).sum(2))


def lead_over_retired(logits: Array, of_labels: Array, retired: np.ndarray) -> Array | None:
    """How far [batch] the best shown class's logit is above every retired class's.

    Args:
        logits: [batch, classes], of the classes that are shown.
        of_labels: [batch, labels], the method's own logits.
        retired: The labels of the retired classes. Without any, the result is None.
    """
    if not len(retired):
        return None
    return logits.max(1) - jnp.take(of_labels, retired, axis=1, mode="clip").max(1)


def outputs_of(groups: Sequence[Sequence[int]], labels: int) -> Outputs:
    """From each class's labels, for a model that knows the first so many."""
    known = [[label for label in group if label < labels] for group in groups]
    known = [group for group in known if group]
    members = np.zeros((len(known), max(map(len, known), default=1)), np.int32)
    padding = np.full(members.shape, _NEVER, np.float32)
    of_label = np.full(labels, -1, np.int32)
    for output, group in enumerate(known):
        members[output, : len(group)] = group
        padding[output, : len(group)] = 0
        of_label[group] = output
    return Outputs(members, padding, of_label)
