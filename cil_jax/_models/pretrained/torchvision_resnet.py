"""ResNets as torchvision and timm name them."""

from cil_jax._models.pretrained import timm_config
from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.layout import TIMM, Keys, Layout, Reader
from cil_jax._models.pretrained.resnets import Names


def _conv(layer: int, block: object, position: int) -> tuple[str, str]:
    place = f"layer{layer + 1}.{block}"
    return f"{place}.conv{position + 1}", f"{place}.bn{position + 1}"


def _shortcut(layer: int, block: int) -> tuple[str, str]:
    place = f"layer{layer + 1}.{block}.downsample"
    return f"{place}.0", f"{place}.1"


NAMES = Names(("conv1", "bn1"), _conv, _shortcut)


def _keys(reader: Reader, config: Json) -> Keys:
    timm_config.require_plain(reader, config, r"(tv_|wide_)?resnet\d+(_2)?", pooling="avg")
    if "conv1.0.weight" in reader:
        reader.refuse("has a stem of three convolutions, as ResNet-D does. It is not supported.")
    return NAMES.keys(reader)


LAYOUT = Layout(
    title="a ResNet of torchvision or timm",
    architecture="resnet",
    config_marker=TIMM,
    marker="layer1.0.conv1.weight",
    keys=_keys,
    array=NAMES.array,
)
