"""What the vision transformers' layouts share: they differ only in their names."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from cil_jax._models.pretrained.layout import Keys, Path, Reader

# No tensor tells the number of heads. These are the paper's and DeiT's, by width.
_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}


@dataclasses.dataclass(frozen=True)
class Names:
    """A layer's name is what comes before "weight" and "bias"."""

    patches: str
    token: str
    positions: str
    norm: str
    block: str  # With {} for its index.
    layers: Mapping[str, tuple[str, ...]]  # In a block, by our names. Several are concatenated.
    gains: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def array(self, reader: Reader, path: Path) -> np.ndarray:
        _, part, *inside, leaf = path
        if leaf in ("token", "positions"):
            tensor = reader.take(getattr(self, leaf), axes=3)
            return tensor.reshape(-1) if leaf == "token" else tensor[0]
        if part == "embed" and leaf == "kernel":
            weight = reader.take(f"{self.patches}weight", axes=4)
            return weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
        if part in ("embed", "norm"):
            layers = [self.patches if part == "embed" else self.norm]
        else:
            block = self.block.format(int(part.removeprefix("block")))
            if not inside:
                return reader.take(block + self.gains[leaf])
            layers = [block + layer for layer in self.layers[inside[0]]]
        read = _bias if leaf == "bias" else _weight
        parts = [read(reader, layer) for layer in layers]
        if len({tensor.shape for tensor in parts}) > 1:
            reader.refuse(f"has queries, keys and values of unequal sizes, at {layers[0]!r}.")
        return np.concatenate(parts).T

    def keys(self, reader: Reader, **stated: object) -> Keys:
        """`stated` are the keys that the tensors don't tell."""
        width, _, patch, _ = reader.first_layer(f"{self.patches}weight").shape
        positions = reader.take(self.positions, axes=3).shape[1]
        grid = math.isqrt(positions - 1)
        if grid**2 + 1 != positions:
            reader.refuse(
                f"has {positions} positions, which are not one class token and a square of "
                "patches. Such transformers are not supported."
            )
        up = f"{self.block}{self.layers['up'][0]}weight"
        hidden = len(reader.take(up.format(0), axes=2))
        keys = {
            "depth": reader.count(up),
            "width": width,
            "hidden": hidden,
            "heads": _USUAL_HEADS.get(width) if hidden == 4 * width else None,
            "patch": patch,
            "grid": grid,
            "layer_scale": any(self.block.format(0) + g in reader for g in self.gains.values()),
            "epsilon": 1e-6,
            "activation": "gelu",
            "antialias": False,
            # DINOv2's classifiers read the class token and the patches' mean, side by side.
            "pooling": "token_and_mean" if reader.has_head_on(2 * width) else "token",
        }
        keys |= {name: value for name, value in stated.items() if value is not None}
        described: Keys = {f"model.vit.{name}": value for name, value in keys.items()}
        described["model.vit.branch_blocks"] = min(2, reader.count(up))
        return described | {"data.image_size": grid * patch}


def _weight(reader: Reader, layer: str) -> np.ndarray:
    return np.atleast_1d(reader.take(f"{layer}weight"))


def _bias(reader: Reader, layer: str) -> np.ndarray:
    if f"{layer}bias" in reader:
        return reader.take(f"{layer}bias", axes=1)
    if not layer.endswith(("qkv.", "query.", "key.", "value.")):  # Only these may have none.
        reader.take(f"{layer}bias")
    return np.zeros(len(_weight(reader, layer)), np.float32)
