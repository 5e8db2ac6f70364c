"""TrivialAugment's wide space (Müller and Hutter, ICCV 2021): one change at a random strength.

Every image of a batch passes through every kind of change, all but one set to do nothing, so the
program has no branch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._data.images.augment import blend
from cil_jax._data.images.transform import TRIVIAL

CHANGES = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "saturation", "contrast", "sharpness"),
    *("posterise", "solarise", "autocontrast", "equalise"),
)
_STRENGTHS = 31
_MOST = 0.99  # Of a shear, and of a blend's change.
_MOST_PIXELS = 32
_MOST_DEGREES = 135
_MOST_BITS = 6


class TrivialPlan(NamedTuple):
    affine: np.ndarray  # [batch, 2, 3]: from an output's (row, column, 1) to its source, centred.
    blend: np.ndarray  # [batch, 3]
    sharpness: np.ndarray  # [batch], as the rest are.
    level_step: np.ndarray
    inverted_from: np.ndarray
    autocontrast: np.ndarray
    equalise: np.ndarray


def plan(draws: np.ndarray) -> TrivialPlan:
    change, strength, sign = draws[:, TRIVIAL].T
    chosen = {name: (change * len(CHANGES)).astype(int) == i for i, name in enumerate(CHANGES)}
    strength = np.floor(strength * _STRENGTHS) / (_STRENGTHS - 1)
    signed = np.where(sign < 0.5, -strength, strength)

    def amount(name: str, most: float = _MOST) -> np.ndarray:
        return (most * signed * chosen[name]).astype(np.float32)

    angle = np.radians(amount("rotate", _MOST_DEGREES))
    down = np.trunc(amount("translate_y", _MOST_PIXELS))
    across = np.trunc(amount("translate_x", _MOST_PIXELS))
    affine = [
        [np.cos(angle), np.sin(angle) + amount("shear_y"), down],
        [amount("shear_x") - np.sin(angle), np.cos(angle), across],
    ]
    own = 1 + amount("brightness") + amount("saturation") + amount("contrast")
    return TrivialPlan(
        affine=np.array(affine).transpose(2, 0, 1),
        blend=np.stack([own, -amount("saturation"), -amount("contrast")], 1),
        sharpness=amount("sharpness"),
        level_step=(2 ** np.round(_MOST_BITS * strength * chosen["posterise"])).astype(np.float32),
        inverted_from=np.where(chosen["solarise"], 255 * (1 - strength), 256).astype(np.float32),
        autocontrast=chosen["autocontrast"],
        equalise=chosen["equalise"],
    )


def _moved(image: Array, affine: Array) -> Array:
    """The nearest source pixel of each pixel of [size, size, 3], or black."""
    size = len(image)
    middle = (size - 1) / 2
    offsets = jnp.arange(size) - middle
    by_row, by_column, shift = affine.T[:, :, None, None]
    source = jnp.round(by_row * offsets[:, None] + by_column * offsets + shift + middle)
    inside = ((source >= 0) & (source < size)).all(0)
    rows, columns = source.clip(0, size - 1).astype(jnp.int32)
    return jnp.where(inside[..., None], image[rows, columns], 0)


def _sharpened(x: Array, amount: Array) -> Array:
    """Moves away from a 3x3 mean that counts its centre five times. The border stays."""
    rows = x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]
    centre = x[..., 1:-1, 1:-1]
    smooth = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * centre) / 13
    detail = jnp.pad(centre - smooth, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return (x + amount * detail).clip(0, 255)


def _stretched(x: Array) -> Array:
    darkest = x.min((2, 3), keepdims=True)
    span = x.max((2, 3), keepdims=True) - darkest
    return jnp.where(span > 0, (x - darkest) * 255 / jnp.maximum(span, 1), x)


def _equalised(plane: Array) -> Array:
    """Spreads one plane's levels evenly, in whole steps as Pillow does."""
    levels = plane.astype(jnp.int32).reshape(-1)
    # A product of two one-hot digits counts the levels; a scatter would be serial on a TPU.
    digits = (jax.nn.one_hot(digit, 16) for digit in divmod(levels, 16))
    counts = jnp.einsum("ph,pl->hl", *digits).astype(jnp.int32).reshape(-1)
    step = (len(levels) - counts[levels.max()]) // 255
    below = jnp.cumsum(counts) - counts
    table = jnp.minimum((below + step // 2) // jnp.maximum(step, 1), 255)
    return jnp.where(step > 0, table[levels], levels).reshape(plane.shape)


def apply(images: Array, plan: TrivialPlan) -> Array:
    """Changes images [batch, size, size, 3] from 0 to 255, which it first rounds."""

    def each(values: np.ndarray) -> Array:
        return jnp.asarray(values)[:, None, None, None]

    x = jax.vmap(_moved)(jnp.round(images), jnp.asarray(plan.affine)).transpose(0, 3, 1, 2)
    x = x - x % each(plan.level_step)
    x = jnp.where(x >= each(plan.inverted_from), 255 - x, x)
    x = jnp.where(each(plan.equalise), jax.vmap(jax.vmap(_equalised))(x), x)
    x = jnp.where(each(plan.autocontrast), _stretched(x), x)
    x = _sharpened(blend(x, plan.blend), each(plan.sharpness))
    return x.transpose(0, 2, 3, 1)
