"""ResNets with basic blocks (He et al., CVPR 2016), runnable whole or a part at a time."""

import dataclasses
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from cil_jax._backbones.batch_norm import EPSILON, batch_norm
from cil_jax._cpu import ops as cpu_ops
from cil_jax._devices import ops

Variables = Mapping[str, Any]  # {"params": {part: ...}, "batch_stats": {part: ...}}
PARTS = ("stem", "layer1", "layer2", "layer3", "layer4")
# ResNet-32 has three stages of five blocks. Its last block is `layer4`, where PODNet taps it.
BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 32: (5, 5, 4, 1)}
_MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True)
class Network:
    """A backbone's architecture. It holds no weights; `init` and `features` are public."""

    depth: int = 18
    width: int = 64
    stem: str = "7x7_pool"
    style: str = "standard"
    split: str = "layer4"
    dtype: str = "float32"
    cpu_kernels: bool = False
    exportable: bool = False

    @property
    def feature_size(self) -> int:
        return self.width * (4 if self.depth == 32 else 8)

    def init(self, rng: np.random.Generator) -> dict[str, Any]:
        """Fresh {"params", "batch_stats"} on the host, with He-normal (fan-out) convolutions."""

        def draw(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
            names = [key.key for key in path]
            if names[-1] == "kernel":
                fan_out = leaf.size / leaf.shape[2]
                return rng.standard_normal(leaf.shape, np.float32) * (2 / fan_out) ** 0.5
            silenced = self.style == "podnet" and names[-2] == "conv2"
            one = names[-1] == "var" or (names[-1] == "norm_scale" and not silenced)
            return np.full(leaf.shape, one, np.float32)

        return jax.tree.map_with_path(draw, variable_shapes(self))

    def features(
        self, variables: Variables, images: Array, train: bool = False
    ) -> tuple[Array, Any]:
        """Pooled features [batch, feature_size], and the BatchNorm statistics after the pass."""
        taps, stats = run_parts(self, variables, images, train)
        return pool(taps[-1]), stats


class _ConvNorm(nn.Module):
    network: Network
    channels: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        zeros, shape = nn.initializers.zeros, (self.channels,)  # `Network.init` fills them in.
        kernel = self.param("kernel", zeros, (self.size, self.size, x.shape[-1], self.channels))
        scale, bias = self.param("norm_scale", zeros, shape), self.param("norm_bias", zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.zeros, shape)
        conv = _operations(self.network).conv
        if not train:  # Frozen statistics fold into the convolution.
            gain = scale / jnp.sqrt(variance.value + EPSILON)
            shift = (bias - mean.value * gain).astype(x.dtype)
            return conv(x, (kernel * gain).astype(x.dtype), self.stride) + shift
        y, batch_mean, batch_variance = batch_norm(
            conv(x, kernel.astype(x.dtype), self.stride), scale, bias
        )
        mean.value = _MOMENTUM * mean.value + (1 - _MOMENTUM) * batch_mean
        variance.value = _MOMENTUM * variance.value + (1 - _MOMENTUM) * batch_variance
        return y


class _Block(nn.Module):
    network: Network
    channels: int
    stride: int
    final_relu: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        layer = functools.partial(_ConvNorm, self.network, self.channels)
        y = nn.relu(layer(3, self.stride, name="conv1")(x, train))
        y = layer(3, 1, name="conv2")(y, train)
        if self.stride > 1 and self.network.depth == 32:
            x = jnp.concatenate([x[:, ::2, ::2], jnp.zeros_like(x[:, ::2, ::2])], -1)
        elif self.stride > 1:
            x = layer(1, self.stride, name="shortcut")(x, train)
        return nn.relu(x + y) if self.final_relu else x + y


class _Layer(nn.Module):
    network: Network
    index: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        network, blocks = self.network, BLOCKS[self.network.depth][self.index]
        channels = min(network.width << self.index, network.feature_size)
        for block in range(blocks):
            stride = 2 if channels != x.shape[-1] else 1
            bare = network.style == "podnet" and (network.depth == 32 or block == blocks - 1)
            x = _Block(network, channels, stride, not bare, name=f"block{block}")(x, train)
        return x


class _ResNet(nn.Module):
    network: Network
    parts: tuple[str, ...]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> list[Array]:
        network, outputs = self.network, [x.astype(self.network.dtype)]
        for part in self.parts:
            if part != "stem":
                x = _Layer(network, PARTS.index(part) - 1, name=part)(outputs[-1], train)
            else:
                size, stride = (7, 2) if network.stem == "7x7_pool" else (3, 1)
                stem = _ConvNorm(network, network.width, size, stride, name=part)
                x = nn.relu(stem(outputs[-1], train))
                if network.stem.endswith("pool"):
                    usual = _operations(network).max_pool
                    x = ops.exportable_max_pool(x) if network.exportable else usual(x)
            outputs.append(x)
        return outputs


def _operations(network: Network) -> ModuleType:
    return cpu_ops if network.cpu_kernels and not network.exportable else _ops


@functools.cache
def variable_shapes(network: Network) -> Any:
    plain = _ResNet(dataclasses.replace(network, cpu_kernels=False), PARTS)
    return jax.eval_shape(lambda: plain.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), False))


def network_of(config: ConfigDict, platform: str) -> Network:
    model = config.model
    automatic = "float32" if platform == "cpu" else "bfloat16"
    dtype = automatic if model.precision == "auto" else model.precision
    kernels = platform == "cpu" and dtype == "float32" and config.run.cpu_kernels
    return Network(model.depth, model.width, model.stem, model.style, model.split, dtype, kernels)


def run_parts(
    network: Network, variables: Variables, x: Array, train: bool = False
) -> tuple[list[Array], Any]:
    """Runs the parts that `variables` holds. Returns x and each part's output, and statistics."""
    module = _ResNet(network, tuple(part for part in PARTS if part in variables.get("params", {})))
    stats = variables.get("batch_stats", {})
    used = {"params": variables.get("params", {}), "batch_stats": stats}
    outputs: Any = module.apply(used, x, train, mutable=["batch_stats"] if train else False)
    return (outputs[0], outputs[1].get("batch_stats", {})) if train else (outputs, stats)


def pool(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)).mean((1, 2))


def split_variables(network: Network, variables: Variables) -> tuple[Variables, Variables]:
    """Returns the trunk's variables and the branch's."""
    cut = len(PARTS) if network.split == "fc" else PARTS.index(network.split)
    trunk, branch = (
        {
            kind: {part: variables[kind][part] for part in parts}
            for kind in ("params", "batch_stats")
        }
        for parts in (PARTS[:cut], PARTS[cut:])
    )
    return trunk, branch
