"""The records that describe a method. See `docs/own-method.md`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from cil_jax._backbones.resnet import Network
from cil_jax._data import memory
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import TEST_VIEW, Batch, Table
from cil_jax._math import randomness, recipes

State = Mapping[str, Any]  # Named entries, each a host array or nested dicts of them.
Updates = dict[str, Any]  # Entries to set; None removes one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit:
    """Gradient steps on `params`, over augmented views of `data`.

    `loss(params, stats, frozen, batch)` runs on each device's part of a batch, and returns a
    loss for each example and the next `stats`. `then(params, stats)` returns the updates.

    With a `grid` of arrays [cells], one copy of `params` is fitted for each cell. The loss then
    sees the global batch and its cell's values in `batch["cell"]`, and `then` gets them stacked.
    """

    data: Examples | Table
    params: Any
    loss: Callable[[Any, Any, Any, Batch], tuple[Array, Any]]
    recipe: recipes.Recipe
    then: Callable[[Any, Any], Updates]
    stats: Any = dataclasses.field(default_factory=dict)  # Carried along, but not optimised.
    frozen: Any = dataclasses.field(default_factory=dict)
    views: int = 0  # Cycle through this many stored views of each image; 0 draws fresh ones.
    clip: float = 0.0
    decay_norms: bool = True
    grid: Mapping[str, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extract:
    """One pass of `forward(frozen, batch)`, which returns arrays [batch, ...], over `data`.

    `then(outputs, data)` gets them as [rows, ...], or as [rows, views, ...] if `views` is set,
    and returns the updates. Broken files are left out of both arguments.
    """

    data: Examples | Table
    forward: Callable[[Any, Batch], Any]
    frozen: Any
    then: Callable[[Any, Any], Updates]
    kind: str = TEST_VIEW  # "test", "mirrored" (odd views are flipped) or "augmented"
    views: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What a stage may know about the task at hand. The test split is not part of it."""

    index: int
    config: ConfigDict
    network: Network
    tasks: Sequence[np.ndarray]  # The labels that each task so far brought images of.
    _planned_classes: int
    _read_train: Callable[[int], Examples]
    _read_dev: Callable[[], Examples]
    _first_readable: int = 0  # The training files of earlier tasks are gone.

    @property
    def seen_classes(self) -> int:
        """Labels below this are known once the task is learned."""
        return max(int(labels.max()) for labels in self.tasks) + 1

    @property
    def old_classes(self) -> int:
        return max((int(labels.max()) + 1 for labels in self.tasks[:-1]), default=0)

    @property
    def train(self) -> Examples:
        return self._read_train(self.index)

    @property
    def dev(self) -> Examples:
        """The development images of all classes seen."""
        return self._read_dev()

    @property
    def recipe(self) -> recipes.Recipe:
        return recipes.recipe_of(self.config.incremental if self.index else self.config.base)

    def rng(self, purpose: str) -> np.random.Generator:
        return randomness.generator(self.config.seed, self.index, purpose)

    def exemplars(self, state: State) -> Examples:
        """Everything that `remember` has kept, up to this task."""
        return memory.recall(state, self.index)

    def remember(self, state: State, ranked: Examples | None = None) -> Updates:
        """Keeps each class's first images in `ranked`, by default a random order of `train`."""
        if ranked is None:
            ranked = memory.shuffled(self.train, self.config.seed)
        quota = memory.quota(self.config, self.seen_classes)
        return memory.remember(state, self.index, ranked, quota, self.config)


Stage = Callable[[Task, State], Fit | Extract | Updates]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A class-incremental method, as pure functions.

    `stages(task)` lists functions of (task, state) with distinct names. Each returns a Fit, an
    Extract, or its updates directly. `scores(network, model(state), images)` gives logits
    [batch, seen classes] for each variant, and serves evaluation, prediction and export.
    """

    stages: Callable[[Task], Sequence[Stage]]
    scores: Callable[[Network, Any, Array], Mapping[str, Array]]
    variants: tuple[str, ...] = ("cnn",)
    model: Callable[[State], Any] = lambda state: state["model"]
    uses_dev: bool = False
    _narrowed: Callable[[Any, str], Any] = lambda model, variant: model  # What one variant needs.


def named(name: str, stage: Callable[..., Any], **arguments: Any) -> Stage:
    """A stage made from a function that takes further arguments."""
    bound = functools.partial(stage, **arguments)
    bound.__name__ = name  # type: ignore[attr-defined]
    return bound
