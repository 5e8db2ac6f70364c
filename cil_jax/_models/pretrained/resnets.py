"""What the ResNet layouts share: they differ only in their names."""

import dataclasses
from collections.abc import Callable

import numpy as np

from cil_jax._models import resnet
from cil_jax._models.pretrained.layout import Keys, Path, Reader

_NORM_NAMES = {
    "norm_scale": "weight",
    "norm_bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_LAYERS = range(4)


@dataclasses.dataclass(frozen=True)
class Names:
    """Each gives the names of a convolution and of its BatchNorm. All counts start at 0."""

    stem: tuple[str, str]
    conv: Callable[[int, object, int], tuple[str, str]]  # Of a layer, a block and a position.
    shortcut: Callable[[int, int], tuple[str, str]]

    def array(self, reader: Reader, path: Path) -> np.ndarray:
        _, part, *inside, leaf = path
        conv, norm = self.stem
        if inside:
            layer = resnet.PARTS.index(part) - 1
            block = int(inside[0].removeprefix("block"))
            if inside[1] == "shortcut":
                conv, norm = self.shortcut(layer, block)
            else:
                conv, norm = self.conv(layer, block, int(inside[1].removeprefix("conv")) - 1)
        if leaf == "kernel":
            return reader.take(f"{conv}.weight", axes=4).transpose(2, 3, 1, 0)
        return reader.take(f"{norm}.{_NORM_NAMES[leaf]}")

    def _weight(self, layer: int, block: object, position: int) -> str:
        return f"{self.conv(layer, block, position)[0]}.weight"

    def keys(self, reader: Reader) -> Keys:
        stem = reader.first_layer(f"{self.stem[0]}.weight")
        narrows = self._weight(0, 0, 2) in reader
        seconds = [reader.take(self._weight(layer, 0, 1), axes=4) for layer in _LAYERS]
        if any(weight.shape[0] != weight.shape[1] for weight in seconds):
            reader.refuse("has grouped convolutions, as ResNeXt does. They are not supported.")
        lasts = [reader.take(self._weight(layer, 0, 1 + narrows)) for layer in _LAYERS]
        found = resnet.ResNet(
            width=len(stem),
            blocks=tuple(reader.count(self._weight(layer, "{}", 0)) for layer in _LAYERS),
            channels=tuple(map(len, lasts)),
            inner_channels=tuple(map(len, seconds)) if narrows else (),
        )
        usual = (resnet.ResNet(depth, found.width) for depth in resnet.BASIC | resnet.BOTTLENECK)
        found = next((one for one in usual if _sizes(one) == _sizes(found)), found)
        names = ("depth", "width", "blocks", "channels", "inner_channels")
        keys: Keys = {f"model.{name}": getattr(found, name) for name in names}
        # A 3x3 stem may or may not be followed by pooling, and no tensor tells.
        keys["model.stem"] = "7x7_pool" if stem.shape[2] == 7 else None
        # The standard ResNet-32 and PODNet's have the same tensors.
        keys["model.style"] = None if found.pads_shortcuts else "standard"
        return keys


def _sizes(network: resnet.ResNet) -> list[tuple[int, int, int]]:
    return [(layer.blocks, layer.channels, layer.inner) for layer in network.layers]
