"""Training-mode BatchNorm over the global batch, with a gradient that reads its input twice.

Automatic differentiation of the usual formula makes several more passes over the activations.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cil_jax._devices.sharding import AXIS

EPSILON = 1e-5
_PIXELS = (0, 1, 2)
Saved = tuple[Array, Array, Array, Array]


def _over_devices(x: Array) -> Array:
    try:
        return lax.pmean(x, AXIS)
    except NameError:  # Outside the loop there is no axis, and this batch is the whole one.
        return x


def _forward(x: Array, scale: Array, bias: Array) -> tuple[tuple[Array, Array, Array], Saved]:
    wide = x.astype(scale.dtype)
    mean, square = _over_devices(jnp.stack([wide.mean(_PIXELS), (wide * wide).mean(_PIXELS)]))
    variance = jnp.maximum(square - mean * mean, 0)
    inverse = lax.rsqrt(variance + EPSILON)
    y = wide * (inverse * scale) + (bias - mean * inverse * scale)
    return (y.astype(x.dtype), mean, variance), (x, mean, inverse, scale)


def _backward(saved: Saved, cotangents: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    x, mean, inverse, scale = saved
    wide = x.astype(scale.dtype)
    g = cotangents[0].astype(scale.dtype)
    d_bias = g.sum(_PIXELS)
    d_scale = ((g * wide).sum(_PIXELS) - mean * d_bias) * inverse
    shift, stretch = _over_devices(jnp.stack([d_bias, d_scale])) / (x.size // x.shape[-1])
    gain = inverse * scale
    slope = inverse * stretch
    d_x = g * gain - wide * (gain * slope) + gain * (mean * slope - shift)
    return d_x.astype(x.dtype), d_scale, d_bias


@jax.custom_vjp
def batch_norm(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    """Returns x [batch, height, width, channels] normalised, with its mean and variance.

    The statistics are for running averages, and pass no gradient.
    """
    return _forward(x, scale, bias)[0]


batch_norm.defvjp(_forward, _backward)
