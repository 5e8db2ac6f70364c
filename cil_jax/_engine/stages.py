"""The two kinds of work that a stage can ask of the loop. See `docs/own-method.md`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from cil_jax._data.batches import Batch, Table
from cil_jax._data.examples import Examples
from cil_jax._data.loader.image_loader import AUGMENTED, MIRRORED, TEST_VIEW
from cil_jax._engine.optimisation.recipes import Recipe
from cil_jax._engine.task import State, Task, Updates
from cil_jax._errors import require_one_of
from cil_jax._math.trees import Tree

Loss = Callable[[Tree, Tree, Tree, Batch], tuple[Array, Tree]]
Forward = Callable[[Tree, Batch], Tree]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit:
    """Gradient steps on `params`, over augmented views of `data`.

    Attributes:
        data: What to learn from.
        params: The arrays to optimise.
        loss: `loss(params, stats, frozen, batch)` runs on each device's part of a batch, and
            returns a loss for each example, [batch], and the next `stats`.
        recipe: The optimiser and its schedule.
        then: `then(params, stats)` gets the result on the host, and returns the updates.
        stats: Carried from step to step, but not optimised.
        frozen: Passed to the loss unchanged, such as a teacher.
        views: Cycle through this many fixed views of each image; 0 draws fresh ones.
        clip: If set, the bound on each element of the gradient.
        decay_norms: Whether arrays with "norm" in their path decay.
        rate_factors: What the rate is multiplied by, for some of the top-level names of `params`.
        least_batch: A smaller batch is filled to this size with rows of weight 0, so that tasks
            share a program. For a loss without batch statistics, that changes no result.
        grid: Arrays [cells]. One copy of `params` is fitted for each cell. The loss then sees
            the global batch and its cell's values in `batch.cell`, and `then` gets them stacked.
    """

    data: Examples | Table
    params: Tree
    loss: Loss
    recipe: Recipe
    then: Callable[[Tree, Tree], Updates]
    stats: Tree = dataclasses.field(default_factory=dict)
    frozen: Tree = dataclasses.field(default_factory=dict)
    views: int = 0
    clip: float = 0.0
    decay_norms: bool = True
    rate_factors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    least_batch: int = 0
    grid: Mapping[str, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extract:
    """One pass over `data`.

    Attributes:
        data: What to read.
        forward: `forward(frozen, batch)` returns arrays [batch, ...].
        frozen: Passed to `forward` unchanged.
        then: `then(outputs, data)` gets arrays [rows, ...], or [rows, views, ...] if `views` is
            set, and returns the updates. Broken files are left out of both arguments.
        kind: "test", "mirrored" (odd views are flipped) or "augmented".
        views: Of each image.
        summed: If true, `forward` returns sums over its batch, weighted by `batch.weights`, and
            `then` gets their float64 totals. They are added on the devices, at full precision.
        feeds_fit: Whether the outputs become a Fit's data, so that a dry run must count them all.
        recurs: Whether later tasks read the same files again, as they do the development images.
            An accelerator then keeps their views, if they fit.
    """

    data: Examples | Table
    forward: Forward
    frozen: Tree
    then: Callable[[Tree, Any], Updates]
    kind: str = TEST_VIEW
    views: int = 0
    summed: bool = False
    feeds_fit: bool = False
    recurs: bool = False

    def __post_init__(self) -> None:
        require_one_of("An Extract's kind", self.kind, (TEST_VIEW, MIRRORED, AUGMENTED))


Stage = Callable[[Task, State], Fit | Extract | Updates]


def named(name: str, stage: Callable[..., Fit | Extract | Updates], **arguments: object) -> Stage:
    """A stage made from a function that takes further arguments.

    Args:
        name: Distinct within a task. The text before any "#" seeds the stage's batches.
        stage: A function of `(task, state, **arguments)`.
        **arguments: Bound to it.
    """
    bound = functools.partial(stage, **arguments)
    bound.__name__ = name  # type: ignore[attr-defined]
    return bound
