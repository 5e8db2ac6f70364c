"""The networks' operations in plain JAX. Padding is symmetric, as PyTorch's is."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax


def conv(x: Array, w: Array, stride: int) -> Array:
    """Convolves x [batch, height, width, in] with w [k, k, in, out], padding by k // 2."""
    padding = [(len(w) // 2, len(w) // 2)] * 2
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def max_pool(x: Array) -> Array:
    """The 3x3, stride-2 maximum of x [batch, height, width, channels], padding by 1."""
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def exportable_max_pool(x: Array) -> Array:
    """`max_pool` of x >= 0. jax2onnx gets a bare reduce_window's layout and any padding wrong."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return nn.max_pool(padded, window_shape=(3, 3), strides=(2, 2), padding="VALID")


def dense(x: Array, w: Array, bias: Array, gelu: bool) -> Array:
    """x [..., in] @ w [in, out] + bias, and then the exact GELU if asked."""
    y = x @ w + bias
    return nn.gelu(y, approximate=False) if gelu else y


def attention(qkv: Array, heads: int, queries: int) -> Array:
    """Self-attention of [batch, tokens, 3 * width], as [batch, queries, width] for the first."""
    width = qkv.shape[2] // 3
    each = width // heads
    q, k, v = jnp.split(qkv.reshape(-1, qkv.shape[1], 3 * heads, each).swapaxes(1, 2), 3, axis=1)
    scores = jnp.einsum("bhqd,bhkd->bhqk", q[:, :, :queries], k).astype(jnp.float32)
    weights = nn.softmax(scores / math.sqrt(each)).astype(qkv.dtype)
    return jnp.einsum("bhqk,bhkd->bhqd", weights, v).swapaxes(1, 2).reshape(-1, queries, width)
