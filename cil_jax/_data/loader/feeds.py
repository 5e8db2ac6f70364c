"""What turns a sampler's steps into batches, and the feed of a Table.

A feed has a host half, `load`, that Grain runs ahead in threads or processes, and a device half,
`transform`, that is compiled into the step and also gets the step's rows of the resident arrays.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cil_jax._data.batches import Batch, Pieces, Table
from cil_jax._data.examples import Source
from cil_jax._data.loader.samplers import Sampler
from cil_jax._devices import sharding
from cil_jax._devices.pools import Resident, block_of

HostBatch = Any  # A record of arrays [batch, ...]. Its `rows` index the resident arrays, if any.
Broken = list[tuple[int, str]]  # Rows of a catalog, and why each can't be decoded.
Reports = Sequence[tuple[int, str | bytes]]  # Those, and the fingerprints of whole files.
# It runs on each device, and compares by value.
DeviceTransform = Callable[[Mapping[str, Array], HostBatch], Batch]


@dataclasses.dataclass(frozen=True)
class Feed:
    load: Callable[[int], tuple[HostBatch, Reports]]  # This host's part of a step; picklable.
    resident: Mapping[str, Resident]
    transform_at: Callable[[int], DeviceTransform]  # A step's device half.
    source: Source | None = None  # Where files are streamed from, if any are.
    placed: Callable[[], None] = lambda: None  # To call once the resident arrays are in place.

    @property
    def row_bytes(self) -> int:
        """Of one example in the resident arrays."""
        return sum(each.row_bytes * each.index.shape[1] for each in self.resident.values())


class _TableRows(NamedTuple):
    rows: np.ndarray  # Of the viewed columns, with their views laid end to end.
    columns: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _TableLoader:
    sampler: Sampler
    part: slice
    plain: Mapping[str, np.ndarray]
    views: int

    def __call__(self, step: int) -> tuple[_TableRows, Broken]:
        indices = self.sampler[step].part(self.part)
        columns = {name: array[indices.rows] for name, array in self.plain.items()}
        rows = indices.rows * self.views + indices.views % self.views
        weights = indices.weights.astype(np.float32)
        return _TableRows(rows.astype(np.int32), columns | {"weights": weights}), []


@dataclasses.dataclass(frozen=True)
class _TableTransform:
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # Of one example in each viewed column.

    def __call__(self, gathered: Mapping[str, Array], loaded: HostBatch) -> Batch:
        viewed = {name: gathered[name].reshape(-1, *shape) for name, shape in self.shapes}
        return Batch(loaded.columns | viewed)


def _resident(name: str, column: np.ndarray | Pieces, planned_rows: int) -> Resident:
    rows, views, *shape = column.shape
    lasts = isinstance(column, Pieces)
    if not isinstance(column, Pieces):
        column = Pieces(
            name=f"column {name}",
            arrays=[np.ascontiguousarray(column, jax.dtypes.canonicalize_dtype(column.dtype))],
            width=math.prod(shape),
            index=np.arange(rows * views).reshape(rows, views, 1),
            planned=planned_rows * views,
        )
    return Resident(
        pool=column.name,
        contents="the stored scores" if lasts else "the rows of a table",
        blocks=[block_of(array, column.width) for array in column.arrays],
        index=column.index.reshape(rows * views, -1),
        width=column.width,
        dtype=np.dtype(jax.dtypes.canonicalize_dtype(column.arrays[0].dtype)),
        planned=column.planned,
        lasts=lasts,
    )


def table_feed(table: Table, sampler: Sampler, mesh: Mesh) -> Feed:
    transform = _TableTransform(tuple((name, x.shape[2:]) for name, x in table.viewed.items()))
    return Feed(
        _TableLoader(
            sampler, sharding.local_part(sampler.batch_size, mesh), table.plain, table.views
        ),
        {name: _resident(name, x, table.planned_rows) for name, x in table.viewed.items()},
        lambda step: transform,
    )
