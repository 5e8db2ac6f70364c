"""ResNets as Hugging Face's `transformers` names them."""

from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.layout import TRANSFORMERS, Keys, Layout, Reader
from cil_jax._models.pretrained.resnets import Names


def _pair(place: str) -> tuple[str, str]:
    return f"{place}.convolution", f"{place}.normalization"


NAMES = Names(
    _pair("embedder.embedder"),
    lambda layer, block, at: _pair(f"encoder.stages.{layer}.layers.{block}.layer.{at}"),
    lambda layer, block: _pair(f"encoder.stages.{layer}.layers.{block}.shortcut"),
)


def _keys(reader: Reader, config: Json) -> Keys:
    plain = {
        "model_type": ("resnet",),
        "hidden_act": ("relu",),
        "downsample_in_first_stage": (False,),
    }
    reader.require_plain(config, plain)
    early = {"model.style": "early_stride"} if config.get("downsample_in_bottleneck") else {}
    return NAMES.keys(reader) | early


LAYOUT = Layout(
    title="a ResNet of transformers",
    architecture="resnet",
    config_marker=TRANSFORMERS,
    marker="embedder.embedder.convolution.weight",
    keys=_keys,
    array=NAMES.array,
)
