"""A transformer's operations and their gradients, on the CPU's kernels.

Each equals its namesake in `ops` on float32, and leaves sizes that no kernel serves to that one.
The gradients of weights are XLA's, which drops them where the weights are frozen.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._models import ops as plain
from cil_jax._models.cpu import native


def _serves(size: int) -> bool:
    return size % native.PANEL == 0 and native.available("transformer")


def dense(x: Array, w: Array, bias: Array, gelu: bool) -> Array:
    return _dense(x, w, bias, gelu) if _serves(w.shape[1]) else plain.dense(x, w, bias, gelu)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _dense(x: Array, w: Array, bias: Array, gelu: bool) -> Array:
    return native.kernel("dense", (*x.shape[:-1], w.shape[1]))(x, w, bias, gelu=gelu)


def _dense_forward(x: Array, w: Array, bias: Array, gelu: bool) -> tuple[Array, Any]:
    if not gelu:
        return _dense(x, w, bias, False), (x, w, None)
    shape = *x.shape[:-1], w.shape[1]
    y, slopes = native.kernel("dense_with_slopes", shape, shape)(x, w, bias)
    return y, (x, w, slopes)


def _dense_backward(gelu: bool, saved: Any, g: Array) -> tuple[Array, Array, Array]:
    x, w, slopes = saved
    before_gelu = g * slopes if gelu else g
    if gelu and _serves(len(w)):  # With frozen weights, that product is then never written.
        dx = native.kernel("dense_gradient", x.shape)(g, slopes, w.T)
    else:
        dx = dense(before_gelu, w.T, jnp.zeros(len(w), w.dtype), False)
    rows = before_gelu.reshape(-1, w.shape[1])
    return dx, x.reshape(-1, len(w)).T @ rows, rows.sum(0)


_dense.defvjp(_dense_forward, _dense_backward)


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return (_layer_norm if _serves(len(scale)) else plain.layer_norm)(x, scale, bias, epsilon)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return native.kernel("layer_norm", x.shape)(x, scale, bias, epsilon=np.float32(epsilon))


def _layer_norm_backward(epsilon: float, saved: Any, g: Array) -> tuple[Array, Array, Array]:
    x, scale = saved
    dx = native.kernel("layer_norm_gradient", x.shape)(x, scale, g, epsilon=np.float32(epsilon))
    normalised = _layer_norm(x, jnp.ones_like(scale), jnp.zeros_like(scale), epsilon)
    leading = tuple(range(x.ndim - 1))
    return dx, (g * normalised).sum(leading), g.sum(leading)


_layer_norm.defvjp(
    lambda x, scale, bias, epsilon: (_layer_norm(x, scale, bias, epsilon), (x, scale)),
    _layer_norm_backward,
)


def attention(qkv: Array, prefix: Array | None, heads: int, queries: int) -> Array:
    width = qkv.shape[2] // 3
    if not _serves(width // heads):
        return plain.explicit_attention(qkv, prefix, heads, queries)
    if prefix is not None:  # The order of keys is free, so these go last, as tokens that never ask.
        qkv = jnp.concatenate([qkv, jnp.pad(prefix, ((0, 0), (0, 0), (width, 0)))], 1)
    return _attention(qkv, heads, queries)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attention(qkv: Array, heads: int, queries: int) -> Array:
    shape = len(qkv), queries, qkv.shape[2] // 3
    return native.kernel("attention", shape)(qkv, heads=np.int64(heads))


_attention.defvjp(
    lambda qkv, heads, queries: (_attention(qkv, heads, queries), qkv),
    lambda heads, queries, qkv, g: (
        native.kernel("attention_gradient", qkv.shape)(qkv, g, heads=np.int64(heads)),
    ),
)
