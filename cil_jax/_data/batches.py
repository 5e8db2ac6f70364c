"""What a loss or a forward pass is given, and the arrays that can stand in for images."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array


class Batch(dict[str, Any]):
    """One device's part of a batch, as a dict. A Table's columns appear under their names."""

    @property
    def images(self) -> Array:
        """Normalised float32 [batch, size, size, 3]."""
        return self["images"]

    @property
    def labels(self) -> Array:
        """Int32 [batch]."""
        return self["labels"]

    @property
    def tasks(self) -> Array:
        """Int32 [batch]: the task that each image came with."""
        return self["tasks"]

    @property
    def weights(self) -> Array:
        """Float32 [batch]: 0 for padding and for broken files."""
        return self["weights"]

    @property
    def key(self) -> Array:
        """In a loss, the data of this step's JAX key, the same on every device."""
        return self["key"]

    @property
    def cell(self) -> Mapping[str, Array]:
        """In a loss with a grid, this cell's values."""
        return self["cell"]


jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ([batch[name] for name in sorted(batch)], tuple(sorted(batch))),
    lambda names, values: Batch(zip(names, values)),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Arrays for a Fit or an Extract to read in place of images.

    Attributes:
        viewed: Columns [rows, views, ...], kept on the devices. Epochs cycle through the views.
        plain: Small columns [rows, ...], such as "labels".
    """

    viewed: Mapping[str, np.ndarray]
    plain: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter({**self.viewed, **self.plain}.values())))

    @property
    def views(self) -> int:
        return next((array.shape[1] for array in self.viewed.values()), 1)
