"""The devices' half of a view: crops from canvases, colour jitter, erasing and normalisation.

Each random change has a plan, which the host makes from a view's uniform numbers.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._data.images.transform import ERASING, JITTER, Transform

_ORDERS = np.array(list(itertools.permutations(range(4))))
_CONTRAST = 1
_SATURATION = 2
_HUE = 3
_ERASED_AREA = (0.02, 1 / 3)
_LONGEST_ERASED_ASPECT = 3.0


def _sampling(start: Array, extent: Array, canvas: int, size: int, zero_outside: bool) -> Array:
    """Antialiased bilinear weights [batch, size, canvas] along one axis."""
    stride = (extent * canvas / size)[:, None, None]
    centres = start[:, None, None] * canvas + (jnp.arange(size)[:, None] + 0.5) * stride

    def weights_of(pixels: Array) -> Array:
        return jnp.maximum(0, 1 - jnp.abs(centres - (pixels + 0.5)) / jnp.maximum(stride, 1))

    weights = weights_of(jnp.arange(canvas))
    if zero_outside and size == canvas:
        return weights
    counted = weights_of(jnp.arange(-canvas, 2 * canvas)) if zero_outside else weights
    return weights / jnp.maximum(counted.sum(-1, keepdims=True), 1e-12)


def crop(canvases: Array, boxes: Array, size: int, zero_outside: bool = False) -> Array:
    """Cuts `boxes` [batch, 4] from uint8 canvases, as float32 [batch, size, size, 3]."""
    down = _sampling(boxes[:, 0], boxes[:, 2], canvases.shape[1], size, zero_outside)
    across = _sampling(boxes[:, 1], boxes[:, 3], canvases.shape[2], size, zero_outside)
    rows = jnp.einsum("bih,bhwc->biwc", down, canvases.astype(jnp.float32))
    return jnp.einsum("bjw,biwc->bijc", across, rows)


class JitterPlan(NamedTuple):
    """Brightness, contrast and saturation each blend a pixel with its grey and the mean grey."""

    blends: np.ndarray  # [batch, 6, 3]: three blends before the hue's turn, and three after.
    hue: np.ndarray  # [batch], in whole turns.


def jitter_plan(transform: Transform, draws: np.ndarray) -> JitterPlan:
    """Colour jitter in a random order."""
    numbers = draws[:, JITTER]
    amounts = (2 * numbers[:, :4] - 1) * transform.jitter
    order = _ORDERS[(numbers[:, 4] * len(_ORDERS)).astype(int)]
    hue_at = np.argmax(order == _HUE, 1) if transform.jitter[_HUE] else np.full(len(order), 4)
    blends = np.tile(np.array([1, 0, 0], np.float32), (len(draws), 6, 1))
    rows = np.arange(len(draws))
    for turn, kind in enumerate(order[order != _HUE].reshape(-1, 3).T):
        change = amounts[rows, kind]
        blend = [1 + change, -change * (kind == _SATURATION), -change * (kind == _CONTRAST)]
        blends[rows, turn + 3 * (turn >= hue_at)] = np.stack(blend, 1)
    return JitterPlan(blends, amounts[:, _HUE].astype(np.float32))


def blend(x: Array, amounts: Array | np.ndarray) -> Array:
    """Mixes planes [batch, 3, h, w], their grey and its mean, by `amounts` [batch, 3]."""
    grey = (0.299 * x[:, 0] + 0.587 * x[:, 1] + 0.114 * x[:, 2])[:, None]
    own, towards_grey, towards_mean = (amounts[:, i, None, None, None] for i in range(3))
    blended = own * x + towards_grey * grey + towards_mean * grey.mean((2, 3), keepdims=True)
    return jnp.clip(blended, 0, 255)


def _turn_hue(x: Array, turns: np.ndarray) -> Array:
    r = x[:, 0]
    g = x[:, 1]
    b = x[:, 2]
    value = jnp.maximum(r, jnp.maximum(g, b))
    chroma = value - jnp.minimum(r, jnp.minimum(g, b))
    scaled = jnp.where(value == r, g - b, jnp.where(value == g, b - r, r - g))
    sector = jnp.where(value == r, 0, jnp.where(value == g, 2, 4)) + 6 * turns[:, None, None]
    hue = (sector + scaled / jnp.maximum(chroma, 1e-6))[:, None]
    k = hue + jnp.float32([5, 3, 1])[:, None, None]
    k = k - 6 * jnp.floor(k / 6)
    return value[:, None] - chroma[:, None] * jnp.minimum(k, 4 - k).clip(0, 1)


def jitter(transform: Transform, images: Array, plan: JitterPlan) -> Array:
    """Applies a plan to images [batch, height, width, 3] from 0 to 255."""
    x = images.transpose(0, 3, 1, 2)  # Planes vectorise; interleaved colours don't.
    for turn in range(3):
        x = blend(x, plan.blends[:, turn])
    if transform.jitter[_HUE]:
        x = _turn_hue(x, plan.hue)
        for turn in range(3, 6):
            x = blend(x, plan.blends[:, turn])
    return x.transpose(0, 2, 3, 1)


def erasing_plan(transform: Transform, draws: np.ndarray) -> np.ndarray:
    """Random erasing's boxes [batch, 4] (Zhong et al., AAAI 2020); empty for a spared view."""
    chance, area, aspect, *position = draws[:, ERASING].T
    area = np.interp(area, (0, 1), _ERASED_AREA) * (chance < transform.erasing)
    aspect = _LONGEST_ERASED_ASPECT ** (2 * aspect - 1)  # So even the largest box fits.
    sides = np.sqrt(np.stack([area * aspect, area / aspect], 1))
    return np.hstack([np.stack(position, 1) * (1 - sides), sides]).astype(np.float32)


def erase(images: Array, boxes: Array | np.ndarray) -> Array:
    """Sets a box of each normalised image to 0, the mean colour."""
    centres = (jnp.arange(images.shape[1]) + 0.5) / images.shape[1]
    offsets = centres - boxes[:, :2, None]  # [batch, 2, size]
    inside = (offsets >= 0) & (offsets < boxes[:, 2:, None])
    return jnp.where(inside[:, 0, :, None, None] & inside[:, 1, None, :, None], 0, images)


def normalise(transform: Transform, images: Array) -> Array:
    mean = 255 * jnp.float32(transform.mean)
    std = 255 * jnp.float32(transform.std)
    return (images.astype(jnp.float32) - mean) / std
