"""`batch_norm` on the CPU's kernels, together with the ReLU and the max-pool that may follow it.

Each channel's normalisation is a line, and so is monotonic. The pool therefore comes first, and
the rest works on a quarter of the pixels. The gradient finds ReLU's mask again from x.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from cil_jax._models.batch_norm import Fitted, fitted, gradient_terms
from cil_jax._models.cpu import ops

Outputs = tuple[Array, Array, Array]
Saved = tuple[Array, Array, Fitted]


def _forward(x: Array, scale: Array, bias: Array, relu: bool, pool: bool) -> tuple[Outputs, Saved]:
    pixels = x.size // x.shape[-1]
    norm = fitted(ops.channel_sums(x, x) / pixels, scale, bias)
    picked = ops.pick(x, scale) if pool else x
    y = picked * norm.gain + norm.shift
    return (jax.nn.relu(y) if relu else y, norm.mean, norm.variance), (x, picked, norm)


def _backward(relu: bool, pool: bool, saved: Saved, cotangents: Outputs) -> Outputs:
    x, picked, norm = saved
    g = cotangents[0]
    gate = jnp.stack([norm.gain, norm.shift]) if relu else None
    sum_g, sum_gx = ops.channel_sums(g, picked, gate)
    slope, intercept, d_scale, d_bias = gradient_terms(norm, sum_g, sum_gx, x.size // x.shape[-1])
    direct = norm.gain * (jnp.where(picked * norm.gain + norm.shift > 0, g, 0) if relu else g)
    if pool:
        return ops.unpick(x, picked, direct, jnp.stack([slope, intercept])), d_scale, d_bias
    return direct + x * slope + intercept, d_scale, d_bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def cpu_batch_norm(x: Array, scale: Array, bias: Array, relu: bool, pool: bool) -> Outputs:
    """For float32 channels that `ops.fits` accepts."""
    return _forward(x, scale, bias, relu, pool)[0]


cpu_batch_norm.defvjp(_forward, _backward)
