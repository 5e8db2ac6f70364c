"""The paper's combiner and the logits-only one: z = z0 + delta . inputs, and their loss."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import NEVER, Batch, Tree, cross_entropy, heads, largest, padded
from cil_jax._methods.fusion import rules


class Layout(NamedTuple):
    """Which task each row and column of delta belongs to."""

    slot_task: np.ndarray
    input_task: np.ndarray
    taught: np.ndarray  # Other rows stay at zero: with no example, they could only be pushed down.
    pooling: rules.Pooling
    real_tasks: np.int32 | None = None  # If later tasks' rows and columns are there as padding.

    @property
    def free(self) -> np.ndarray:
        """False on delta's diagonal blocks, which are held at zero."""
        return (self.slot_task[:, None] != self.input_task) & self.taught[:, None]


def layout_of(
    tasks: Sequence[np.ndarray], dim: int | None, pooling: str, taught: np.ndarray | None = None
) -> Layout:
    """Without `dim`, the columns are slots. `taught` are labels, by default all."""
    slot_class = np.concatenate(tasks)
    slot_task = rules.slot_tasks(tasks)
    return Layout(
        slot_task=slot_task,
        input_task=np.repeat(np.arange(len(tasks), dtype=np.int32), dim) if dim else slot_task,
        taught=np.isin(slot_class, slot_class if taught is None else taught),
        pooling=rules.pooling_of(tasks, pooling),
    )


def padded_layout(layout: Layout, tasks: Sequence[np.ndarray], dim: int | None) -> Layout:
    """With the rows and columns of all these `tasks`, of which the layout's are the first."""
    whole = layout_of(tasks, dim, "max")
    return whole._replace(
        taught=padded(layout.taught, len(whole.taught)),
        pooling=layout.pooling,
        real_tasks=np.int32(layout.slot_task[-1] + 1),
    )


def first_delta(layout: Layout, combiner: str, rng: np.random.Generator) -> np.ndarray:
    free = layout.free
    spread = free.shape[1] ** -0.5 if combiner == "transfer" else 0
    return (rng.uniform(-spread, spread, free.shape) * free).astype(np.float32)


def fused(delta: Array, layout: Layout, batch: Batch, later: Array | float = 1.0) -> Array:
    """Logits [batch, slots], with the non-base branches' scores multiplied by `later`."""
    logits = batch["logits"] * jnp.where(layout.slot_task > 0, later, 1)
    inputs = logits / heads.RADIUS
    if "features" in batch:
        inputs = batch["features"] * jnp.where(layout.input_task > 0, later, 1)
    logits += heads.project(inputs, delta)
    if layout.real_tasks is None:
        return logits
    return jnp.where(layout.slot_task < layout.real_tasks, logits, NEVER)


def routing(
    logits: Array,
    sizes: Sequence[int],
    tasks: Array,
    weights: Array,
    real_tasks: np.int32 | None = None,
) -> Array:
    """The task-routing loss.

    With r_d the maximum of `logits` [batch, sum(sizes)] over task d's rows, this is the
    cross-entropy of r against `tasks` [batch], scaled so that its mean under `weights` is the
    sum of the per-task means divided by len(sizes), or by `real_tasks` if the rest are padding.
    The batch must be the global one.
    """
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    best = jnp.stack([largest(logits[:, start:end]) for start, end in edges], 1)
    counts = weights @ jax.nn.one_hot(tasks, len(sizes))
    shares = len(sizes) if real_tasks is None else real_tasks
    balance = weights.sum() / (shares * jnp.maximum(counts[tasks], 1e-12))
    return jnp.where(weights > 0, balance, 0) * cross_entropy(best, tasks)


@jax.custom_jvp
def _learning_only(delta: Array, free: Array | np.ndarray) -> Array:
    """The other entries start at zero and get no gradient, which saves masking a copy of delta."""
    return delta


@_learning_only.defjvp
def _masked_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Tree:
    delta, free = primals
    return delta, tangents[0] * free


def loss(
    sizes: tuple[int, ...],
    smoothing: float,
    params: Tree,
    stats: Tree,
    layout: Layout,
    batch: Batch,
) -> tuple[Array, Tree]:
    """(1 - alpha) cross-entropy + alpha routing, with beta scaling for the base's examples."""
    alpha = batch.cell["alpha"]
    later = jnp.where(batch.tasks == 0, batch.cell["beta"], 1)[:, None]
    logits = fused(_learning_only(params["delta"], layout.free), layout, batch, later)
    classes = cross_entropy(rules.pool_slots(layout.pooling, logits), batch.labels, smoothing)
    tasks = routing(logits, sizes, batch.tasks, batch.weights, layout.real_tasks)
    return (1 - alpha) * classes + alpha * tasks, stats


def as_rule(delta: np.ndarray, combiner: str, plain: rules.Rule) -> rules.Rule:
    if combiner == "logits":
        return {name: values + delta @ values / heads.RADIUS for name, values in plain.items()}
    return plain | {"weight": plain["weight"] + delta}
