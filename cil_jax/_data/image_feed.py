"""The feed of images, which may be streamed from files, held on the devices, or both."""

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cil_jax._data import augment, examples, trivial_augment
from cil_jax._data.batches import Batch
from cil_jax._data.examples import Examples, Source
from cil_jax._data.feeds import Feed, Resident
from cil_jax._data.image_loader import AUGMENTED, ImageLoader, LoadedImages, Viewing
from cil_jax._data.plans import Plan
from cil_jax._data.transform import (
    Transform,
)
from cil_jax._devices import sharding, stopping

_CANVASES = "canvases"
_DECODED_AT_ONCE = 2048


@dataclasses.dataclass(frozen=True)
class _Finish:
    transform: Transform
    size: int
    pads: bool  # Whether a box may leave its canvas.

    def __call__(self, gathered: Mapping[str, Array], loaded: LoadedImages) -> Batch:
        canvases = [] if loaded.canvases is None else [jnp.asarray(loaded.canvases)]
        canvases += gathered.values()
        parts = [] if loaded.pixels is None else [jnp.asarray(loaded.pixels, jnp.float32)]
        if loaded.boxes is not None:
            canvas = functools.reduce(jnp.add, canvases)
            parts.append(augment.crop(canvas, jnp.asarray(loaded.boxes), self.size, self.pads))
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
            images=images, labels=loaded.labels, tasks=loaded.tasks, weights=loaded.weights
        )


class _Holding:
    """Puts files on the devices as canvases. Each host decodes only its own devices' part."""

    def __init__(self, data: Examples, transform: Transform, shapes: np.ndarray) -> None:
        source = examples.source_of(data)
        assert source
        self._source = source
        self._data = data
        self._transform = transform
        self._shapes = shapes  # Filled in here, for the loader.

    def read(self, rows: np.ndarray) -> np.ndarray:
        quiet = Source(self._source.catalog, max_broken=1.0, warns=False)
        pixels = examples.blank(len(rows), self._transform, for_training=True).pixels
        self._shapes[rows] = 1
        for start in range(0, len(rows), _DECODED_AT_ONCE):
            if stopping.asked():  # The loop then stops before its first step.
                break
            part = slice(start, start + _DECODED_AT_ONCE)
            data = dataclasses.replace(self._data[rows[part]], _source=quiet)
            decoded = examples.decoded(data, self._transform, for_training=True)
            self._shapes[rows[part]] = np.where(decoded.readable[:, None], decoded.shapes, 0)
            pixels[part] = decoded.pixels
        return pixels

    def share_shapes(self) -> None:
        self._shapes[:] = sharding.from_each_process(self._shapes).max(0)
        broken = np.flatnonzero(self._shapes[:, 0] == 0)
        self._shapes[broken] = -1
        # Every process meets these again, so that all name them, and stop together if they must.
        examples.decoded(self._data[broken], self._transform, for_training=True)


def image_feed(data: Examples, plan: Plan, mesh: Mesh, viewing: Viewing, room: int = 0) -> Feed:
    """Files that become canvases are held too, if all of them fit in `room` bytes."""
    transform = viewing.transform
    files = examples.file_rows(data)
    held = data[files < 0]
    shapes = np.zeros((len(data), 2), np.int32)
    if len(held):
        shapes[files < 0] = examples.column(held, "shapes")
    canvases = Resident(len(held), lambda rows: examples.column(held[rows], "pixels"))
    fits = len(data) * 3 * transform.canvas_side**2 <= room
    holding = None
    if viewing.from_canvases and fits and len(held) < len(data):
        holding = _Holding(data, transform, shapes)
        canvases = Resident(len(data), holding.read)
        files = np.full(len(data), -1)
    source = examples.source_of(data) if canvases.rows < len(data) else None
    loader = ImageLoader(
        plan=plan,
        part=sharding.local_part(plan.width, mesh),
        viewing=viewing,
        labels=data.labels.astype(np.int32),
        tasks=data.tasks.astype(np.int32),
        ids=data.ids,
        file_rows=files,
        canvas_rows=np.where(files < 0, np.cumsum(files < 0) - 1, -1).astype(np.int32),
        shapes=shapes,
        read=source.read if source else None,
        known_whole=source is not None and source.catalog.known_whole,
        holds=canvases.rows > 0,
    )
    pads = viewing.kind == AUGMENTED and transform.augment == "pad_crop"
    feed = Feed(
        loader,
        {_CANVASES: canvases} if canvases.rows else {},
        lambda step: _Finish(transform, viewing.size_at(step), pads),
        source,
    )
    return dataclasses.replace(feed, placed=holding.share_shapes) if holding else feed
