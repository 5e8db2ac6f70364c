"""Vision transformers (Dosovitskiy et al., ICLR 2021), and DINOv2's (Oquab et al., 2023).

The parts are `embed`, `block00`, `block01`... and `norm`. A tap is [batch, tokens, width], with
the class token first.
"""

import dataclasses
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax._errors import require, require_one_of
from cil_jax._math.trees import Tree
from cil_jax._models import ops
from cil_jax._models.cpu import ops as cpu_ops
from cil_jax._models.interface import Variables, only_parts

_INITIAL_SPREAD = 0.02
_CACHED_IMAGES = 8  # So many images' activations stay in a CPU's cache.


def resampling(old: int, new: int, antialiased: bool) -> np.ndarray:
    """Bicubic weights [new, old] along one axis, as PyTorch's `interpolate` has them."""
    stride = old / new
    reach = max(stride, 1) if antialiased else 1
    bend = -0.5 if antialiased else -0.75
    # Without antialiasing, samples beyond the edge repeat it. With it, they are left out.
    sources = np.arange(old) if antialiased else np.arange(-2, old + 2)
    d = np.abs((np.arange(new)[:, None] + 0.5) * stride - 0.5 - sources) / reach
    near = ((bend + 2) * d - (bend + 3)) * d**2 + 1
    far = bend * (((d - 5) * d + 8) * d - 4)
    weights = np.where(d < 1, near, np.where(d < 2, far, 0)) @ np.eye(old)[sources.clip(0, old - 1)]
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class VisionTransformer:
    """The `model.vit.*` keys of `docs/configuration.md`, as a `Branching` backbone."""

    depth: int = 12
    width: int = 768
    heads: int = 12
    hidden: int = 3072
    patch: int = 16
    grid: int = 14
    epsilon: float = 1e-6
    activation: str = "gelu"
    layer_scale: bool = False
    antialias: bool = False
    pooling: str = "token"
    branch_blocks: int = 2
    dtype: str = "float32"
    cpu_kernels: bool = False
    exportable: bool = False

    section: ClassVar[str] = "model.vit"
    dividing: ClassVar[str] = "branch_blocks"
    tensorless: ClassVar[tuple[str, ...]] = (
        *("heads", "epsilon", "activation", "antialias", "pooling", "branch_blocks"),
    )
    has_feature_maps: ClassVar[bool] = False

    def fine_tuning(self) -> Mapping[str, object]:
        """`docs/backbones.md` has the search. A head that trains alone needs a higher rate."""
        gentle = {"optimiser": "adamw", "learning_rate": 2e-4, "warmup": 0.1}
        return gentle if self.branch_blocks else {}

    def check(self, smallest_image: int) -> None:
        def key(name: str, accepted: bool, wanted: str) -> None:
            require(f"{self.section}.{name}", getattr(self, name), accepted, wanted)

        for name in ("depth", "width", "heads", "hidden", "patch", "grid", "epsilon"):
            key(name, getattr(self, name) > 0, "a number above 0")
        key("heads", self.width % self.heads == 0, f"a divisor of the width, {self.width}")
        key("branch_blocks", self.branch_blocks <= self.depth, f"0 to {self.depth}")
        require_one_of(f"{self.section}.activation", self.activation, ("gelu", "gelu_tanh"))
        require_one_of(f"{self.section}.pooling", self.pooling, ("token", "token_and_mean"))
        wanted = f"at least {self.patch}, the side of this transformer's patches"
        require("An image's size", smallest_image, smallest_image >= self.patch, wanted)

    @property
    def feature_size(self) -> int:
        return self.width * (1 if self.pooling == "token" else 2)

    @property
    def _operations(self) -> ModuleType:
        return cpu_ops if self.cpu_kernels and not self.exportable else ops

    @property
    def _parts(self) -> list[str]:
        return ["embed", *(f"block{index:02d}" for index in range(self.depth)), "norm"]

    def shapes(self) -> Variables:
        def array(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, np.float32)

        def dense(inputs: int, outputs: int) -> Tree:
            return {"kernel": array(inputs, outputs), "bias": array(outputs)}

        width = self.width
        norm = {"scale": array(width), "bias": array(width)}
        gains = {"gain1": array(width), "gain2": array(width)} if self.layer_scale else {}
        block = gains | {
            "norm1": norm,
            "qkv": dense(width, 3 * width),
            "mix": dense(width, width),
            "norm2": norm,
            "up": dense(width, self.hidden),
            "down": dense(self.hidden, width),
        }
        embed = {
            "patches": dense(3 * self.patch**2, width),  # Rows, then columns, then colours.
            "token": array(width),
            "positions": array(1 + self.grid**2, width),
        }
        params = dict.fromkeys(self._parts, block) | {"embed": embed, "norm": norm}
        return Variables(params=params, batch_stats={})

    def init(self, rng: np.random.Generator) -> Variables:
        def draw(path: tuple[jax.tree_util.DictKey, ...], leaf: Array) -> np.ndarray:
            name = path[-1].key
            if name in ("kernel", "token", "positions"):
                return _INITIAL_SPREAD * rng.standard_normal(leaf.shape, np.float32)
            return np.full(leaf.shape, name != "bias", np.float32)

        return jax.tree.map_with_path(draw, self.shapes())

    def _dense(self, layer: Tree, x: Array, gelu: bool = False) -> Array:
        kernel = layer["kernel"].astype(self.dtype)
        return self._operations.dense(x.astype(self.dtype), kernel, layer["bias"], gelu)

    def _norm(self, layer: Tree, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        return centred * lax.rsqrt(variance + self.epsilon) * layer["scale"] + layer["bias"]

    def _positions(self, learned: Array, side: int) -> Array:
        if side == self.grid:
            return learned
        weights = resampling(self.grid, side, self.antialias)
        square = learned[1:].reshape(self.grid, self.grid, self.width)
        with jax.default_matmul_precision("highest"):
            rows = jnp.einsum("ih,hwc->iwc", weights, square)
            resized = jnp.einsum("jw,iwc->ijc", weights, rows)
        return jnp.concatenate([learned[:1], resized.reshape(side * side, self.width)])

    def _embed(self, part: Tree, images: Array) -> Array:
        patch = self.patch
        side = images.shape[1] // patch  # As in a strided convolution, a remainder is unseen.
        grid = images[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch * 3)
        patches = grid.swapaxes(2, 3).reshape(-1, side * side, 3 * patch**2)
        tokens = self._dense(part["patches"], patches)
        first = jnp.zeros_like(tokens[:, :1]) + part["token"]
        return jnp.concatenate([first, tokens], 1) + self._positions(part["positions"], side)

    def _block(self, part: Tree, x: Array, queries: int) -> Array:
        qkv = self._dense(part["qkv"], self._norm(part["norm1"], x))
        attended = self._operations.attention(qkv.astype(self.dtype), self.heads, queries)
        x = x[:, :queries] + part.get("gain1", 1) * self._dense(part["mix"], attended)
        exact = self.activation == "gelu"
        hidden = self._dense(part["up"], self._norm(part["norm2"], x), gelu=exact)
        hidden = hidden if exact else jax.nn.gelu(hidden, approximate=True)
        return x + part.get("gain2", 1) * self._dense(part["down"], hidden)

    def taps(
        self, variables: Mapping[str, Tree], x: Array, train: bool = False
    ) -> tuple[list[Array], Tree]:
        """Taps stay in float32. From the last block on, they hold only the tokens to be pooled."""
        run = functools.partial(self._run, variables.get("params", {}))
        grouped = self._operations is cpu_ops and not train
        if not grouped or len(x) <= _CACHED_IMAGES or len(x) % _CACHED_IMAGES:
            return run(x), {}
        groups = lax.map(run, x.reshape(-1, _CACHED_IMAGES, *x.shape[1:]))
        return [tap.reshape(len(x), *tap.shape[2:]) for tap in groups], {}

    def _run(self, params: Tree, x: Array) -> list[Array]:
        outputs = [x]
        for name in filter(params.__contains__, self._parts):
            if name == "embed":
                x = self._embed(params[name], x)
            elif name == "norm":
                x = self._norm(params[name], x)
            else:
                token_alone = name == self._parts[-2] and self.pooling == "token"
                x = self._block(params[name], x, 1 if token_alone else x.shape[1])
            outputs.append(x)
        return outputs

    def pool(self, tap: Array, for_linear_head: bool = False) -> Array:
        if self.pooling == "token":
            return tap[:, 0]
        return jnp.concatenate([tap[:, 0], tap[:, 1:].mean(1)], 1)

    def features(
        self, variables: Mapping[str, Tree], images: Array, train: bool = False
    ) -> tuple[Array, Tree]:
        taps, stats = self.taps(variables, images, train)
        return self.pool(taps[-1]), stats

    def divide(self, variables: Mapping[str, Tree]) -> tuple[Variables, Variables]:
        parts = self._parts
        cut = len(parts) - 1 - self.branch_blocks if self.branch_blocks else len(parts)
        return only_parts(variables, parts[:cut]), only_parts(variables, parts[cut:])
