"""The networks' operations in plain JAX. Padding is symmetric, as PyTorch's is."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax


def conv(x: Array, w: Array, stride: int) -> Array:
    """Convolves x [batch, height, width, in] with w [k, k, in, out], padding by k // 2."""
    padding = [(len(w) // 2, len(w) // 2)] * 2
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@jax.custom_vjp
def max_pool(x: Array) -> Array:
    """The 3x3, stride-2 maximum of x [batch, height, width, channels], padding by 1."""
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def _max_of_three(x: Array, axis: int) -> Array:
    """`max_pool` along one axis, by selecting the first of the largest, or a NaN."""
    size = x.shape[axis]
    padding = [(1, size % 2) if each == axis else (0, 0) for each in range(x.ndim)]
    padded = jnp.pad(x, padding, constant_values=-jnp.inf)
    views = (lax.slice_in_dim(padded, i, i + size + size % 2 - 1, 2, axis) for i in range(3))
    return functools.reduce(lambda a, b: jnp.where((a >= b) | jnp.isnan(a), a, b), views)


# JAX's own gradient is a scatter, which a GPU does in no fixed order, or slowly if it must keep
# one. That of selections is a sum of padded arrays, and keeps only which side won.
max_pool.defvjp(
    lambda x: jax.vjp(lambda x: _max_of_three(_max_of_three(x, 2), 1), x),
    lambda pull_back, g: pull_back(g),
)


def exportable_max_pool(x: Array) -> Array:
    """`max_pool` of x >= 0. jax2onnx gets a bare reduce_window's layout and any padding wrong."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return nn.max_pool(padded, window_shape=(3, 3), strides=(2, 2), padding="VALID")


def dense(x: Array, w: Array, bias: Array, gelu: bool) -> Array:
    """x [..., in] @ w [in, out] + bias, and then the exact GELU if asked."""
    y = x @ w + bias
    return nn.gelu(y, approximate=False) if gelu else y


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Normalises x over its last axis."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + epsilon) * scale + bias


def attention(qkv: Array, prefix: Array | None, heads: int, queries: int) -> Array:
    """Multi-head self-attention.

    Args:
        qkv: Each token's query, key and value, [batch, tokens, 3 * width].
        prefix: More keys and values, [batch, n, 2 * width].
        heads: A divisor of the width.
        queries: How many of the first tokens attend.

    Returns:
        Their outputs, [batch, queries, width].
    """
    # The gradient computes the scores again, since they would fill most of a device's memory.
    attend = jax.checkpoint(jax.nn.dot_product_attention)
    attended = attend(*_split_heads(qkv, prefix, heads, queries))
    return attended.reshape(-1, queries, qkv.shape[2] // 3)


def explicit_attention(qkv: Array, prefix: Array | None, heads: int, queries: int) -> Array:
    """`attention` as two batched products, which ONNX runtimes and XLA's CPU backend run well."""
    q, k, v = (x.swapaxes(1, 2) for x in _split_heads(qkv, prefix, heads, queries))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k).astype(jnp.float32)
    weights = nn.softmax(scores / math.sqrt(q.shape[3])).astype(qkv.dtype)
    attended = jnp.einsum("bhqk,bhkd->bhqd", weights, v)
    return attended.swapaxes(1, 2).reshape(-1, queries, qkv.shape[2] // 3)


def _split_heads(
    qkv: Array, prefix: Array | None, heads: int, queries: int
) -> tuple[Array, Array, Array]:
    """The queries, keys and values, each [batch, tokens, heads, width / heads]."""
    width = qkv.shape[2] // 3
    q, kv = qkv[:, :queries, :width], qkv[:, :, width:]
    if prefix is not None:
        kv = jnp.concatenate([prefix, kv], 1)
    q, k, v = (
        x.reshape(-1, x.shape[1], heads, width // heads)
        for x in (q, kv[:, :, :width], kv[:, :, width:])
    )
    return q, k, v
