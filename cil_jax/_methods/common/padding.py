"""Heads with a row for every planned class, so that all tasks share a compiled program."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import NEVER, Fit, Task, Tree, Updates, padded

_COUNTS = "class_counts"


def padded_heads(task: Task, model: Tree) -> Tree:
    """A Method's `padded`, for class rows under "head", "prototypes", "means" or "proxies"."""

    def lengthened(rows: np.ndarray) -> np.ndarray:
        return padded(rows, task.padded_classes) if np.ndim(rows) else rows

    names = model.keys() & {"head", "prototypes", "means", "proxies"}
    return model | {name: jax.tree.map(lengthened, model[name]) for name in names}


def padded_fit(task: Task, fit: Fit, pads_params: bool = True) -> Fit:
    """Under `static_shapes`, a later task's Fit with `padded_heads` in its params and "teacher".

    Its loss must pass logits through `among_classes`, as `cosine_loss` and `trained_logits` do.
    `then` gets the head without its padding.
    """
    if not task.static_shapes or not task.index:
        return fit
    counts = {"old": np.int32(task.old_classes), "seen": np.int32(task.seen_classes)}
    frozen = fit.frozen | {_COUNTS: counts}
    if "teacher" in frozen:
        frozen["teacher"] = padded_heads(task, frozen["teacher"])

    def cut(array: np.ndarray, like: np.ndarray) -> np.ndarray:
        return array if array.shape == np.shape(like) else array[: len(like)]

    def then(params: Tree, stats: Tree) -> Updates:
        return fit.then(jax.tree.map(cut, params, fit.params), stats)

    params = padded_heads(task, fit.params) if pads_params else fit.params
    return dataclasses.replace(fit, params=params, frozen=frozen, then=then)


def class_count(frozen: Tree, which: str, unpadded: int) -> Array | int:
    """In the loss of a `padded_fit`, how many classes are "old" or "seen"; otherwise `unpadded`."""
    return frozen[_COUNTS][which] if _COUNTS in frozen else unpadded


def among_classes(frozen: Tree, logits: Array, which: str = "seen") -> Array:
    """In the loss of a `padded_fit`, puts all but the "seen" or the "old" classes at `NEVER`."""
    if _COUNTS not in frozen:
        return logits
    return jnp.where(jnp.arange(logits.shape[1]) < frozen[_COUNTS][which], logits, NEVER)
