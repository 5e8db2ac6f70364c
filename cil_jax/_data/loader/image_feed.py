"""The feed of images, which may be streamed from files, held on the devices, or both."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cil_jax._data import examples
from cil_jax._data.batches import Batch
from cil_jax._data.examples import Examples
from cil_jax._data.images import augment, trivial_augment
from cil_jax._data.images.transform import Transform
from cil_jax._data.loader import resident_images
from cil_jax._data.loader.feeds import Feed
from cil_jax._data.loader.image_loader import AUGMENTED, ImageLoader, LoadedImages, Viewing
from cil_jax._data.loader.resident_images import HeldFiles
from cil_jax._data.loader.samplers import Sampler
from cil_jax._devices import sharding
from cil_jax._models.cpu import native
from cil_jax._models.cpu import ops as cpu_ops

CANVASES = "canvases"
FILES = "files"


@dataclasses.dataclass(frozen=True)
class _ImageTransform:
    transform: Transform
    size: int
    pads: bool  # Whether a box may leave its canvas.
    cpu_kernels: bool

    def __call__(self, gathered: Mapping[str, Array], loaded: LoadedImages) -> Batch:
        canvases = [] if loaded.canvases is None else [jnp.asarray(loaded.canvases)]
        for flat in gathered.values():
            side = math.isqrt(flat.shape[1] // 3)
            canvases.append(flat.reshape(-1, side, side, 3))
        parts = [] if loaded.pixels is None else [jnp.asarray(loaded.pixels, jnp.float32)]
        if loaded.boxes is not None:
            canvas = functools.reduce(jnp.add, canvases)
            crop = cpu_ops.crop if self.cpu_kernels and native.available("crop") else augment.crop
            parts.append(crop(canvas, jnp.asarray(loaded.boxes), self.size, self.pads))
        images = functools.reduce(jnp.add, parts)
        if loaded.flip is not None:
            images = jnp.where(loaded.flip[:, None, None, None], images[:, :, ::-1], images)
        if loaded.jitter is not None:
            images = augment.jitter(self.transform, images, loaded.jitter)
        if loaded.trivial is not None:
            images = trivial_augment.apply(images, loaded.trivial)
        images = augment.normalise(self.transform, images)
        if loaded.erased is not None:
            images = augment.erase(images, loaded.erased)
        return Batch(
            images=images,
            labels=loaded.labels,
            tasks=loaded.tasks,
            weights=loaded.weights,
            rows=loaded.sampled[:, 0],
            views=loaded.sampled[:, 1],
        )


def image_feed(
    data: Examples,
    sampler: Sampler,
    mesh: Mesh,
    viewing: Viewing,
    files: HeldFiles | None = None,
    planned: Mapping[int, int] | None = None,
    cpu_kernels: bool = False,
) -> Feed:
    """With `files`, the files are held too. `planned` counts the images in memory, by side."""
    transform = viewing.transform
    file_rows = examples.file_rows(data)
    in_memory = file_rows < 0
    shapes = np.zeros((len(data), 2), np.int32)
    resident = {FILES: files.resident(file_rows)} if files else {}
    if in_memory.any():
        shapes[in_memory] = examples.column(data[in_memory], "shapes")
        resident[CANVASES] = resident_images.in_memory(data, planned or {})
    source = None if files or in_memory.all() else examples.source_of(data)
    loader = ImageLoader(
        sampler=sampler,
        part=sharding.local_part(sampler.batch_size, mesh),
        viewing=viewing,
        labels=data.labels.astype(np.int32),
        tasks=data.tasks.astype(np.int32),
        ids=data.ids,
        file_rows=file_rows if source else np.full(len(data), -1),
        canvas_rows=np.where(in_memory | bool(files), np.arange(len(data)), -1).astype(np.int32),
        shapes=shapes,
        read=source.read if source else None,
        known_whole=source is not None and source.catalog.known_whole,
        holds=bool(resident),
        fingerprinted=source.fingerprints.wanted if source and source.fingerprints else None,
    )

    def note_shapes() -> None:
        if files:
            shapes[~in_memory] = files.shapes_of(file_rows[~in_memory])

    pads = viewing.kind == AUGMENTED and transform.augment == "pad_crop"
    return Feed(
        loader,
        resident,
        lambda step: _ImageTransform(transform, viewing.size_at(step), pads, cpu_kernels),
        source,
        note_shapes,
    )
