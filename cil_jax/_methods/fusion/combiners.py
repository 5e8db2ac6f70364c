"""The paper's combiner and the logits-only one: z = z0 + delta . inputs, and their loss."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._data.feeds import Batch
from cil_jax._math.heads import RADIUS, project
from cil_jax._math.losses import cross_entropy, routing
from cil_jax._methods.fusion import rules


def layout_of(
    tasks: list[np.ndarray], dim: int | None, pooling: str, taught: np.ndarray | None = None
) -> dict[str, Any]:
    """Which task each row and column of delta belongs to. Without `dim`, columns are slots.

    Rows of classes outside `taught` stay at zero: with no example, they could only be pushed down.
    """
    slot_class = np.concatenate(tasks)
    slot_task = rules.slot_tasks(tasks)
    return {
        "slot_task": slot_task,
        "input_task": np.repeat(np.arange(len(tasks), dtype=np.int32), dim) if dim else slot_task,
        "taught": np.isin(slot_class, slot_class if taught is None else taught),
        "pooling": rules.pooling_of(tasks, pooling),
    }


def free_entries(layout: Mapping[str, Any]) -> Any:
    """False on delta's diagonal blocks, which are held at zero."""
    return (layout["slot_task"][:, None] != layout["input_task"]) & layout["taught"][:, None]


def first_delta(layout: Mapping[str, Any], combiner: str, rng: np.random.Generator) -> np.ndarray:
    free = free_entries(layout)
    spread = free.shape[1] ** -0.5 if combiner == "transfer" else 0
    return (rng.uniform(-spread, spread, free.shape) * free).astype(np.float32)


def fused(
    delta: Array, layout: Mapping[str, Any], batch: Batch, later: Array | float = 1.0
) -> Array:
    """Logits [batch, slots], with the non-base branches' scores multiplied by `later`."""
    logits = batch["logits"] * jnp.where(layout["slot_task"] > 0, later, 1)
    if "features" not in batch:
        return logits + project(logits / RADIUS, delta)
    return logits + project(
        batch["features"] * jnp.where(layout["input_task"] > 0, later, 1), delta
    )


def loss(sizes: tuple[int, ...], params: Any, stats: Any, layout: Any, batch: Batch) -> Any:
    """(1 - alpha) cross-entropy + alpha routing, with beta scaling for the base's examples."""
    alpha, beta = batch["cell"]["alpha"], batch["cell"]["beta"]
    later = jnp.where(batch["tasks"] == 0, beta, 1)[:, None]
    logits = fused(params["delta"] * free_entries(layout), layout, batch, later)
    classes = cross_entropy(rules.pool_slots(layout["pooling"], logits), batch["labels"])
    tasks = routing(logits, sizes, batch["tasks"], batch["weights"])
    return (1 - alpha) * classes + alpha * tasks, stats


def as_rule(delta: np.ndarray, combiner: str, plain: rules.Rule) -> rules.Rule:
    if combiner == "logits":
        return {name: values + delta @ values / RADIUS for name, values in plain.items()}
    return plain | {"weight": plain["weight"] + delta}
