"""The crop and a ResNet's operations, on the CPU's kernels. Shapes are NHWC and HWIO."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax._models import ops as plain
from cil_jax._models.cpu import native

_PATCH_PIXELS = 2048  # Patches of about this many pixels stay in cache.


def fits(channels: int) -> bool:
    """Whether the convolutional kernels serve a layer of this width."""
    return channels % native.PANEL == 0 and native.available()


def _call(name: str, shape: tuple[int, ...], *arrays: Array, **sizes: int) -> Array:
    attributes = {key: np.int64(size) for key, size in sizes.items()}
    return native.kernel(name, shape)(*arrays, **attributes)


def crop(canvases: Array, boxes: Array, size: int, zero_outside: bool) -> Array:
    """Equals `augment.crop`. It needs `native.available("crop")`."""
    shape = (len(canvases), size, size, 3)
    return _call("crop", shape, canvases, boxes.astype(np.float32), zero_outside=zero_outside)


def _forward(x: Array, w: Array, stride: int) -> Array:
    if not fits(w.shape[3]):
        return plain.conv(x, w, stride)
    batch, height, width, _ = x.shape
    shape = (batch, -(-height // stride), -(-width // stride), w.shape[3])
    return _call("conv", shape, x, w, size=len(w), stride=stride)


def _input_gradient(x: Array, w: Array, g: Array, stride: int) -> Array:
    if not fits(w.shape[2]):
        return jax.vjp(lambda x: plain.conv(x, w, stride), x)[1](g)[0]
    if stride == 1:
        return _forward(g, w[::-1, ::-1].swapaxes(2, 3), 1)
    rows = w.reshape(-1, w.shape[3]).T
    return _call("conv_input_gradient", x.shape, g, rows, size=len(w), stride=stride)


def _weight_gradient(x: Array, w: Array, g: Array, stride: int) -> Array:
    if fits(w.shape[3]):
        return _call("conv_weight_gradient", w.shape, x, g, size=len(w), stride=stride)
    # Without the kernels, a product of patches still beats XLA's own weight gradient.
    batch, height, width, outputs = g.shape
    most = max(1, _PATCH_PIXELS // (height * width))
    group = max(n for n in range(1, most + 1) if batch % n == 0)
    pad = len(w) // 2
    offsets = range(len(w))

    def add_group(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        images = jnp.pad(pair[0], ((0, 0), (pad, pad), (pad, pad), (0, 0)))
        shifted = [
            images[:, i::stride, j::stride][:, :height, :width] for i in offsets for j in offsets
        ]
        patches = jnp.concatenate(shifted, -1).reshape(-1, total.shape[1])
        return total + pair[1].reshape(-1, outputs).T @ patches, None

    groups = (x.reshape(-1, group, *x.shape[1:]), g.reshape(-1, group, *g.shape[1:]))
    total, _ = lax.scan(add_group, jnp.zeros((outputs, w.size // outputs), w.dtype), groups)
    return total.T.reshape(w.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv(x: Array, w: Array, stride: int) -> Array:
    """Equals `ops.conv` on float32."""
    return _forward(x, w, stride)


conv.defvjp(
    lambda x, w, stride: (_forward(x, w, stride), (x, w)),
    lambda stride, saved, g: (
        _input_gradient(saved[0], saved[1], g, stride),
        _weight_gradient(saved[0], saved[1], g, stride),
    ),
)


def _level(x: Array, height: float) -> Array:
    """A flat line for each of x's channels, as [slopes, intercepts]."""
    return jnp.asarray(np.array([[0], [height]], np.float32).repeat(x.shape[3], 1))


def channel_sums(g: Array, x: Array, gate: Array | None = None) -> Array:
    """[2, channels]: the sums of g and of g * x, where x * gate[0] + gate[1] is positive."""
    return _call("sums", (2, x.shape[3]), g, x, _level(x, 1) if gate is None else gate)


def pick(x: Array, slopes: Array) -> Array:
    """`max_pool`, but a channel whose slope is negative gives its minimum. It has no gradient."""
    batch, height, width, channels = x.shape
    return _call("pool", (batch, -(-height // 2), -(-width // 2), channels), x, slopes)


def unpick(x: Array, picked: Array, g: Array, line: Array) -> Array:
    """x * line[0] + line[1], with g added at the pixels that `pick` took."""
    return _call("pool_gradient", x.shape, x, picked, g, line)


@jax.custom_vjp
def max_pool(x: Array) -> Array:
    """Equals `ops.max_pool`, on float32 channels that `fits` accepts."""
    return pick(x, jnp.ones(x.shape[3], x.dtype))


max_pool.defvjp(
    lambda x: (picked := max_pool(x), (x, picked)),
    lambda saved, g: (unpick(saved[0], saved[1], g, _level(g, 0)),),
)
