"""Turns a plan's steps into device batches.

A feed has a host half, `load(step)`, that Grain runs ahead in threads or processes, and a
device half, `finish`, that the loop dispatches just before each step.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cil_jax._data import augment, examples
from cil_jax._data import transform as views
from cil_jax._data.decoding import BrokenImage
from cil_jax._data.plans import Epochs, OnePass
from cil_jax._devices import sharding
from cil_jax._devices.sharding import SPLIT
from cil_jax._math import randomness

Batch = dict[str, Any]
Plan = Epochs | OnePass
TEST_VIEW, MIRRORED, AUGMENTED = "test", "mirrored", "augmented"


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Arrays to read in place of images: `viewed` are [rows, views, ...], `plain` [rows, ...]."""

    viewed: Mapping[str, np.ndarray]
    plain: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter({**self.viewed, **self.plain}.values())))

    @property
    def views(self) -> int:
        return next((array.shape[1] for array in self.viewed.values()), 1)


@dataclasses.dataclass(frozen=True)
class Feed:
    load: Callable[[int], Batch]  # This host's part of a batch. It can be pickled.
    resident: Mapping[str, tuple[int, Callable[[np.ndarray], np.ndarray]]]  # Row count and reader.
    finish: Callable[[Any, Batch], Batch]  # (resident arrays, loaded batch) -> batch
    source: examples.Source | None = None  # Where files are streamed from, if any are.


@dataclasses.dataclass(frozen=True)
class _TableLoader:
    plan: Plan
    part: slice
    plain: Mapping[str, np.ndarray]
    views: int

    def __call__(self, step: int) -> Batch:
        rows, view, weights = (array[self.part] for array in self.plan[step])
        return {name: array[rows] for name, array in self.plain.items()} | {
            "rows": (rows * self.views + view % self.views).astype(np.int32),
            "weights": weights.astype(np.float32),
        }


@functools.cache
def _table_program(mesh: Mesh) -> Any:
    def finish(resident: Mapping[str, Array], loaded: Batch) -> Batch:
        return loaded | {k: sharding.gather_rows(v, loaded["rows"]) for k, v in resident.items()}

    return sharding.per_device(finish, mesh, (SPLIT, SPLIT), SPLIT)


def table_feed(table: Table, plan: Plan, mesh: Mesh) -> Feed:
    flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in table.viewed.items()}
    return Feed(
        _TableLoader(plan, sharding.local_part(plan.width, mesh), table.plain, table.views),
        {name: (len(array), array.__getitem__) for name, array in flat.items()},
        _table_program(mesh),
    )


@dataclasses.dataclass(frozen=True)
class _ImageLoader:
    plan: Plan
    part: slice
    transform: views.Transform
    kind: str
    seed: int
    columns: Mapping[str, np.ndarray]  # labels, tasks, ids, file_rows and canvas_rows
    shapes: np.ndarray | None  # Of the canvases, if there are any.
    read: Callable[[int], bytes] | None  # If any image is streamed.

    def __call__(self, step: int) -> Batch:
        rows, view, weights = (array[self.part] for array in self.plan[step])
        picked = {name: column[rows] for name, column in self.columns.items()}
        draws = randomness.uniforms(self.seed, picked["ids"], view, views.DRAWS)
        batch: Batch = {name: picked[name].astype(np.int32) for name in ("labels", "tasks")}
        batch["weights"] = weights.astype(np.float32)
        if self.kind == MIRRORED:
            batch["flip"] = view % 2 == 1
        if self.kind == AUGMENTED and self.transform.flip:
            batch["flip"] = draws[:, views.FLIP] < 0.5
        if self.kind == AUGMENTED and any(self.transform.jitter):
            batch |= views.jitter_plan(self.transform, draws)
        if self.shapes is not None:
            batch["rows"] = picked["canvas_rows"].astype(np.int32)
            shapes = self.shapes[batch["rows"]].tolist()
            batch["boxes"] = np.array(list(map(self._box, shapes, draws.tolist())), np.float32)
        if self.read is not None:
            self._decode(self.read, picked["file_rows"], draws, batch)
        return batch

    def _box(self, shape: list[int], draws: list[float]) -> views.Box:
        height, width = shape
        if self.kind == AUGMENTED:
            return views.random_box(self.transform, height, width, draws)
        return views.centre_box(self.transform, height, width) if height else views.WHOLE_PICTURE

    def _decode(
        self, read: Callable[[int], bytes], files: np.ndarray, draws: np.ndarray, batch: Batch
    ) -> None:
        size, broken = self.transform.image_size, []
        pixels = np.zeros((len(files), size, size, 3), np.uint8)
        for i, (file, numbers) in enumerate(zip(files.tolist(), draws.tolist())):
            try:
                if file >= 0 and self.kind == AUGMENTED:
                    pixels[i] = views.training_view(self.transform, read(file), numbers)
                elif file >= 0 and batch["weights"][i]:
                    pixels[i] = views.centre_view(self.transform, read(file))
            except BrokenImage as error:
                batch["weights"][i] = 0
                broken.append((file, str(error)))
        batch.update(pixels=pixels, broken=broken)


@functools.cache
def _image_program(transform: views.Transform, mesh: Mesh) -> Any:
    def finish(resident: Mapping[str, Array], loaded: Batch) -> Batch:
        images = loaded["pixels"].astype(jnp.float32) if "pixels" in loaded else 0
        if "canvases" in resident:  # A streamed row gathers zeros, and a held row streams zeros.
            canvases = sharding.gather_rows(resident["canvases"], loaded["rows"])
            images = images + augment.crop(transform, canvases, loaded["boxes"])
        images = jnp.asarray(images)
        if "flip" in loaded:
            images = jnp.where(loaded["flip"][:, None, None, None], images[:, :, ::-1], images)
        if "blends" in loaded:
            images = augment.jitter(transform, images, loaded)
        passed = {name: loaded[name] for name in ("labels", "tasks", "weights")}
        return passed | {"images": augment.normalise(transform, images)}

    return sharding.per_device(finish, mesh, (SPLIT, SPLIT), SPLIT)


def image_feed(
    data: examples.Examples,
    plan: Plan,
    mesh: Mesh,
    transform: views.Transform,
    kind: str,
    seed: int,
) -> Feed:
    files = examples.file_rows(data)
    held = data[files < 0]
    source = examples.source_of(data) if len(held) < len(data) else None
    columns = {
        "labels": data.labels,
        "tasks": examples.tasks_of(data),
        "ids": examples.ids_of(data),
        "file_rows": files,
        "canvas_rows": np.where(files < 0, np.cumsum(files < 0) - 1, -1),
    }
    part = sharding.local_part(plan.width, mesh)
    shapes = examples.column(held, "shapes") if len(held) else None
    read = source.read if source else None
    canvases = (len(held), lambda rows: examples.column(held[rows], "pixels"))
    return Feed(
        _ImageLoader(plan, part, transform, kind, seed, columns, shapes, read),
        {"canvases": canvases} if len(held) else {},
        _image_program(transform, mesh),
        source,
    )


def host_batches(feed: Feed, steps: range, threads: int = 0, workers: int = 0) -> grain.IterDataset:
    """The Grain pipeline. It seeks by step, so its own position never needs saving."""
    if feed.source is None:
        threads = workers = 0  # Indices alone: the prefetching thread is enough.
    elif not threads:
        threads = max(1, min(os.cpu_count() or 1, 32) // max(workers, 1))
    dataset = grain.MapDataset.range(steps.start, steps.stop).map(feed.load)
    batches = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads * 2))
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else batches


@contextlib.contextmanager
def device_batches(
    feed: Feed, steps: range, mesh: Mesh, threads: int, workers: int
) -> Iterator[Iterator[tuple[Batch, list[tuple[int, str]]]]]:
    """Yields an iterator of (batch, broken files), transferred two steps ahead."""
    resident = {name: sharding.split_rows(*rows, mesh) for name, rows in feed.resident.items()}

    def transfer(loaded: Batch) -> tuple[Batch, Any]:
        arrays = {name: np.asarray(array) for name, array in loaded.items() if name != "broken"}
        if workers:  # Shared memory is unmapped with `loaded`, and a transfer may outlive it.
            arrays = jax.tree.map(np.copy, arrays)
        return sharding.join_local_parts(arrays, mesh), loaded.get("broken", [])

    transferred = host_batches(feed, steps, threads, workers).map(transfer)
    iterator = iter(
        grain.experimental.ThreadPrefetchIterDataset(transferred, prefetch_buffer_size=2)
    )
    try:
        # Collectives must be dispatched in one order everywhere, so not from Grain's threads.
        yield ((feed.finish(resident, loaded), broken) for loaded, broken in iterator)
    finally:
        iterator.close()
