"""The plain convolution and max-pool, padded symmetrically as PyTorch pads them."""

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
