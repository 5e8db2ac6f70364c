"""What a stage may know about the task at hand."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cil_jax._data import memory
from cil_jax._data.examples import Examples
from cil_jax._data.images.transform import Transform
from cil_jax._engine.optimisation.recipes import Recipe
from cil_jax._math import randomness
from cil_jax._math.trees import Tree
from cil_jax._models.interface import Branching, Variables

State = Mapping[str, Tree]  # Named entries, each a host array or nested dicts of them.
Updates = dict[str, Tree]  # Entries to set; None removes one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What a stage may know about the task at hand. The test split is not part of it.

    Attributes:
        index: 0 for the base, then 1, 2...
        tasks: The labels that each task so far brought images of.
        planned_classes: The classes of all the tasks that the command will learn.
        planned_tasks: The labels of each of those tasks, the ones so far included.
        static_shapes: Whether to pad arrays to the run's end, so that all tasks share programs.
            It stays the same through a task, wherever that resumes.
        first_readable: The first task whose training images are there; above 0 after `add`.
        network: The backbone.
        recipe: The config's `base` section for the base, and `incremental` later.
        options: An instance of the method's `options`, with the config's values.
        seed: The config's.
        freeze_trunk: `base.freeze_trunk`, which holds for every task.
        views: `incremental.views`, or 1 if nothing is random in a training view.
        cache_bytes: `run.trunk_cache_bytes`.
        config: Every key, for what the above leave out.
    """

    index: int
    tasks: Sequence[np.ndarray]
    planned_classes: int
    planned_tasks: Sequence[np.ndarray]
    static_shapes: bool
    first_readable: int
    network: Branching
    recipe: Recipe
    options: Any
    seed: int
    freeze_trunk: bool
    views: int
    cache_bytes: int
    config: ConfigDict
    _transform: Transform
    _memory: memory.Memory
    _read_train: Callable[[int], Examples]
    _read_dev: Callable[[], Examples]
    _read_pretrained: Callable[[], Variables] | None
    _read_digests: Callable[[Examples], np.ndarray]

    @property
    def seen_classes(self) -> int:
        """Labels below this are known once the task is learned."""
        return max(int(labels.max()) for labels in self.tasks) + 1

    @property
    def old_classes(self) -> int:
        """Labels below this were known before the task."""
        return max((int(labels.max()) + 1 for labels in self.tasks[:-1]), default=0)

    @property
    def padded_tasks(self) -> Sequence[np.ndarray]:
        """The tasks to shape arrays for: the planned ones under `static_shapes`, or `tasks`."""
        return self.planned_tasks if self.static_shapes else self.tasks

    @property
    def padded_classes(self) -> int:
        """The classes of `padded_tasks`."""
        return max(int(labels.max()) for labels in self.padded_tasks) + 1

    @property
    def train(self) -> Examples:
        """This task's training images."""
        return self._read_train(self.index)

    @property
    def dev(self) -> Examples:
        """The development images of all classes seen."""
        return self._read_dev()

    @property
    def quota(self) -> int:
        """How many exemplars a class may keep after this task."""
        return self._memory.quota(self.seen_classes)

    @property
    def image_size(self) -> int:
        """The side of a training view."""
        return self._transform.image_size

    @property
    def flips(self) -> bool:
        """Whether a mirror image shows the same class."""
        return self._transform.flip

    def repeated_views(self, examples: int) -> int:
        """A Fit's `views` for so many examples: `views`, or 0 if no epoch would see one again."""
        return self.views if self.views < self.recipe.scaled_to(examples).epochs else 0

    def train_of(self, index: int) -> Examples:
        """The training images of task `index`, from `first_readable` to this one."""
        if index > self.index:
            raise IndexError(f"Task {self.index} can't read the images of task {index}")
        return self._read_train(index)

    def digests(self, data: Examples) -> np.ndarray:
        """Uint8 [images, 16], of the files of some of `train`; zeros for an unreadable one."""
        return self._read_digests(data)

    def rng(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend only on the seed, the task and `purpose`."""
        return randomness.generator(self.seed, self.index, purpose)

    def initial_variables(self) -> Variables:
        """The network's variables from `model.pretrained`, or else fresh ones."""
        if self._read_pretrained:
            return self._read_pretrained()
        return self.network.init(self.rng("backbone"))

    def exemplars(self, state: State, shelf: str = memory.EXEMPLARS) -> Examples:
        """Everything that `remember` has kept on a shelf, up to this task."""
        return memory.recall(state, self.index, shelf)

    def remember(
        self,
        state: State,
        ranked: Examples | None = None,
        count: int | None = None,
        shelf: str = memory.EXEMPLARS,
    ) -> Updates:
        """Keeps some of this task's images. Under `memory.total`, earlier tasks' shrink to match.

        Args:
            state: The stage's.
            ranked: The candidates, best first. By default, `train` in a random order.
            count: For each class, with those that earlier tasks kept of it; `quota` by default.
            shelf: The entries' folder, for a method with more than one memory.

        Returns:
            The updates that store them.
        """
        ranked = self.train.shuffled(self.seed) if ranked is None else ranked
        count = self.quota if count is None else count
        block = memory.block_of(ranked, count, self._transform)
        return memory.shelve(state, shelf, self.index, block, count, self._memory.total > 0)
