"""What a loss or a forward pass is given, and the arrays that can stand in for images."""

import dataclasses
from collections.abc import Mapping, Sequence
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
    def rows(self) -> Array:
        """Int32 [batch]: each image's row in the stage's `data`."""
        return self["rows"]

    @property
    def views(self) -> Array:
        """Int32 [batch]: which view of each image this is."""
        return self["views"]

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


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Pieces:
    """A Table's column [rows, views, pieces * width], joined on the devices from stored arrays.

    The arrays stay there from stage to stage, so each is uploaded once. They must never change.

    Attributes:
        name: Columns of one name share their room on the devices.
        arrays: Of one type, such as entries of the state. Each is cut into pieces of `width`.
        width: The values in a piece.
        index: [rows, views, pieces]: numbers among all the arrays' pieces, or -1 for zeros.
        planned: About how many pieces the run's largest such column will have.
    """

    name: str
    arrays: Sequence[np.ndarray]
    width: int
    index: np.ndarray
    planned: int = 0

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.index.shape[:2], self.index.shape[2] * self.width


jax.tree_util.register_dataclass(Pieces, ["arrays", "index"], ["name", "width", "planned"])


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Arrays for a Fit or an Extract to read in place of images.

    Attributes:
        viewed: Columns [rows, views, ...], kept on the devices. Epochs cycle through the views.
        plain: Small columns [rows, ...], such as "labels".
        planned_rows: The most rows in a later task, for `run.static_shapes` to leave room for.
    """

    viewed: Mapping[str, np.ndarray | Pieces]
    plain: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    planned_rows: int = 0

    def __len__(self) -> int:
        return len(next(iter(self.viewed.values() or self.plain.values())))

    @property
    def views(self) -> int:
        return next((array.shape[1] for array in self.viewed.values()), 1)
