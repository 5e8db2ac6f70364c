"""The devices' half of a view: crops from canvases, flips, colour jitter and normalisation."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from cil_jax._data.transform import Transform


def _sampling(start: Array, extent: Array, canvas: int, size: int, zero_outside: bool) -> Array:
    """Antialiased bilinear weights [batch, size, canvas] along one axis."""
    stride = (extent * canvas / size)[:, None, None]
    centres = start[:, None, None] * canvas + (jnp.arange(size)[:, None] + 0.5) * stride
    distance = jnp.abs(centres - (jnp.arange(canvas) + 0.5))
    weights = jnp.maximum(0, 1 - distance / jnp.maximum(stride, 1))
    return weights if zero_outside else weights / weights.sum(-1, keepdims=True)


def crop(transform: Transform, canvases: Array, boxes: Array) -> Array:
    """Cuts `boxes` [batch, 4] from uint8 canvases, as float32 [batch, size, size, 3]."""
    sizes = canvases.shape[1], transform.image_size, transform.augment == "pad_crop"
    down = _sampling(boxes[:, 0], boxes[:, 2], *sizes)
    across = _sampling(boxes[:, 1], boxes[:, 3], *sizes)
    rows = jnp.einsum("bih,bhwc->biwc", down, canvases.astype(jnp.float32))
    return jnp.einsum("bjw,biwc->bijc", across, rows)


def _blend(x: Array, amounts: Array) -> Array:
    grey = (0.299 * x[:, 0] + 0.587 * x[:, 1] + 0.114 * x[:, 2])[:, None]
    own, towards_grey, towards_mean = (amounts[:, i, None, None, None] for i in range(3))
    blended = own * x + towards_grey * grey + towards_mean * grey.mean((2, 3), keepdims=True)
    return blended.clip(0, 255)


def _turn_hue(x: Array, turns: Array) -> Array:
    r, g, b = x[:, 0], x[:, 1], x[:, 2]
    value = jnp.maximum(r, jnp.maximum(g, b))
    chroma = value - jnp.minimum(r, jnp.minimum(g, b))
    scaled = jnp.where(value == r, g - b, jnp.where(value == g, b - r, r - g))
    sector = jnp.where(value == r, 0, jnp.where(value == g, 2, 4)) + 6 * turns[:, None, None]
    hue = (sector + scaled / jnp.maximum(chroma, 1e-6))[:, None]
    k = hue + jnp.float32([5, 3, 1])[:, None, None]
    k = k - 6 * jnp.floor(k / 6)
    return value[:, None] - chroma[:, None] * jnp.minimum(k, 4 - k).clip(0, 1)


def jitter(transform: Transform, images: Array, plan: Mapping[str, Array]) -> Array:
    """Applies a `jitter_plan` to images [batch, height, width, 3] from 0 to 255."""
    x = images.transpose(0, 3, 1, 2)  # Planes vectorise; interleaved colours don't.
    for turn in range(3):
        x = _blend(x, plan["blends"][:, turn])
    if transform.jitter[3]:
        x = _turn_hue(x, plan["hue"])
        for turn in range(3, 6):
            x = _blend(x, plan["blends"][:, turn])
    return x.transpose(0, 2, 3, 1)


def normalise(transform: Transform, images: Array) -> Array:
    mean, std = (255 * jnp.float32(values) for values in (transform.mean, transform.std))
    return (images.astype(jnp.float32) - mean) / std
