"""What turns a plan's steps into batches, and the feed of a Table.

A feed has a host half, `load`, that Grain runs ahead in threads or processes, and a device half,
`finish`, that is compiled into the step and also gets the step's rows of the resident arrays.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from cil_jax._data.batches import Batch, Table
from cil_jax._data.examples import Source
from cil_jax._data.plans import Plan
from cil_jax._devices import sharding

Loaded = Any  # A record of arrays [batch, ...]. Its `rows` index the resident arrays, if any.
Broken = list[tuple[int, str]]  # Rows of a catalog, and why each can't be decoded.
Finish = Callable[[Mapping[str, Array], Loaded], Batch]  # For one device. Compares by value.


class Resident(NamedTuple):
    """An array that is dealt over the devices for a whole stage."""

    rows: int
    read: Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Feed:
    load: Callable[[int], tuple[Loaded, Broken]]  # This host's part of a step. It can be pickled.
    resident: Mapping[str, Resident]
    finish_at: Callable[[int], Finish]  # A step's device half.
    source: Source | None = None  # Where files are streamed from, if any are.
    placed: Callable[[], None] = lambda: None

    @property
    def row_bytes(self) -> int:
        """Of one example in the resident arrays."""
        return sum(array.read(np.arange(1)).nbytes for array in self.resident.values())

    def place(self, mesh: Mesh) -> dict[str, Array]:
        """Puts the resident arrays on the devices. Every process calls it, before any `load`."""
        arrays = {name: sharding.split_rows(*array, mesh) for name, array in self.resident.items()}
        self.placed()
        return arrays


class _TableRows(NamedTuple):
    rows: np.ndarray  # Of the viewed columns, with their views laid end to end.
    columns: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _TableLoader:
    plan: Plan
    part: slice
    plain: Mapping[str, np.ndarray]
    views: int

    def __call__(self, step: int) -> tuple[_TableRows, Broken]:
        draw = self.plan[step].part(self.part)
        columns = {name: array[draw.rows] for name, array in self.plain.items()}
        rows = draw.rows * self.views + draw.views % self.views
        weights = draw.weights.astype(np.float32)
        return _TableRows(rows.astype(np.int32), columns | {"weights": weights}), []


def _finish_table(gathered: Mapping[str, Array], loaded: Loaded) -> Batch:
    return Batch(loaded.columns | gathered)


def table_feed(table: Table, plan: Plan, mesh: Mesh) -> Feed:
    flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in table.viewed.items()}
    return Feed(
        _TableLoader(plan, sharding.local_part(plan.width, mesh), table.plain, table.views),
        {name: Resident(len(array), array.__getitem__) for name, array in flat.items()},
        lambda step: _finish_table,
    )
