"""Which rows and views make up each step's global batch. A pure function of the step."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from cil_jax._math import randomness


class BatchIndices(NamedTuple):
    """One step's examples, each array [batch]."""

    rows: np.ndarray
    views: np.ndarray
    weights: np.ndarray

    def part(self, part: slice) -> "BatchIndices":
        return BatchIndices(self.rows[part], self.views[part], self.weights[part])


@functools.lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return randomness.generator(seed, epoch).permutation(count)


@dataclasses.dataclass(frozen=True)
class Epochs:
    """Shuffled passes. Weights sum to 1 in a full batch, and to its share in a short one."""

    count: int
    recipe_batch: int  # The distinct examples in a step. `batch_size` counts copies and padding.
    epochs: int
    seed: int
    views: int  # Epoch e shows view e % views; with 0, every epoch has its own.
    devices: int
    least_batch: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.count / self.recipe_batch)

    @property
    def _copies(self) -> int:
        """Whole copies of a batch that the devices don't divide leave its statistics the same."""
        return (
            1
            if self.least_batch
            else math.lcm(self.recipe_batch, self.devices) // self.recipe_batch
        )

    @property
    def batch_size(self) -> int:
        filled = max(self._copies * self.recipe_batch, self.least_batch)
        return filled + -filled % self.devices

    def __len__(self) -> int:
        return self.epochs * self.steps_per_epoch

    def __getitem__(self, step: int) -> BatchIndices:
        epoch, batch = divmod(step, self.steps_per_epoch)
        positions = batch * self.recipe_batch + np.arange(self.batch_size) % self.recipe_batch
        # A short batch is filled with real images at weight 0, so BatchNorm needs no mask.
        rows = _shuffled(self.seed, epoch, self.count)[positions % self.count]
        full = min(self.recipe_batch, self.count) * self._copies
        real = (positions < self.count) & (
            np.arange(self.batch_size) < self._copies * self.recipe_batch
        )
        view = epoch % self.views if self.views else epoch
        return BatchIndices(rows, np.full(self.batch_size, view), real / full)


@dataclasses.dataclass(frozen=True)
class OnePass:
    """Every view of every row once, in order, padded at weight 0."""

    count: int
    batch_size: int
    views: int
    done: int = 0  # Views that were read before the pass was interrupted. They get weight 0 too.

    def __len__(self) -> int:
        return math.ceil(self.count * self.views / self.batch_size)

    def __getitem__(self, step: int) -> BatchIndices:
        positions = step * self.batch_size + np.arange(self.batch_size)
        rows, views = np.divmod(positions, self.views)
        wanted = (rows < self.count) & (positions >= self.done)
        return BatchIndices(np.minimum(rows, self.count - 1), views, wanted.astype(float))


Sampler = Epochs | OnePass
